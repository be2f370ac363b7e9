"""Person re-identification (re-ID) for edge devices. Importing this package loads neither torch nor onnx."""

import ast
import importlib
from pathlib import Path
from typing import Any

from edgereid_runtime.backends.registry import register_backend

# Each name in __init__.pyi is imported on first use, so the CLI starts fast and `doctor` runs where numpy is broken.
# The lazy-loader package cannot do this: it rejects imports from another package, such as edgereid_runtime.
_MODULE_BY_NAME = {
    alias.name: str(statement.module)
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_MODULE_BY_NAME)

register_backend(".pt", "edgereid.models.torch_backend:open_checkpoint", required_modules=("torch",))


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'edgereid' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
