"""Validates the arguments of the public functions before any work starts."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from edgereid_runtime.errors import EdgeReidError

StrPath: TypeAlias = str | os.PathLike[str]


def validate_argument(name: str, value: object, expected_type: Any, **constraints: Any) -> None:
    """Raises EdgeReidError unless `value` is None, or an `expected_type` within `constraints` such as `ge=1`."""
    try:
        if value is not None:
            python_value = value.item() if isinstance(value, np.generic) else value
            msgspec.convert(python_value, Annotated[expected_type, msgspec.Meta(**constraints)])
    except msgspec.ValidationError as error:
        raise EdgeReidError(f"`{name}=...` cannot be {value!r}. {error}.") from error


def normalize_camera_names(cameras: str | Sequence[str | int]) -> list[str]:
    """Returns camera names as strings, as in directory names. A single string is one camera."""
    return [cameras] if isinstance(cameras, str) else [str(camera) for camera in cameras]


def validate_output_path(output: Path, suffix: str, *inputs: Path | None) -> None:
    """Raises EdgeReidError if `output` is a directory, lacks `suffix`, or is the same file as one of `inputs`."""
    if output.suffix != suffix or output.is_dir():
        raise EdgeReidError(f"The output must be a {suffix} file, not {output}.")
    if output.exists() and any(path and path.exists() and output.samefile(path) for path in inputs):
        raise EdgeReidError(f"{output} is also an input. Choose a different output path.")


def create_output_directory(directory: Path, mode: int = 0o777) -> None:
    """Creates `directory` if needed, and verifies that it is writable."""
    try:
        directory.mkdir(mode, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise EdgeReidError(f"Cannot write to the directory {directory}: {error.strerror}.") from error


def reject_reid_arguments(model: object, **is_passed: object) -> None:
    """Raises EdgeReidError for the first true value in `is_passed`, whose keys name arguments for re-ID models."""
    for name, value in is_passed.items():
        if value:
            raise EdgeReidError(f"`{name}=...` applies only to a re-ID model, and {model} is a detector. Omit it.")
