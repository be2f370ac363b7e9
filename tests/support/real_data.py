"""The location of the real data sets and models, which are not part of the repository."""

import os
from pathlib import Path

REAL_DATA_DIRECTORY = Path(os.environ.get("EDGEREID_DATA", Path(__file__).parents[3] / "shared" / "data"))
