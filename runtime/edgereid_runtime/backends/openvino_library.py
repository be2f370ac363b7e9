"""Imports OpenVINO without its telemetry."""

import importlib
import os
import sys
import threading
from typing import Any

from edgereid_runtime.errors import EdgeReidError, summarize_error
from edgereid_runtime.system.extras import translate_import_errors

# This submodule reports to Google Analytics and writes to the home directory on import. Inference does not need it.
_CONVERTER_MODULE = "openvino.tools.ovc"
_import_lock = threading.Lock()
_is_forked_after_import = False


def load_openvino() -> Any:
    """Returns the `openvino` module. Nothing else in edgereid may import it."""
    check_not_forked_after_import()
    with _import_lock:
        if "openvino" in sys.modules:
            return importlib.import_module("openvino")
        sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]  # None makes the import fail
        try:
            with translate_import_errors():
                openvino = importlib.import_module("openvino")
        except ImportError as error:
            raise EdgeReidError(f"Cannot load openvino ({summarize_error(error)}). Run: edgereid doctor") from error
        finally:
            del sys.modules[_CONVERTER_MODULE]
        vars(openvino)["__getattr__"] = _load_converter_attribute
        return openvino


def check_not_forked_after_import() -> None:
    """Raises EdgeReidError in a child forked after OpenVINO was imported, where a call would deadlock."""
    if _is_forked_after_import:
        raise EdgeReidError(
            "OpenVINO cannot run in a process that was forked after loading it. "
            'Start processes with multiprocessing\'s "spawn" method, or pass `backend="onnxruntime"`.'
        )


def _load_converter_attribute(name: str) -> Any:
    """Imports the converter lazily, as the module `__getattr__`, for an application that uses it."""
    if name not in ("convert_model", "tools"):
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    converter = importlib.import_module(_CONVERTER_MODULE)
    return converter.convert_model if name == "convert_model" else sys.modules["openvino.tools"]


def _mark_if_forked_after_import() -> None:
    global _is_forked_after_import
    _is_forked_after_import = "openvino" in sys.modules or _import_lock.locked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_if_forked_after_import)
