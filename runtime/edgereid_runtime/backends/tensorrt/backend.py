"""Runs .plan files with TensorRT or TensorRT-RTX."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgereid_runtime.arrays import Array, NamedArrays, Pixels
from edgereid_runtime.backends.cuda import OUT_OF_MEMORY_MESSAGE, Gpu
from edgereid_runtime.backends.protocol import parse_gpu_index
from edgereid_runtime.backends.tensorrt.library import TURING_COMPUTE_CAPABILITY, TensorRt, load_tensorrt
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.graph import (
    FRAMES,
    count_unpadded_rows,
    get_input_shapes,
    get_output_shapes,
    get_tensor_dtypes,
    pad_graph_inputs,
)
from edgereid_runtime.formats.manifest import Manifest
from edgereid_runtime.formats.plan import Plan, format_rebuild_hint, read_plan
from edgereid_runtime.system.files import atomic_write
from edgereid_runtime.system.fork import prevent_destruction_in_forked_child


class TensorRtBackend:
    """Runs an engine on one GPU. Calls from several threads are serialized on one stream and one set of buffers."""

    def __init__(self, plan: Plan, gpu_index: int) -> None:
        gpu = Gpu(gpu_index)  # first, since TensorRT can crash where there is no driver
        tensorrt = load_tensorrt(plan.record.library)
        _check_plan_matches_library_and_gpu(plan, tensorrt, gpu)
        self.manifest, self.max_batch = plan.record.manifest, plan.record.max_batch
        self.name, self.device = f"{tensorrt.name} {tensorrt.version}", gpu.name
        self._lock, self._staging_lock = threading.Lock(), threading.Lock()
        self._runner = runner = _EngineRunner(plan, tensorrt, gpu)
        self._finalizer = weakref.finalize(self, runner.close)
        self._finalizer.atexit = False  # CUDA may be unloading at exit, when the process frees everything anyway
        prevent_destruction_in_forked_child(self)  # the finalizer must not call CUDA in a forked child

    def run(self, inputs: NamedArrays) -> NamedArrays:
        """Runs one inference, padded to the next of `list_padded_batch_sizes`, and returns copies of the outputs."""
        with self._lock:
            if not self._finalizer.alive:
                raise EdgeReidError("This engine is closed.")
            return self._runner.run(inputs)

    @contextmanager
    def reserve_staging_frames(self) -> "Iterator[Pixels | None]":
        """Yields pinned frames [max_batch + window, H, W, 3], whose first rows `run` uploads without a copy.

        They are valid only inside the block. It yields None instead of waiting for another thread that holds them.
        """
        is_reserved = self._staging_lock.acquire(blocking=False)
        try:
            yield self._runner.staging_frames if is_reserved else None
        finally:
            if is_reserved:
                self._staging_lock.release()

    def close(self) -> None:
        """Waits for any running call, and frees the engine and its buffers. Garbage collection frees them too."""
        with self._staging_lock, self._lock:
            self._finalizer()


def open_engine(path: Path, device: str | None, threads: int | None) -> TensorRtBackend:
    """Loads a .plan file, on the first GPU unless `device` names another. An engine uses no CPU threads."""
    if (gpu := parse_gpu_index(device or "cuda")) is None:
        raise EdgeReidError(f'{path} is a TensorRT engine and needs a GPU. With `device="cpu"`, use the .onnx file.')
    return TensorRtBackend(read_plan(path), gpu)


def list_padded_batch_sizes(max_batch: int) -> list[int]:
    """Returns the sizes to which calls are padded: 1, 2, 3, 4, 6, 8, 12 and so on, up to `max_batch`.

    They are few enough for one CUDA graph each, and padding is less than a third of any batch.
    """
    powers_of_two = [2**power for power in range(max_batch.bit_length())]
    sizes = powers_of_two + [3 * size for size in powers_of_two]
    smaller_sizes = sorted(size for size in sizes if size < max_batch)
    return [*smaller_sizes, max_batch]


@dataclass
class _Buffer:
    pinned: Array
    address: int  # on the device


@dataclass
class _BatchContext:
    """Holds the execution context and CUDA graph of one batch size. A captured context must not change shape."""

    context: Any
    graph: Any = None


class _KernelCache:
    """Persists TensorRT-RTX's JIT-compiled kernels in a file. RTX rejects a cache from another GPU or version."""

    def __init__(self, cache: Any, path: Path) -> None:
        self.cache, self._path, self._saved_kernels = cache, path.absolute(), b""
        with suppress(OSError):
            self._saved_kernels = path.read_bytes()
        if self._saved_kernels:
            cache.deserialize(self._saved_kernels)

    def save_if_changed(self) -> None:
        """Writes the kernels if they have changed. A write error is ignored, since it only slows the next load."""
        serialized = self.cache.serialize()
        if serialized is None:
            return
        kernels = bytes(serialized)
        if kernels != self._saved_kernels:
            with suppress(EdgeReidError), atomic_write(self._path) as temporary_path:
                temporary_path.write_bytes(kernels)
            self._saved_kernels = kernels


