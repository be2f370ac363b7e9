"""Probes that each test one dependency by using it. A probe may raise or crash its process."""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from edgereid.doctor.isolation import ProbeResult
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.hardware import count_offline_cores, read_jetson_power_mode

NOT_INSTALLED = "not installed"
_CPU_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp", "asimdhp", "i8mm")


def probe_system() -> ProbeResult:
    """Reports the versions of edgereid, Python and the operating system, and describes the board and its CPU."""
    cpu_info = _read_text_or_empty("/proc/cpuinfo")
    l4t = re.search(r"R(\d+).*REVISION: ([\d.]+)", _read_text_or_empty("/etc/nv_tegra_release"))
    return {
        "edgereid": _get_installed_version("edgereid") or "from source",
        "python": platform.python_version(),
        "os": f"{platform.system()} {platform.release()}, {platform.machine()}",
        "board": _read_text_or_empty("/proc/device-tree/model") or None,
        "jetson_linux": ".".join(l4t.groups()) if l4t else None,
        "cpu": next(iter(re.findall(r"model name\s*: (.+)", cpu_info)), platform.machine()),
        "cpu_features": [feature for feature in _CPU_FEATURES if feature in cpu_info.split()],
        "cores": os.cpu_count(),
        "cores_switched_off": count_offline_cores(),
    }


def probe_jetson_power_mode() -> ProbeResult:
    """Reports a Jetson's power mode, which is None on other machines."""
    return {"mode": read_jetson_power_mode()}


def probe_driver() -> ProbeResult:
    """Reports the NVIDIA driver's version and GPUs. It calls the driver through ctypes, so it needs no package."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise EdgeReidError(NOT_INSTALLED) from None
    version, count, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    library.cuDriverGetVersion(ctypes.byref(version))
    if status := library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)):
        raise EdgeReidError(f"it sees no GPU (CUDA error {status})")
    gpus = [name.value.decode() for index in range(count.value) if not library.cuDeviceGetName(name, len(name), index)]
    release = next(iter(re.findall(r"\s(\d+\.\d[\d.]*)\s", _read_text_or_empty("/proc/driver/nvidia/version"))), None)
    return {"version": release, "cuda": f"{version.value // 1000}.{version.value % 1000 // 10}", "gpus": gpus}


def probe_core_packages() -> ProbeResult:
    """Imports the packages that every job needs, and reports the versions of numpy and SQLite."""
    top_level_modules = "msgspec", "platformdirs", "psutil", "rich", "threadpoolctl"
    for module in ("PIL.Image", "google.protobuf.descriptor_pool", *top_level_modules):
        importlib.import_module(module)
    return {"numpy": _import_package("numpy").__version__, "sqlite": _import_package("sqlite3").sqlite_version}


def probe_opencv() -> ProbeResult:
    """Imports OpenCV, and reports its version."""
    return {"version": _import_package("cv2").__version__}


def probe_cuda_bindings() -> ProbeResult:
    """Reports the version of cuda-bindings and the first GPU that it sees, which may be None."""
    _import_package("cuda")
    from edgereid_runtime.backends.cuda import Gpu, NoGpuError

    result: ProbeResult = {"version": _get_installed_version("cuda-bindings")}
    try:
        gpu = Gpu(0)
    except NoGpuError:
        return result | {"gpu": None}
    return result | {"gpu": gpu.name, "compute_capability": gpu.compute_capability}


def probe_tensorrt(library: Any) -> ProbeResult:
    """Loads the library "tensorrt" or "tensorrt_rtx", and reports its version."""
    from edgereid_runtime.backends.tensorrt import library as tensorrt_library

    if library not in tensorrt_library.list_installed_libraries():
        raise EdgeReidError(NOT_INSTALLED)
    return {"version": tensorrt_library.load_tensorrt(library).version}


def probe_onnx_runtime() -> ProbeResult:
    """Loads ONNX Runtime, and reports its version, its CUDA version, its packages and whether INT8 is slow here."""
    if not importlib.util.find_spec("onnxruntime"):
        raise EdgeReidError(NOT_INSTALLED)
    from edgereid_runtime.backends.onnx_runtime import has_int8_saturation, load_onnx_runtime

    module = load_onnx_runtime()
    return {
        "version": module.__version__,
        "cuda": getattr(module, "cuda_version", None) or None,
        "packages": [name for name in ("onnxruntime", "onnxruntime-gpu") if _get_installed_version(name)],
        "slow_int8": has_int8_saturation(),
    }


def probe_onnx_runtime_on_cuda() -> ProbeResult:
    """Opens a tiny model on the first GPU, and reports the selected execution provider."""
    from edgereid_runtime.backends.onnx_runtime import MATMUL_INTEGER_MODEL, open_session

    return {"provider": open_session(MATMUL_INTEGER_MODEL, gpu=0).get_providers()[0]}


def probe_openvino() -> ProbeResult:
    """Loads OpenVINO, and reports its version and whether it can compute in bf16 on this CPU."""
    if not importlib.util.find_spec("openvino"):
        raise EdgeReidError(NOT_INSTALLED)
    from edgereid_runtime.backends.openvino import has_bf16_instructions
    from edgereid_runtime.backends.openvino_library import load_openvino

    module = load_openvino()
    return {"version": module.__version__.partition("-")[0], "bf16": has_bf16_instructions(module.Core())}


def probe_onnx() -> ProbeResult:
    """Imports the packages that export needs, and reports the version of onnx."""
    _import_package("onnx_ir")
    return {"version": _import_package("onnx").__version__}


def probe_torch() -> ProbeResult:
    """Checks that the `train` extra is installed, and reports PyTorch's version and whether it sees a GPU."""
    module = _import_package("torch")
    for name in ("timm", "onnxscript", "matplotlib"):
        if not importlib.util.find_spec(name):
            raise EdgeReidError(f"{name} is {NOT_INSTALLED}")
    return {"version": str(module.__version__), "cuda": module.version.cuda, "sees_gpu": module.cuda.is_available()}


PROBES: dict[str, Callable[[], ProbeResult]] = {
    "system": probe_system,
    "power": probe_jetson_power_mode,
    "driver": probe_driver,
    "core_packages": probe_core_packages,
    "opencv": probe_opencv,
    "cuda_bindings": probe_cuda_bindings,
    **{library: partial(probe_tensorrt, library) for library in ("tensorrt", "tensorrt_rtx")},
    "onnx_runtime": probe_onnx_runtime,
    "onnx_runtime_on_cuda": probe_onnx_runtime_on_cuda,
    "openvino": probe_openvino,
    "onnx": probe_onnx,
    "torch": probe_torch,
}


def _import_package(module: str) -> Any:
    if not importlib.util.find_spec(module):
        raise EdgeReidError(NOT_INSTALLED)
    return importlib.import_module(module)


def _get_installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _read_text_or_empty(path: str) -> str:
    """Returns a file's text, or an empty string if it cannot be read."""
    try:
        return Path(path).read_text(errors="replace").strip("\0\n")
    except OSError:
        return ""
