"""Maps model file suffixes to backends."""

import pkgutil
import re
from pathlib import Path
from typing import TYPE_CHECKING

from edgereid_runtime.errors import EdgeReidError, ModelNotFoundError
from edgereid_runtime.system.extras import require_modules, translate_import_errors

if TYPE_CHECKING:
    from edgereid_runtime.backends.protocol import Backend

# For each suffix: its opener, as a dotted name so that it is imported lazily, and the modules that it requires.
_OPENERS: dict[str, tuple[str, tuple[str, ...]]] = {
    ".onnx": ("edgereid_runtime.backends.onnx_runtime:open_onnx_file", ("onnxruntime",)),
    ".plan": ("edgereid_runtime.backends.tensorrt.backend:open_engine", ()),
}
# Third-party suffixes of a checkpoint. torchreid appends the epoch, as in model.pth.tar-60.
_CHECKPOINT_SUFFIX = re.compile(r"\.pth(\.tar(-\d+)?)?$", re.IGNORECASE)


def register_backend(suffix: str, opener: str, required_modules: tuple[str, ...]) -> None:
    """Registers a model file type for `Embedder`.

    Args:
        suffix: The file's suffix, such as ".pt".
        opener: A function as "module:name". It takes the path, the device and the threads, and returns a backend.
        required_modules: The optional packages that it imports.
    """
    _OPENERS[suffix] = opener, required_modules


def open_backend(path: Path, device: str | None, threads: int | None) -> "Backend":
    """Loads a model file on the backend that is registered for its suffix."""
    opener, required_modules = _OPENERS[get_model_suffix(path)]
    require_modules(*required_modules)
    with translate_import_errors():
        backend: Backend = pkgutil.resolve_name(opener)(path, device, threads)
    return backend


def has_model_suffix(path: Path) -> bool:
    """Returns whether a backend is registered for the suffix of `path`, which need not exist."""
    return (".pt" if _CHECKPOINT_SUFFIX.search(path.name) else path.suffix.lower()) in _OPENERS


def get_model_suffix(path: Path) -> str:
    """Returns a model file's suffix in lower case, which is ".pt" for .pth and .pth.tar too.

    Raises:
        EdgeReidError: The file is missing, or no backend reads it.
    """
    if not path.is_file():
        onnx_path = path.parent / f"{path.stem}.onnx"
        is_unbuilt = path.suffix == ".plan" and onnx_path.is_file()
        hint = f" Make it on the GPU with `edgereid build {onnx_path}`, or use {onnx_path} on the CPU."
        raise ModelNotFoundError(f"There is no model file at {path}.{hint if is_unbuilt else ''}", path)
    suffix = ".pt" if _CHECKPOINT_SUFFIX.search(path.name) else path.suffix.lower()
    if suffix not in _OPENERS:
        suffixes = [*_OPENERS, ".pth", ".pth.tar"] if ".pt" in _OPENERS else _OPENERS
        raise EdgeReidError(f"{path} is not a model: its suffix must be one of {', '.join(suffixes)}.")
    return suffix
