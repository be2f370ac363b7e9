"""Reports a missing optional package with the pip command that installs its extra."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

from edgereid_runtime.errors import EdgeReidError

_EXTRA_BY_MODULE = {
    **dict.fromkeys(["cv2", "onnxruntime"], "cpu"),
    **dict.fromkeys(["cuda"], "gpu"),
    **dict.fromkeys(["paho"], "mqtt"),
    **dict.fromkeys(["openvino"], "openvino"),
    **dict.fromkeys(["psycopg"], "postgres"),
    **dict.fromkeys(["onnx", "onnx_ir"], "export"),
    **dict.fromkeys(["torch", "timm", "onnxscript", "matplotlib", "scipy"], "train"),
}
# The two ONNX Runtime packages overwrite each other.
GPU_INSTALL_HINT = 'pip uninstall onnxruntime, then pip install "edgereid[gpu]" (gpu-cuda12 for a CUDA 12 driver)'


def require_modules(*modules: str) -> None:
    """Raises EdgeReidError unless OpenCV and these modules are installed.

    Call it before the work that needs them, so that one install command covers all missing modules.
    """
    missing_modules = [module for module in ("cv2", *modules) if not importlib.util.find_spec(module)]
    if missing_modules:
        raise _build_missing_module_error(missing_modules)


@contextmanager
def translate_import_errors() -> Iterator[None]:
    """Converts a failed import of an optional package in the block into an EdgeReidError that names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _EXTRA_BY_MODULE:
            raise
        raise _build_missing_module_error([module]) from error


def _build_missing_module_error(modules: list[str]) -> EdgeReidError:
    extras = dict.fromkeys(_EXTRA_BY_MODULE[module] for module in modules)
    command = GPU_INSTALL_HINT if "gpu" in extras else f'pip install "edgereid[{",".join(extras)}]"'
    jetson_hint = "".join(f" (on a Jetson, jetson in place of {name})" for name in extras if name in ("cpu", "gpu"))
    return EdgeReidError(f"{modules[-1]} is not installed. Run: {command}{jetson_hint}")
