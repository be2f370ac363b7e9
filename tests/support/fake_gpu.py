"""A test double for CUDA and TensorRT. It computes on the CPU, and is never used for a measurement.

It is stricter than a GPU: what would be undefined behavior there fails an assertion here. Work on a stream
happens only when the stream is synchronized, and fresh device memory holds NaNs.
"""

import ctypes
import enum
import itertools
import re
import threading
import weakref
from types import SimpleNamespace

import numpy as np

from edgereid_runtime.backends.onnx_runtime import open_session
from support.fake_builder import get_builder_attributes

Status = enum.IntEnum(
    "Status",
    {
        "CUDA_SUCCESS": 0,
        "CUDA_ERROR_OUT_OF_MEMORY": 2,
        "CUDA_ERROR_NO_DEVICE": 100,
        "CUDA_ERROR_LAUNCH_FAILED": 719,
        "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED": 901,
    },
)
OK = Status.CUDA_SUCCESS
CONTEXT_BASE = 0x100  # a primary context's handle is this plus its device's index
DTYPES = {"tensor(uint8)": np.uint8, "tensor(int32)": np.int32, "tensor(float)": np.float32}


class FakeCuda:
    """A test double for `cuda.bindings.driver`."""

    CUDA_VERSION = 12090
    CUresult = Status
    CUstream_flags = SimpleNamespace(CU_STREAM_NON_BLOCKING=1)
    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1)
    CUdevice_attribute = SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=76
    )

    def __init__(self):
        self.calls, self.driver_version = [], 12060
        self.injected_errors = {}  # maps a function name to the error status that it returns
        self.live_resources = {}  # maps each allocated resource to its device and value
        self._handles = itertools.count(0x1000, 0x100)
        self._thread = threading.local()
        self._queue, self._captured, self._is_initialized = [], None, False

    def __getattribute__(self, name):
        attribute = super().__getattribute__(name)
        if not (re.match("cu[A-Z]", name) and hasattr(attribute, "__func__")):
            return attribute

        def record_call(*arguments):
            assert name == "cuInit" or self._is_initialized, f"{name} before cuInit"
            self.calls.append((name, arguments))
            return (self.injected_errors[name], None) if name in self.injected_errors else attribute(*arguments)

        return record_call

    def count_calls(self, name):
        return sum(called == name for called, _ in self.calls)

    def cuInit(self, flags):
        self._is_initialized = True
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, self.driver_version

    def cuDeviceGetCount(self):
        return OK, 2

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDeviceGetName(self, length, device):
        return OK, f"Test double {device}\0".encode().ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, {75: 8, 76: 7}[attribute]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, CONTEXT_BASE + device

    def cuCtxPushCurrent(self, context):
        self._get_context_stack().append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self._get_context_stack().pop()

    def cuStreamCreate(self, flags):
        return OK, self._register_resource("stream", None)

    def cuMemAlloc(self, size):
        assert size > 0
        return OK, self._register_resource("device", np.full(size, 0xFF, np.uint8))

    def cuMemAllocHost(self, size):
        memory = np.full(size, 0xFF, np.uint8)
        return OK, self._register_resource("pinned", memory, memory.ctypes.data)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        return self._enqueue_copy(
            self.get_resource("device", target), self.get_resource("pinned", source), size, stream
        )

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        return self._enqueue_copy(
            self.get_resource("pinned", target), self.get_resource("device", source), size, stream
        )

    def cuStreamSynchronize(self, stream):
        self.get_resource("stream", stream)
        assert self._captured is None, "synchronized during a capture"
        while self._queue:
            self._queue.pop(0)[1]()
        return (OK,)

    def cuStreamBeginCapture(self, stream, mode):
        self.get_resource("stream", stream)
        assert self._captured is None
        self._captured = []
        return (OK,)

    def cuStreamEndCapture(self, stream):
        work, self._captured = self._captured, None
        return (
            (OK, self._register_resource("graph", work))
            if work
            else (Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None)
        )

    def cuGraphInstantiate(self, graph, flags):
        return OK, self._register_resource("executable", self.get_resource("graph", graph))

    def cuGraphLaunch(self, executable, stream):
        for work in self.get_resource("executable", executable):
            self.enqueue(stream, work)
        return (OK,)

    def cuStreamDestroy(self, stream):
        return self._release_resource("stream", stream)

    def cuMemFree(self, address):
        return self._release_resource("device", address)

    def cuMemFreeHost(self, address):
        return self._release_resource("pinned", address)

    def cuGraphDestroy(self, graph):
        return self._release_resource("graph", graph)

    def cuGraphExecDestroy(self, executable):
        return self._release_resource("executable", executable)

    @property
    def current_device(self):
        """The index of the device whose context is current on this thread, or None."""
        stack = self._get_context_stack()
        return stack[-1] - CONTEXT_BASE if stack else None

    @property
    def is_capturing(self):
        return self._captured is not None

    def get_resource(self, kind, handle):
        assert (kind, handle) in self.live_resources, f"not a live {kind}"
        device, value = self.live_resources[kind, handle]
        assert device == self.current_device, "used from a thread that is on another device"
        return value

    def enqueue(self, stream, work):
        self.get_resource("stream", stream)
        if self.is_capturing:
            self._captured.append(work)
            return
        assert all(thread == threading.get_ident() for thread, _ in self._queue), "two threads share the buffers"
        self._queue.append((threading.get_ident(), work))

    def _get_context_stack(self):
        return vars(self._thread).setdefault("contexts", [])

    def _enqueue_copy(self, target, source, size, stream):
        assert 0 < size <= min(target.size, source.size), "copy beyond a buffer"
        self.enqueue(stream, lambda: ctypes.memmove(target.ctypes.data, source.ctypes.data, size))
        return (OK,)

    def _register_resource(self, kind, value, handle=None):
        assert self.current_device is not None, "no context is current"
        handle = handle or next(self._handles)
        self.live_resources[kind, handle] = self.current_device, value
        return handle

    def _release_resource(self, kind, handle):
        self.get_resource(kind, handle)
        assert kind == "graph" or not self._queue, "freed while work is pending"
        del self.live_resources[kind, handle]
        return (OK,)


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class IRuntimeCache:
    """Represents the cached kernels as the set of compiled batch sizes."""

    def __init__(self):
        self._sizes = set()

    def serialize(self):
        return b"kernels" + bytes(sorted(self._sizes))

    def deserialize(self, blob):
        if is_valid := blob.startswith(b"kernels"):
            self._sizes = set(blob.removeprefix(b"kernels"))
        return is_valid


