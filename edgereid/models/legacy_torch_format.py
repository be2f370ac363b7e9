"""Reads the format that `torch.save` wrote before PyTorch 1.6, in which many re-ID weights are published.

PyTorch 2.16 loads it only with `weights_only=False`, which executes pickled code. This module reads the storages, and
passes the pickles to PyTorch's weights-only unpickler. A file is five pickles, then each storage's length and bytes.
"""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgereid_runtime.arrays import Array
from edgereid_runtime.errors import EdgeReidError, summarize_error

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_PROTOCOL_VERSION = 1001
# A valid file that holds `torch.tensor([1.0])`.
_SAMPLE_FILE = b"".join(
    [
        *(pickle.dumps(header, protocol=2) for header in (_MAGIC_NUMBER, _PROTOCOL_VERSION, {"little_endian": True})),
        b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x01NtQ",
        b"K\x00K\x01\x85K\x01\x85\x89ccollections\nOrderedDict\n)RtR.",
        pickle.dumps(["0"], protocol=2),
        (1).to_bytes(8, "little"),
        np.float32(1).tobytes(),
    ]
)


def read_legacy_format(path: Path) -> object:
    """Returns the tensors and plain data in a file, on the CPU. A corrupt file can raise any exception.

    Raises:
        EdgeReidError: The installed PyTorch lacks the private API that this reader uses.
    """
    try:  # a failure on the valid sample means an API change, not a corrupt `path`
        _deserialize_legacy_stream(io.BytesIO(_SAMPLE_FILE), len(_SAMPLE_FILE))
    except Exception as error:
        raise EdgeReidError(
            f"Cannot read {path}: it is not in PyTorch's zip format, and edgereid's reader for the format before "
            f"PyTorch 1.6 does not work with PyTorch {torch.__version__} ({summarize_error(error)}). "
            "Upgrade edgereid, or install PyTorch 2.16."
        ) from error
    with path.open("rb") as file:
        return _deserialize_legacy_stream(file, path.stat().st_size)


def _deserialize_legacy_stream(file: io.BufferedIOBase, file_size: int) -> object:
    storages = _StorageAllocator(file_size)

    def load_next_pickle() -> Any:
        """Returns the file's next pickle. Latin-1 decodes Python 2 strings."""
        unpickler: Any = torch._weights_only_unpickler.Unpickler(file, encoding="latin1")
        unpickler.persistent_load = storages.get_storage
        return unpickler.load()

    if (load_next_pickle(), load_next_pickle()) != (_MAGIC_NUMBER, _PROTOCOL_VERSION):
        raise ValueError("The file was not written by torch.save.")
    _system, contents, keys = load_next_pickle(), load_next_pickle(), load_next_pickle()
    if sorted(keys) != sorted(storages.buffers):
        raise ValueError("The file's storage keys differ from those that its tensors reference.")
    for key in keys:
        buffer = storages.buffers[key]
        if int.from_bytes(file.read(8), "little") != len(buffer) or file.readinto(buffer.data) != buffer.nbytes:
            raise ValueError(f"The storage {key} is truncated.")
    with torch.sparse.check_sparse_tensor_invariants():  # deferred until their indices are read
        torch._utils._validate_loaded_sparse_tensors()
    return contents


class _StorageAllocator:
    """Allocates the storages that tensors reference, up to a total of `file_size` bytes."""

    def __init__(self, file_size: int) -> None:
        self.buffers: dict[str, Array] = {}  # a row of bytes for each element
        self._remaining_bytes = file_size

    def get_storage(self, persistent_id: tuple[Any, ...]) -> "torch.TypedStorage":
        """Returns the storage for a pickle's persistent id. Its bytes are read later."""
        _, storage_type, key, _device, length, view = persistent_id
        if key not in self.buffers:
            self._remaining_bytes -= length * storage_type.dtype.itemsize
            if self._remaining_bytes < 0:
                raise ValueError("The file declares more storage bytes than its size.")
            self.buffers[key] = np.zeros((length, storage_type.dtype.itemsize), np.uint8)
        if view is not None:
            raise ValueError("Storage views (before PyTorch 0.4) are not supported.")
        # NumPy-owned memory is not resizable, so a tensor cannot extend beyond its storage.
        storage = torch.from_numpy(self.buffers[key]).untyped_storage()
        return torch.TypedStorage(wrap_storage=storage, dtype=storage_type.dtype, _internal=True)
