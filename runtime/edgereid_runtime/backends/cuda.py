"""Wraps the CUDA driver API calls that an engine needs, and checks each return code.

The runtime API is avoided: cuda-bindings 12 links it statically, and its aarch64 build is for servers, not for Tegra.
The driver API always comes from the system's own libcuda.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from edgereid_runtime.arrays import Array
from edgereid_runtime.errors import EdgeReidError, summarize_error

OUT_OF_MEMORY_MESSAGE = "The GPU is out of memory. Close other GPU programs, or build with a smaller `max_batch=...`."
_MAX_NAME_LENGTH = 256


class NoGpuError(EdgeReidError):
    """Reports that there is no driver, or that it does not see the requested GPU."""


def load_driver() -> Any:
    """Imports and returns the bindings of the driver API. Tests replace this function to install a test double."""
    from cuda.bindings import driver

    return driver


class Gpu:
    """Represents one device, and owns every resource that is created through this object until `close`.

    All methods but `make_current` must be called inside `make_current`.
    """

    def __init__(self, index: int) -> None:
        self._driver = driver = load_driver()
        self._resources = ExitStack()
        try:
            _unwrap_driver_result(driver.cuInit(0))
            _check_driver_version(driver)
            device_count = _unwrap_driver_result(driver.cuDeviceGetCount())
        except (EdgeReidError, RuntimeError, OSError) as error:  # the bindings raise if libcuda is missing
            raise NoGpuError(
                f"No NVIDIA GPU is usable ({summarize_error(error)}). Install a driver for the CUDA version of "
                "cuda-bindings, or run the .onnx file on the CPU."
            ) from error
        if index >= device_count:
            raise NoGpuError(
                f'There is no GPU {index} (`device="cuda:{index}"`): this machine has {device_count}, indexed from 0.'
            )
        self._device = _unwrap_driver_result(driver.cuDeviceGet(index))
        padded_name = _unwrap_driver_result(driver.cuDeviceGetName(_MAX_NAME_LENGTH, self._device))
        self.name: str = padded_name.partition(b"\0")[0].decode()
        major, minor = (
            _unwrap_driver_result(driver.cuDeviceGetAttribute(attribute, self._device))
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.compute_capability = f"{major}.{minor}"

    @cached_property
    def _context(self) -> Any:
        """The device's primary context, which TensorRT and PyTorch share.

        It is retained on first use, since it costs memory. As in the runtime API it is never released: TensorRT's
        objects can outlive this one.
        """
        return _unwrap_driver_result(self._driver.cuDevicePrimaryCtxRetain(self._device))

    @contextmanager
    def make_current(self) -> Iterator[None]:
        """Binds the calling thread to this device, and afterwards restores its previous context, if any."""
        _unwrap_driver_result(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            _unwrap_driver_result(self._driver.cuCtxPopCurrent())

    def create_stream(self) -> int:
        """Returns the handle of a new stream, which is valid until `close`."""
        # Non-blocking, so that the application's default stream neither waits for this one nor invalidates a capture.
        flags = int(self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(
            self._register_resource_for_cleanup(self._driver.cuStreamCreate(flags), self._driver.cuStreamDestroy)
        )

    def allocate_device_memory(self, size_bytes: int) -> int:
        """Returns the address of `size_bytes` of device memory, valid until `close`."""
        return int(
            self._register_resource_for_cleanup(self._driver.cuMemAlloc(max(1, size_bytes)), self._driver.cuMemFree)
        )

    def allocate_pinned_array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Returns an array in page-locked host memory, for asynchronous copies. It is invalid after `close`."""
        size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        address = self._register_resource_for_cleanup(
            self._driver.cuMemAllocHost(size_bytes), self._driver.cuMemFreeHost
        )
        return np.frombuffer((ctypes.c_byte * size_bytes).from_address(int(address)), dtype).reshape(shape)

    def upload(self, source: Array, address: int, stream: int) -> None:
        """Queues a copy of a contiguous array to the device. The array must not change before `synchronize`."""
        _unwrap_driver_result(self._driver.cuMemcpyHtoDAsync(address, source.ctypes.data, source.nbytes, stream))

    def download(self, address: int, target: Array, stream: int) -> None:
        """Queues a copy from the device into a contiguous array, which is ready only after `synchronize`."""
        _unwrap_driver_result(self._driver.cuMemcpyDtoHAsync(target.ctypes.data, address, target.nbytes, stream))

    def synchronize(self, stream: int) -> None:
        """Waits until all the work queued on the stream is done."""
        _unwrap_driver_result(self._driver.cuStreamSynchronize(stream))

    def capture_graph(self, enqueue: Callable[[], bool], stream: int) -> Any:
        """Returns the work that `enqueue` submits to `stream` as a CUDA graph, or None if the capture fails."""
        driver = self._driver
        # Thread-local mode lets other threads allocate during the capture. No mode lets them synchronize the device.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _unwrap_driver_result(driver.cuStreamBeginCapture(stream, mode))
        try:
            is_enqueued = enqueue()
        finally:
            status, graph = driver.cuStreamEndCapture(stream)
        if status != driver.CUresult.CUDA_SUCCESS:
            return None
        try:
            if not is_enqueued:
                return None
            return self._register_resource_for_cleanup(driver.cuGraphInstantiate(graph, 0), driver.cuGraphExecDestroy)
        finally:
            _unwrap_driver_result(driver.cuGraphDestroy(graph))

    def launch_graph(self, graph: Any, stream: int) -> None:
        """Queues a graph from `capture_graph`, and does not wait for it."""
        _unwrap_driver_result(self._driver.cuGraphLaunch(graph, stream))

    def close(self) -> None:
        """Frees every stream, buffer and graph that this object created, in reverse order."""
        self._resources.close()

    def _register_resource_for_cleanup(self, result: tuple[Any, ...], free: Callable[[Any], Any]) -> Any:
        """Returns the resource in a driver call's `result`, and schedules `free` for `close`."""
        resource = _unwrap_driver_result(result)
        self._resources.callback(lambda: _unwrap_driver_result(free(resource)))
        return resource


def _check_driver_version(driver: Any) -> None:
    """Raises EdgeReidError for a driver older than the installed CUDA major version, which TensorRT cannot use."""
    supported_major = _unwrap_driver_result(driver.cuDriverGetVersion()) // 1000
    required_major = driver.CUDA_VERSION // 1000
    if supported_major < required_major:
        raise EdgeReidError(f"the driver supports CUDA {supported_major}, and cuda-bindings is for {required_major}")


def _unwrap_driver_result(result: tuple[Any, ...]) -> Any:
    """Returns the value in a driver call's `result`, if it has one, or raises EdgeReidError for an error status."""
    status, *values = result
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise EdgeReidError(OUT_OF_MEMORY_MESSAGE)
    if int(status):
        raise EdgeReidError(f"CUDA reports {status.name}")
    return values[0] if values else None
