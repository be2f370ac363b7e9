"""Imports TensorRT or TensorRT-RTX, and collects its logged errors for exception messages."""

import importlib
import importlib.util
import logging
from collections import deque
from functools import cache
from typing import Any

from edgereid_runtime.errors import EdgeReidError, summarize_error
from edgereid_runtime.formats.plan import Library
from edgereid_runtime.system.extras import GPU_INSTALL_HINT

log = logging.getLogger("edgereid.tensorrt")

TURING_COMPUTE_CAPABILITY = "7.5"  # TensorRT-RTX's portable plans exclude it
_MIN_TENSORRT_VERSION = (10, 3)
_INSTALL_INSTRUCTIONS: dict[Library, str] = {
    "tensorrt": f"{GPU_INSTALL_HINT}, or on a Jetson make the environment with --system-site-packages",
    "tensorrt_rtx": 'pip install "edgereid[rtx]"',
}


class TensorRt:
    """Holds the imported module as `api` and the logger that collects its errors. It checks the minimum version."""

    def __init__(self, name: Library, module: Any) -> None:
        self.name, self.api = name, module
        self.version: str = module.__version__
        if name == "tensorrt" and tuple(map(int, self.version.split(".")[:2])) < _MIN_TENSORRT_VERSION:
            raise EdgeReidError(f"TensorRT {self.version} is too old: 10.3 (JetPack 6.1) or later is needed.")
        errors = self._errors = deque[str](maxlen=8)

        class Logger(module.ILogger):  # type: ignore[misc]
            """Passes TensorRT's messages to Python's log, and keeps the latest errors."""

            def __init__(self) -> None:
                module.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                """Handles one message. TensorRT may call this from its own threads."""
                if int(severity) <= int(module.ILogger.Severity.ERROR):
                    errors.append(message)
                log.debug("%s", message)

        self.logger = Logger()

    def pop_errors(self) -> str:
        """Returns and clears the logged errors. A failed TensorRT call itself returns only None or False."""
        reasons = "; ".join(" ".join(message.split()) for message in list(self._errors))
        self._errors.clear()
        return reasons or "no error was logged"


def list_installed_libraries() -> list[Library]:
    """Returns the TensorRT libraries that are installed, the preferred one first, without importing any."""
    return [name for name in _INSTALL_INSTRUCTIONS if importlib.util.find_spec(name)]


@cache  # TensorRT requires one logger per process, which must outlive all its objects
def load_tensorrt(name: Library) -> TensorRt:
    """Imports a library once for the whole process, or raises EdgeReidError that says how to install it."""
    try:
        return TensorRt(name, importlib.import_module(name))
    except (ImportError, OSError) as error:
        # Some JetPack 6 images lack this library, which TensorRT needs even where no DLA is used.
        hint = "sudo apt install nvidia-l4t-dla-compiler" if "libnvdla" in str(error) else _INSTALL_INSTRUCTIONS[name]
        raise EdgeReidError(f"Cannot load {name} ({summarize_error(error)}). To install it: {hint}.") from error
