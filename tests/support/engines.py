"""Installs the GPU test double, builds plans for it, and detects a real GPU."""

import hashlib

import pytest

from edgereid import EdgeReidError
from edgereid_export.tensorrt import engine
from edgereid_runtime.backends import cuda
from edgereid_runtime.backends.tensorrt import backend, library
from edgereid_runtime.backends.tensorrt.library import TensorRt, list_installed_libraries
from edgereid_runtime.formats.onnx_structure import read_manifest
from edgereid_runtime.formats.plan import Plan, PlanRecord, write_plan
from support.fake_gpu import FakeGpu

MAX_BATCH = 12


def has_gpu():
    try:
        return bool(cuda.Gpu(0))
    except (EdgeReidError, ImportError):
        return False


needs_gpu = pytest.mark.skipif(
    not (has_gpu() and list_installed_libraries()), reason="needs an NVIDIA GPU and a TensorRT"
)
needs_no_gpu = pytest.mark.skipif(has_gpu(), reason="tests a machine without a GPU")
needs_rtx = pytest.mark.skipif(list_installed_libraries() != ["tensorrt_rtx"], reason="needs TensorRT-RTX alone")


def install_fake_gpu(monkeypatch, installed_library="tensorrt"):
    fake = FakeGpu(MAX_BATCH)
    monkeypatch.setattr(cuda, "load_driver", lambda: fake.cuda)
    for module in (backend, library, engine):
        monkeypatch.setattr(module, "load_tensorrt", lambda name: TensorRt(name, fake.tensorrt))
    for module in (library, engine):
        monkeypatch.setattr(module, "list_installed_libraries", lambda: [installed_library])
    return fake


def build_fake_plan(model, path, **overrides):
    record = {
        "sha256": hashlib.sha256(model.read_bytes()).hexdigest(),
        "library": "tensorrt",
        "library_version": "10.3.0",
        "gpu": "Test double 0",
        "compute_capability": "8.7",
        "max_batch": MAX_BATCH,
        "manifest": read_manifest(model),
    }
    return Plan(path, model.read_bytes(), PlanRecord(**record | overrides))


def write_fake_plan(model, directory, **overrides):
    write_plan(plan := build_fake_plan(model, directory / "model.plan", **overrides))
    return plan.path
