"""Resolves each device's extras for each Python, and checks that they keep to one CUDA major version."""

import re
import subprocess
import sys
from pathlib import Path

DESKTOP, JETSON = "x86_64-manylinux_2_35", "aarch64-manylinux_2_35"
# JetPack 6's Python, which gets other packages than the rest, and then the newest that each platform has.
PYTHONS = {DESKTOP: ("3.10", Path(".python-version").read_text().strip()), JETSON: ("3.10", "3.12")}
# The extras, the platform, and the CUDA major version on each of those.
INSTALLS = [
    ("gpu", DESKTOP, 12, 13),
    ("gpu-cuda12", DESKTOP, 12, 12),
    ("gpu-cuda12,rtx-cuda12", DESKTOP, 12, 12),
    ("cpu,rtx", DESKTOP, 13, 13),
    ("gpu,rtx,train", DESKTOP, None, 13),  # PyPI's torch is for CUDA 13, so on 3.10 pip refuses the mixture
    ("jetson", JETSON, 12, 13),
]
# These carry CUDA's version as their own. For CUDA 13 they dropped the suffix -cu13.
VERSIONED_AS_CUDA = ("cuda-bindings", "cuda-toolkit", "nvidia-cuda-runtime", "nvidia-cuda-nvrtc", "nvidia-cublas")


def resolve_package_versions(extras: str, platform: str, python: str) -> dict[str, tuple[int, ...]]:
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--quiet", "--system-certs"]
    command += ["--python", sys.executable, "--python-version", python, "--python-platform", platform]
    command += [f"--extra={extra}" for extra in extras.split(",")]
    if platform == JETSON:  # a board should compile nothing
        command.append("--only-binary=:all:")
    pins = re.findall(r"^([\w.-]+)==(\d+)\.(\d+)", subprocess.check_output(command, text=True), re.MULTILINE)
    return {name: (int(major), int(minor)) for name, major, minor in pins}


def get_cuda_major_versions(packages: dict[str, tuple[int, ...]]) -> set[int]:
    by_suffix = {int(major) for name in packages for major in re.findall(r"-cu(\d+)", name)}
    return by_suffix | {packages[name][0] for name in VERSIONED_AS_CUDA if name in packages}


def check_extras_compatibility() -> None:
    for extras, platform, *majors in INSTALLS:
        for python, major in zip(PYTHONS[platform], majors, strict=True):
            if major is None:
                continue
            packages = resolve_package_versions(extras, platform, python)
            print(f"[{extras}] on Python {python}: CUDA {sorted(get_cuda_major_versions(packages))}")
            assert get_cuda_major_versions(packages) == {major}
            if "onnxruntime-gpu" in packages:
                assert f"nvidia-cudnn-cu{major}" in packages, "ONNX Runtime cannot use CUDA without cuDNN"
                assert "onnxruntime" not in packages, "the two ONNX Runtime packages overwrite each other"
            if (extras, python) == ("jetson", "3.10"):
                assert packages["numpy"] < (2,), "JetPack 6's OpenCV needs numpy 1"
            if (extras, python) == ("jetson", "3.12"):
                assert packages["onnxruntime"] >= (1, 27), "earlier releases abort when cores are switched off"


if __name__ == "__main__":
    check_extras_compatibility()