class IRuntimeConfig:
    __slots__ = ("_cache", "_strategy", "cuda_graph_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def __init__(self):
        self.dynamic_shapes_kernel_specialization_strategy = "lazy"

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class IExecutionContext:
    def __init__(self, engine, config):
        self._engine, self._cuda, self._cache = engine, engine._fake.cuda, getattr(config, "_cache", None)
        self._is_lazy = getattr(config, "dynamic_shapes_kernel_specialization_strategy", None) == "lazy"
        self._shapes, self._addresses, self._scratch = {}, {}, None
        self._has_run = self._is_captured = False

    def set_device_memory(self, memory, size):
        assert self._cuda.get_resource("device", memory).size >= size >= self._engine.device_memory_size_v2
        self._scratch = memory

    def set_input_shape(self, name, shape):
        assert not self._is_captured, "changed a context that a graph has captured"
        limit = self._engine._fake.max_batch * (7 if name == "past" else 1)
        self._shapes[name], self._has_run = shape, False
        return 1 <= shape[0] <= limit and shape[1:] == self._engine.get_tensor_shape(name)[1:]

    def set_tensor_address(self, name, memory):
        assert not self._is_captured, "changed a context that a graph has captured"
        self._addresses[name] = memory
        return name in self._engine._tensors

    def execute_async_v3(self, stream_handle):
        assert self._shapes.keys() == {tensor.name for tensor in self._engine._session.get_inputs()}, "a shape is unset"
        assert self._addresses.keys() == self._engine._tensors.keys(), "an address is unset"
        if self._cuda.is_capturing:
            assert self._has_run, "captured before a plain run with these shapes"
            if self._engine._fake.fails_capture:
                return False
            self._is_captured = True
        self._has_run = True
        if self._cache and (size := self._shapes["frames"][0]) not in self._cache._sizes:
            if self._is_lazy:  # the background compilation never completes
                self._engine._fake.fallback_runs += 1
            else:
                self._cache._sizes.add(size)
                self._engine._fake.compiled.append(size)
        context = weakref.ref(self)  # a graph does not keep its context alive
        self._cuda.enqueue(stream_handle, lambda: context()._run_inference())
        return True

    def _get_tensor_view(self, name, shape):
        dtype = np.dtype(DTYPES[self._engine._tensors[name].type])
        memory, size = self._cuda.get_resource("device", self._addresses[name]), int(np.prod(shape)) * dtype.itemsize
        assert size <= memory.size, f"{name} overruns its buffer"
        return memory[:size].view(dtype).reshape(shape)

    def _run_inference(self):
        self._cuda.get_resource("device", self._scratch)
        inputs = {name: self._get_tensor_view(name, shape) for name, shape in self._shapes.items()}
        assert "windows" not in inputs or (inputs["windows"] >= 0).any(axis=1).all(), "a window has no token"
        session, fake = self._engine._session, self._engine._fake
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, session.run(None, fake.corrupt_inputs(inputs)), strict=True))
        fake.corrupt_outputs(inputs, outputs)
        for name, array in outputs.items():
            self._get_tensor_view(name, array.shape)[:] = array


