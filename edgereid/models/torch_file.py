"""Reads an untrusted `torch.save` file, without executing its code or allocating more than its size justifies."""

import re
import threading
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import serialization

from edgereid.models.legacy_torch_format import read_legacy_format
from edgereid_runtime.errors import EdgeReidError

# Training checkpoints store scores and RNG states as NumPy objects. NumPy 2 renamed `core` to `_core`.
_NUMPY_GLOBALS = (
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
_SAFE_GLOBALS_LOCK = threading.Lock()  # PyTorch's allowlist is process-wide
_STATE_DICT_HINT = "Save the network's `state_dict()` instead, or export it to ONNX."


class _NumpyStub:
    """Replaces NumPy objects during unpickling. They are never used, so the file's bytes do not reach NumPy."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_torch_file(path: Path) -> object:
    """Returns the tensors and plain data in a file, on the CPU. Supports the zip and the legacy (pre-1.6) format.

    Raises:
        EdgeReidError: The file is corrupt, compressed or in another format, or contains pickled code.
    """
    try:
        with _restrict_safe_globals(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns about pickles that it then rejects
            if not _is_zip_file(path):
                return read_legacy_format(path)
            _validate_zip_file(path)
            return torch.load(path, map_location="cpu", weights_only=True, encoding="latin1")
    except EdgeReidError:
        raise
    except Exception as error:  # a corrupt pickle can raise any exception
        if code := re.search(r"GLOBAL ([\w.]+) ", str(error)):
            raise EdgeReidError(f"{path} contains code ({code[1]}), which is never run. {_STATE_DICT_HINT}") from error
        raise EdgeReidError(
            f"{path} is not a readable checkpoint: it is truncated, is in another format, or contains code."
        ) from error


def reject_weights_larger_than_file(weights: Mapping[str, torch.Tensor], path: Path) -> None:
    """Raises EdgeReidError if `weights` have more elements than the file has bytes, as expanded views can."""
    if sum(tensor.numel() for tensor in weights.values()) > path.stat().st_size:
        raise EdgeReidError(f"{path} is a corrupt checkpoint: it declares more weights than it stores.")


def _is_zip_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _validate_zip_file(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise EdgeReidError(f"{path} is TorchScript, so it contains code, which is never run. {_STATE_DICT_HINT}")
    # A compressed archive could expand to a thousand times its size.
    if sum(member.file_size for member in members) > path.stat().st_size:
        raise EdgeReidError(f"{path} is compressed, so it was not written by `torch.save`. Use the original file.")


@contextmanager
def _restrict_safe_globals() -> Iterator[None]:
    """Temporarily replaces the application's safe globals, which could run code or shadow `_NumpyStub`."""
    with _SAFE_GLOBALS_LOCK:
        previous_globals = serialization.get_safe_globals()
        serialization.clear_safe_globals()
        try:
            with serialization.safe_globals([(_NumpyStub, name) for name in _NUMPY_GLOBALS]):
                yield
        finally:
            serialization.add_safe_globals(previous_globals)