class _EngineRunner:
    """Owns an engine's GPU resources. It is separate from the backend so that the backend's finalizer can call it."""

    def __init__(self, plan: Plan, tensorrt: TensorRt, gpu: Gpu) -> None:
        self._manifest, self._tensorrt, self._gpu = plan.record.manifest, tensorrt, gpu
        self._batch_sizes = list_padded_batch_sizes(plan.record.max_batch)
        self._batch_contexts: dict[int, _BatchContext] = {}
        self._buffers: dict[str, _Buffer] = {}
        self.staging_frames: Pixels | None = None
        self._runtime: Any = None
        self._engine: Any = None
        self._rtx_config: Any = None
        self._kernel_cache: _KernelCache | None = None
        try:
            with gpu.make_current():
                self._load_engine(plan)
                # Capture eagerly, since a later capture would fail any other thread that synchronizes the device.
                for size in self._batch_sizes:
                    self._create_batch_context(size)
                if self._kernel_cache:
                    self._kernel_cache.save_if_changed()
        except BaseException:
            with suppress(EdgeReidError):  # report the original error
                self.close()
            raise

    def run(self, inputs: NamedArrays) -> NamedArrays:
        """Uploads the inputs, runs the smallest batch size that fits them, and waits for the outputs."""
        frame_count = len(inputs[FRAMES])
        size = next(size for size in self._batch_sizes if size >= frame_count)
        row_counts = count_unpadded_rows(inputs)
        outputs = {
            name: self._buffers[name].pinned[: row_counts[name]] for name in get_output_shapes(self._manifest, size)
        }
        with self._gpu.make_current():
            try:
                # Only unpadded rows are copied. Padding rows keep stale values, which no window references.
                for name, array in pad_graph_inputs(inputs, size).items():
                    self._gpu.upload(self._pin_input(name, array), self._buffers[name].address, self._stream)
                self._enqueue_inference(self._batch_contexts[size])
                for name, pinned in outputs.items():
                    self._gpu.download(self._buffers[name].address, pinned, self._stream)
            finally:
                self._gpu.synchronize(self._stream)  # after an error too, so that the buffers are idle
        return {name: pinned.copy() for name, pinned in outputs.items()}

    def close(self) -> None:
        """Frees all allocated resources, including those of a partial load."""
        with self._gpu.make_current():
            # Each TensorRT object must be destroyed before the one that created it.
            for batch_context in self._batch_contexts.values():
                batch_context.context = None
            self._rtx_config = self._kernel_cache = None
            self._engine = None
            self._runtime = None
            self._buffers.clear()
            self.staging_frames = None
            self._gpu.close()

    def _pin_input(self, name: str, array: Array) -> Array:
        """Returns `array` if it is in the staging frames, and otherwise a copy in its input's pinned buffer."""
        is_staged = self.staging_frames is not None and np.may_share_memory(array, self.staging_frames)
        if is_staged and array.flags.c_contiguous:
            return array
        pinned = self._buffers[name].pinned[: len(array)]
        pinned[:] = array
        return pinned

    def _load_engine(self, plan: Plan) -> None:
        api, gpu = self._tensorrt.api, self._gpu
        self._tensorrt.pop_errors()
        self._runtime = api.Runtime(self._tensorrt.logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan.engine)
        self._raise_if_failed(
            self._engine is not None, f"load {plan.path}", hint=f" To fix it, {format_rebuild_hint(plan.path)}"
        )

        shapes = get_input_shapes(self._manifest, self._batch_sizes[-1]) | get_output_shapes(
            self._manifest, self._batch_sizes[-1]
        )
        expected = {
            name: (np.dtype(get_tensor_dtypes(self._manifest)[name]), shape[1:]) for name, shape in shapes.items()
        }
        if self._get_tensor_specs() != expected:
            raise EdgeReidError(
                f"{plan.path} has other inputs or outputs than its .json says. Please {format_rebuild_hint(plan.path)}"
            )
        self._stream = gpu.create_stream()
        for name, shape in shapes.items():
            pinned = gpu.allocate_pinned_array(shape, expected[name][0])
            self._buffers[name] = _Buffer(pinned, gpu.allocate_device_memory(pinned.nbytes))
            pinned[:] = 0  # valid input for the warm-up runs
            gpu.upload(pinned, self._buffers[name].address, self._stream)
            gpu.synchronize(self._stream)
        if isinstance(self._manifest, Manifest) and not self._manifest.pipeline:
            max_batch, *frame_shape = shapes[FRAMES]
            self.staging_frames = gpu.allocate_pinned_array((max_batch + self._manifest.window, *frame_shape), np.uint8)
        # The contexts never run concurrently, so they share one scratch buffer.
        self._scratch_size = self._engine.device_memory_size_v2
        self._scratch = gpu.allocate_device_memory(self._scratch_size)

        if self._tensorrt.name == "tensorrt_rtx":
            # RTX compiles kernels at run time, so it manages CUDA graph capture itself.
            config = self._rtx_config = self._engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(api.ExecutionContextAllocationStrategy.USER_MANAGED)
            config.cuda_graph_strategy = api.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            # The default, LAZY, runs fallback kernels at first, so `build` would check kernels that are later replaced.
            eager = api.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            self._kernel_cache = _KernelCache(config.create_runtime_cache(), plan.path.with_suffix(".kernels"))
            self._tensorrt.pop_errors()  # a cache from another GPU or version is discarded, which is no error
            self._raise_if_failed(config.set_runtime_cache(self._kernel_cache.cache), "set up its kernel cache")

    def _get_tensor_specs(self) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """Returns the dtype and the shape without batch axis of each input and output of the engine."""
        engine, api = self._engine, self._tensorrt.api
        dtypes = {api.uint8: np.dtype(np.uint8), api.int32: np.dtype(np.int32), api.float32: np.dtype(np.float32)}
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        return {
            name: (dtypes.get(engine.get_tensor_dtype(name), "other"), tuple(engine.get_tensor_shape(name))[1:])
            for name in names
        }

    def _create_batch_context(self, size: int) -> None:
        user_managed = self._tensorrt.api.ExecutionContextAllocationStrategy.USER_MANAGED
        batch_context = self._batch_contexts[size] = _BatchContext(
            self._engine.create_execution_context(self._rtx_config or user_managed)
        )
        self._raise_if_failed(batch_context.context is not None, "create a context")
        batch_context.context.set_device_memory(self._scratch, self._scratch_size)
        for name, shape in get_input_shapes(self._manifest, size).items():
            self._raise_if_failed(batch_context.context.set_input_shape(name, shape), f"take {name} as {list(shape)}")
        for name, buffer in self._buffers.items():
            self._raise_if_failed(batch_context.context.set_tensor_address(name, buffer.address), f"bind {name}")
        self._enqueue_inference(batch_context)  # a context must run once before it is captured
        self._gpu.synchronize(self._stream)
        if self._rtx_config is None:
            batch_context.graph = self._gpu.capture_graph(
                lambda: batch_context.context.execute_async_v3(self._stream), self._stream
            )
            self._tensorrt.pop_errors()  # after a failed capture, this batch size runs without a graph

    def _enqueue_inference(self, batch_context: _BatchContext) -> None:
        if batch_context.graph is None:
            self._raise_if_failed(batch_context.context.execute_async_v3(self._stream), "run the engine")
        else:
            self._gpu.launch_graph(batch_context.graph, self._stream)

    def _raise_if_failed(self, succeeded: bool, action: str, hint: str = "") -> None:
        if not succeeded:
            reasons = self._tensorrt.pop_errors()
            if "outofmemory" in reasons.lower().replace(" ", ""):
                hint = f" {OUT_OF_MEMORY_MESSAGE}"
            raise EdgeReidError(f"TensorRT could not {action}: {reasons}.{hint}")


def _check_plan_matches_library_and_gpu(plan: Plan, tensorrt: TensorRt, gpu: Gpu) -> None:
    record = plan.record
    if record.library_version != tensorrt.version:
        raise EdgeReidError(
            f"{plan.path} was built with {record.library} {record.library_version}, and this is "
            f"{tensorrt.version}. Please {format_rebuild_hint(plan.path)}"
        )
    capabilities = {record.compute_capability, gpu.compute_capability}
    # TensorRT-RTX's plans are portable between all its GPUs but Turing's.
    if len(capabilities) > 1 and (record.library == "tensorrt" or TURING_COMPUTE_CAPABILITY in capabilities):
        built_for = f"{record.gpu} ({record.compute_capability})" if record.gpu else "Ampere and later"
        raise EdgeReidError(
            f"{plan.path} was built for {built_for}, and this is {gpu.name} ({gpu.compute_capability}). "
            f"Please {format_rebuild_hint(plan.path)}"
        )