class ReferenceSession:
    """Computes with onnx's own evaluator, in plain numpy, where ONNX Runtime cannot be imported."""

    def __init__(self, model):
        import onnx.reference

        self._model = onnx.load_from_string(model)
        self.run = onnx.reference.ReferenceEvaluator(self._model).run

    def get_inputs(self):
        return list(map(self._describe_tensor, self._model.graph.input))

    def get_outputs(self):
        return list(map(self._describe_tensor, self._model.graph.output))

    def _describe_tensor(self, value):
        tensor = value.type.tensor_type
        kind = {1: "float", 2: "uint8", 6: "int32"}[tensor.elem_type]
        return SimpleNamespace(name=value.name, type=f"tensor({kind})", shape=[d.dim_value for d in tensor.shape.dim])


class ICudaEngine:
    device_memory_size_v2 = 4096

    def __init__(self, fake, model):
        self._fake = fake
        self._session = ReferenceSession(model) if fake.evaluator == "reference" else open_session(model)
        self._tensors = {tensor.name: tensor for tensor in self._session.get_inputs() + self._session.get_outputs()}

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return self._tensors[name].type

    def get_tensor_shape(self, name):
        return (-1, *self._tensors[name].shape[1:])

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, strategy):
        assert getattr(strategy, "_strategy", strategy) == "user managed"
        context = IExecutionContext(self, strategy)
        self._fake.objects.add(context)
        return context


class Runtime:
    def __init__(self, fake, logger):
        self._fake, self._logger = fake, logger
        fake.objects.add(self)

    def deserialize_cuda_engine(self, serialized_engine):
        """The double's plans are ONNX files."""
        if self._fake.load_error:
            self._logger.log(ILogger.Severity.ERROR, self._fake.load_error)
            return None
        engine = ICudaEngine(self._fake, serialized_engine)
        self._fake.objects.add(engine)
        return engine


class FakeGpu:
    """Holds the test doubles: `cuda` for cuda.bindings.driver, and `tensorrt` for either TensorRT module."""

    def __init__(self, max_batch):
        self.max_batch, self.cuda = max_batch, FakeCuda()
        self.fails_capture, self.load_error, self.evaluator = False, None, "onnxruntime"
        # Fault injection hooks: the first returns modified inputs, and the second modifies the outputs in place.
        self.corrupt_inputs, self.corrupt_outputs = lambda inputs: inputs, lambda inputs, outputs: None
        self.builder_flags, self.compiled, self.fallback_runs = None, [], 0
        self.objects = weakref.WeakSet()
        self.tensorrt = SimpleNamespace(
            __version__="10.3.0",
            ILogger=ILogger,
            Runtime=lambda logger: Runtime(self, logger),
            ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED="user managed"),
            CudaGraphStrategy=SimpleNamespace(WHOLE_GRAPH_CAPTURE="whole graph"),
            DynamicShapesKernelSpecializationStrategy=SimpleNamespace(LAZY="lazy", EAGER="eager"),
            uint8="tensor(uint8)",
            int32="tensor(int32)",
            float32="tensor(float)",
            **get_builder_attributes(self),
        )
