"""Names the range calibration methods. It is separate from ranges.py so that it can be imported without onnx."""

from typing import Literal

RangeMethod = Literal["minmax", "percentile"]
