"""Defines the export options and their defaults. It is importable without the export extra."""

from dataclasses import dataclass
from pathlib import Path

from edgereid_calibration.int8.range_method import RangeMethod
from edgereid_runtime.formats.manifest import Pipeline, Precision, Target


@dataclass(frozen=True)
class ExportOptions:
    """Holds the options of one export. `edgereid.export` documents each field."""

    precision: Precision = "fp32"
    target: Target = "tensorrt"
    max_drop: float | None = None
    strict: bool = False
    dim: int | None = None
    like: Path | None = None
    false_accept_rate: float = 0.01
    calibration_crops: int = 256
    ranges: RangeMethod = "minmax"
    seed: int = 0
    overwrite: bool = False
    pipeline: Pipeline | None = None

    @property
    def argument_requiring_calibration(self) -> str | None:
        """The argument that requires calibration data, formatted for an error message, or None if there is none."""
        if self.precision == "int8":
            return '`precision="int8"`'
        return f"`dim={self.dim}`" if self.dim else None
