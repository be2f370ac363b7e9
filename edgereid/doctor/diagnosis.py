"""Derives from the probe results which jobs can run, and the command that fixes each blocker."""

import sys
from typing import NamedTuple

from edgereid.doctor.isolation import ProbeResult
from edgereid.doctor.probes import NOT_INSTALLED

_INSTALL_DRIVER = "install NVIDIA's driver, if this machine has an NVIDIA GPU"
_REMOVE_ONNX_RUNTIME = "pip uninstall -y onnxruntime onnxruntime-gpu"


class Blocker(NamedTuple):
    """Holds the reason why a job cannot run on this machine, and the command or action that fixes it."""

    cause: str
    fix: str | None  # None if `cause` already states the fix


def find_blockers_by_job(probe_results: dict[str, ProbeResult]) -> dict[str, Blocker | None]:
    """Maps each job's name to its first blocker, or to None if the job can run."""
    finder = _BlockerFinder(probe_results)
    core_blocker = finder.find_core_packages_blocker() or finder.find_opencv_blocker()
    cpu_blocker = core_blocker or finder.find_onnx_runtime_blocker()
    gpu_blocker = core_blocker or finder.find_driver_blocker() or finder.find_cuda_bindings_blocker()
    return {
        "run .onnx on the CPU": cpu_blocker,
        "run .onnx with OpenVINO": cpu_blocker or finder.find_package_blocker("openvino", "OpenVINO", "openvino"),
        "run .onnx on a GPU": gpu_blocker or finder.find_onnx_runtime_blocker() or finder.find_cuda_provider_blocker(),
        "build and run engines": gpu_blocker or finder.find_tensorrt_blocker(),
        "export ONNX files": cpu_blocker or finder.find_package_blocker("onnx", "onnx", "export"),
        "train, and export checkpoints": cpu_blocker or finder.find_package_blocker("torch", "PyTorch", "train"),
    }


class _BlockerFinder:
    """Finds the blocker of each dependency from the probe results. A dependency that works has None."""

    def __init__(self, probe_results: dict[str, ProbeResult]) -> None:
        self._probe_results = probe_results
        system = probe_results["system"]
        self._is_jetson = bool(system.get("jetson_linux") or "jetson" in (system.get("board") or "").lower())
        self._driver_cuda_major = _parse_major_version(probe_results["driver"].get("cuda"))
        if self._is_jetson:
            self._extra = "jetson"
        elif self._driver_cuda_major:
            self._extra = "gpu-cuda12" if self._driver_cuda_major == 12 else "gpu"
        else:
            self._extra = "cpu"
        self._install_command = f'pip install "edgereid[{self._extra}]"'

    def find_core_packages_blocker(self) -> Blocker | None:
        error = self._get_probe_error("core_packages")
        fix = "pip install --force-reinstall numpy pillow protobuf msgspec platformdirs psutil rich threadpoolctl"
        return Blocker(f"a core package does not load: {error}", f"{fix} && {self._install_command}") if error else None

    def find_opencv_blocker(self) -> Blocker | None:
        if not (error := self._get_probe_error("opencv")):
            return None
        if error != NOT_INSTALLED and not self._is_jetson:
            return Blocker(f"OpenCV: {error}", "pip install --force-reinstall opencv-python-headless")
        # A Jetson uses JetPack's OpenCV, which fails to load with numpy 2.
        lacks_jetpack = self._is_jetson and error == NOT_INSTALLED
        return Blocker(
            f"OpenCV: {error}", self._get_jetpack_install_and_venv_command() if lacks_jetpack else self._install_command
        )

    def find_onnx_runtime_blocker(self) -> Blocker | None:
        error = self._get_probe_error("onnx_runtime")
        if error == NOT_INSTALLED:
            return Blocker(f"ONNX Runtime: {error}", self._install_command)
        if error and "nvpmodel" in error:
            return Blocker(error, None)
        return (
            Blocker(f"ONNX Runtime: {error}", f"{_REMOVE_ONNX_RUNTIME} && {self._install_command}") if error else None
        )

    def find_driver_blocker(self) -> Blocker | None:
        if self._probe_results["cuda_bindings"].get("gpu"):
            return None
        if error := self._get_probe_error("driver"):
            return Blocker(
                f"NVIDIA driver: {error}", "sudo apt install nvidia-jetpack" if self._is_jetson else _INSTALL_DRIVER
            )
        if self._driver_cuda_major < 12:
            return Blocker(
                "the driver is older than CUDA 12", "upgrade JetPack" if self._is_jetson else "upgrade the driver"
            )
        return None

    def find_cuda_bindings_blocker(self) -> Blocker | None:
        bindings = self._probe_results["cuda_bindings"]
        if bindings.get("gpu"):
            return None
        cause = bindings.get("error") or f"{bindings['version']} sees no GPU on a CUDA {self._driver_cuda_major} driver"
        return Blocker(f"cuda-bindings: {cause}", self._get_gpu_install_command())

    def find_cuda_provider_blocker(self) -> Blocker | None:
        if not (error := self._get_probe_error("onnx_runtime_on_cuda")):
            return None
        if self._is_jetson:
            return Blocker("PyPI has no ONNX Runtime for a Jetson's GPU", "use an engine: edgereid build model.onnx")
        has_provider = self._probe_results["onnx_runtime"].get("cuda")
        return Blocker(error if has_provider else "this ONNX Runtime is for CPUs", self._get_gpu_install_command())

    def find_tensorrt_blocker(self) -> Blocker | None:
        error = self._get_probe_error("tensorrt")
        if error == NOT_INSTALLED and not self._is_jetson:  # standard TensorRT is preferred wherever it is installed
            error = self._get_probe_error("tensorrt_rtx")
        if error == NOT_INSTALLED:
            return Blocker(
                f"TensorRT: {error}",
                self._get_jetpack_install_and_venv_command() if self._is_jetson else self._get_gpu_install_command(),
            )
        if error and error.startswith("crashed"):
            return Blocker(
                f"TensorRT: {error}",
                self._get_jetpack_install_and_venv_command() if self._is_jetson else self._get_gpu_install_command(),
            )
        return Blocker(error, None) if error else None

    def find_package_blocker(self, probe: str, name: str, extra: str) -> Blocker | None:
        error = self._get_probe_error(probe)
        return Blocker(f"{name}: {error}", f'pip install "edgereid[{extra}]"') if error else None

    def _get_probe_error(self, probe: str) -> str | None:
        return self._probe_results[probe].get("error")

    def _get_gpu_install_command(self) -> str:
        return self._install_command if self._is_jetson else f"{_REMOVE_ONNX_RUNTIME} && {self._install_command}"

    def _get_jetpack_install_and_venv_command(self) -> str:
        return f"sudo apt install nvidia-jetpack && python3 -m venv --system-site-packages {sys.prefix}"


def _parse_major_version(version: str | None) -> int:
    return int(version.partition(".")[0]) if version else 0
