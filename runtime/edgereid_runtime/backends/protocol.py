"""Defines the `Backend` protocol, which maps named input arrays to named output arrays."""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from edgereid_runtime.arrays import NamedArrays, Pixels
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import AnyManifest, DetectorManifest


class Backend(Protocol):
    """Runs one loaded model with one library.

    Attributes:
        name: The name of the inference library.
        device: "cpu", or the GPU's name.
        max_batch: The maximum number of frames per call, which is at least one window.
    """

    name: str
    device: str
    max_batch: int

    @property
    def manifest(self) -> AnyManifest:
        """The model's manifest."""

    def run(self, inputs: NamedArrays) -> NamedArrays:
        """Runs one inference on the result of `build_graph_inputs`, and returns the outputs by name.

        It is thread-safe. The caller owns the returned arrays.
        """

    def close(self) -> None:
        """Frees the model's memory. It is idempotent."""


def parse_gpu_index(device: str) -> int | None:
    """Returns the index of the GPU that "cuda" or "cuda:N" names, or None for "cpu"."""
    device_type, separator, index = device.partition(":")
    if device == "cpu":
        return None
    if device_type != "cuda" or (separator and not index.isdecimal()):
        raise EdgeReidError(f'Unknown device {device!r}: `device=...` must be "cpu", "cuda" or "cuda:N".')
    return int(index or 0)


def is_fp16_simulated_on_cpu(backend: Backend) -> bool:
    """Returns whether a CPU is emulating the FP16 arithmetic of a GPU model."""
    return backend.manifest.computes_in_fp16 and backend.device == "cpu"


def is_bf16(backend: Backend) -> bool:
    """Returns whether the backend computes in bf16, according to its optional attribute `bf16`."""
    return getattr(backend, "bf16", False)


def reserve_staging_frames(backend: Backend) -> "AbstractContextManager[Pixels | None]":
    """Reserves memory from which the backend reads frames without a copy, if it has this optional method."""
    return getattr(backend, "reserve_staging_frames", nullcontext)()


def get_default_batch_size(manifest: AnyManifest, on_gpu: bool) -> int:
    """Returns the number of frames per inference call, which is at least one window.

    A GPU needs a large batch for full utilization; a CPU is fastest while the activations fit in its cache.
    """
    if isinstance(manifest, DetectorManifest):  # a frame has about ten times the pixels of a crop
        return 8 if on_gpu else 4
    return max(manifest.window, 32 if on_gpu else 16)
