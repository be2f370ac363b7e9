"""Checks the GPU test double, which the engine runner is tested on, against the real bindings."""

import inspect
import operator
import re
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from support import fake_builder, fake_gpu
from support.engines import install_fake_gpu, needs_no_gpu, write_fake_plan

from edgereid import Embedder
from edgereid_runtime.backends import cuda

RTX_ONLY = (
    "CudaGraphStrategy",
    "DynamicShapes",
    "IRuntimeConfig",
    "IRuntimeCache",
    "ICudaEngine.create_runtime_config",
)
RUNTIME_CLASSES = [
    getattr(fake_gpu, name)
    for name in ("Runtime", "ICudaEngine", "IExecutionContext", "IRuntimeConfig", "IRuntimeCache")
]
BUILDER_CLASSES = [
    getattr(fake_builder, name)
    for name in ("Builder", "OnnxParser", "IBuilderConfig", "IOptimizationProfile", "ITimingCache")
]


def list_public_names(namespace):
    return [name for name in vars(namespace) if not name.startswith("_")]


@pytest.mark.parametrize("library", ["tensorrt_rtx", "tensorrt_lean_bindings"])
def test_tensorrt_double_uses_only_real_api_names(library):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    module = fake_gpu.FakeGpu(1).tensorrt
    names = [*list_public_names(module), "ILogger.Severity.ERROR"]
    enums = {name: value for name, value in vars(module).items() if isinstance(value, SimpleNamespace)}
    names += [f"{enum}.{name}" for enum, members in enums.items() for name in list_public_names(members)]
    names += [
        f"{class_.__name__}.{name}"
        for class_ in (*RUNTIME_CLASSES, *BUILDER_CLASSES)
        for name in list_public_names(class_)
    ]
    if library != "tensorrt_rtx":  # the lean library only runs engines
        builder_names = (*fake_builder.get_builder_attributes(None), *(class_.__name__ for class_ in BUILDER_CLASSES))
        names = [name for name in names if not name.startswith(RTX_ONLY + builder_names)]
    assert len(names) > 15
    # In its own process, since two TensorRTs cannot share one.
    script = f"import operator, {library}; operator.attrgetter(*{names})({library})"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_cuda_wrapper_uses_only_real_api_names():
    driver = pytest.importorskip("cuda.bindings.driver")
    names = set(re.findall(r"driver\.((?:cu[A-Z]|CU)[\w.]+)", inspect.getsource(cuda)))
    assert len(names) > 25
    assert None not in operator.attrgetter(*names)(driver)
    assert all(getattr(driver.CUresult, status.name) == status.value for status in fake_gpu.Status)


def test_opening_gpu_does_not_import_cuda_runtime_api():
    pytest.importorskip("cuda.bindings.driver")
    script = """
import contextlib, sys
from edgereid_runtime.backends.cuda import Gpu, NoGpuError
with contextlib.suppress(NoGpuError):
    Gpu(0)
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "cuda.bindings.driver" in modules
    assert "cuda.bindings.runtime" not in modules


@needs_no_gpu
def test_real_cuda_bindings_accept_every_call_of_engine_runner(monkeypatch, stored_model, tmp_path):
    """Without a driver each call checks its arguments, and then does nothing."""
    driver, fake = pytest.importorskip("cuda.bindings.driver"), install_fake_gpu(monkeypatch)
    for enum in ("CUstream_flags", "CUstreamCaptureMode", "CUdevice_attribute"):
        setattr(fake.cuda, enum, getattr(driver, enum))
    Embedder(write_fake_plan(stored_model, tmp_path)).close()
    calls = dict(fake.cuda.calls)
    assert calls.keys() == set(re.findall(r"driver\.(cu[A-Z]\w+)", inspect.getsource(cuda)))
    for name, arguments in calls.items():
        function = getattr(driver, name)
        assert are_arguments_accepted_by_binding(function, arguments), name
        assert not arguments or not are_arguments_accepted_by_binding(function, [object()] * len(arguments)), (
            f"{name} checks nothing"
        )


def are_arguments_accepted_by_binding(function, arguments):
    """Returns whether a call passes the binding's argument conversion and reaches the missing driver."""
    try:
        function(*arguments)
    except (TypeError, AttributeError, ValueError):
        return False
    except RuntimeError as error:  # how some versions report that there is no driver
        if not re.search("(?i)libcuda|driver", str(error)):
            raise
    return True
