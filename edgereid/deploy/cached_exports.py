"""Exports a model or a detector into the user's cache on first use, so that a command can take it by name.

Finding a cached export imports neither onnx nor torch.
"""

import hashlib
import logging
import math
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from edgereid.deploy.options import ExportOptions
from edgereid.models.catalog import CATALOG, DETECTOR_CATALOG, get_cache_directory, reject_name_of_other_task
from edgereid.models.download import resolve_or_download_model_path
from edgereid_runtime.backends.registry import get_model_suffix
from edgereid_runtime.detection.detector import reject_checkpoint_as_detector
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.onnx_structure import is_edgereid_export, read_manifest
from edgereid_runtime.system.extras import require_modules

log = logging.getLogger(__name__)

DEFAULT_MODEL = "intel-0287"
DEFAULT_DETECTOR = "yolox-nano"
_OPTIONS = ExportOptions(target="cpu", overwrite=True)


def get_or_export_cached_model(name: str | os.PathLike[str] = DEFAULT_MODEL) -> Path:
    """Returns the FP32 export of a re-ID model of the catalog. A file path is returned as it is.

    Raises:
        EdgeReidError: `name` is unknown or names a detector, or the download or the export failed.
    """
    reject_name_of_other_task(name, "reid")
    if not (published := CATALOG.get(str(name))):
        return resolve_or_download_model_path(Path(name))

    def write_export(output: Path) -> None:
        from edgereid.deploy.export import export_source
        from edgereid.deploy.sources import open_source

        export_source(open_source(resolve_or_download_model_path(published.name)), output, _OPTIONS)

    return _get_or_export(published.name, published.sha384, write_export)


def get_or_export_cached_detector(
    source: str | os.PathLike[str] = DEFAULT_DETECTOR, frame_size: tuple[int, int] | None = None
) -> Path:
    """Returns the FP32 export of a detector. An export or an engine is returned as it is.

    Args:
        source: A detector's name in the catalog, a YOLOX or Ultralytics ONNX file, an export or an engine.
        frame_size: The height and width of the frames. Each aspect ratio has its own export. By default the
            detector keeps its own input size. Every export accepts frames of any size.

    Raises:
        EdgeReidError: `source` is not a detector, or the download or the export failed.
    """
    reject_name_of_other_task(source, "detection")
    if published := DETECTOR_CATALOG.get(str(source)):
        name, key = published.name, published.sha256
    else:
        path = resolve_or_download_model_path(Path(source))
        reject_checkpoint_as_detector(path)
        if get_model_suffix(path) != ".onnx" or is_edgereid_export(path):
            return path
        # The modification time stands for any weights in other files.
        name, key = path.stem, f"{hashlib.sha256(path.read_bytes()).hexdigest()} {path.stat().st_mtime_ns}"
    if frame_size:
        key += f" {[int(side) // math.gcd(*frame_size) for side in frame_size]}"

    def write_export(output: Path) -> None:
        from edgereid.deploy.detector_export import export_detector, open_detector_source

        original_path = resolve_or_download_model_path(Path(source))
        export_detector(open_detector_source(original_path, frame_size=frame_size), output, _OPTIONS)

    return _get_or_export(name, key, write_export)


def _get_or_export(name: str, key: str, write_export: Callable[[Path], None]) -> Path:
    """Returns the cache entry for `key`. It first calls `write_export(path)` if that is missing or damaged."""
    digest = hashlib.sha256(f"{key} {version('edgereid')}".encode()).hexdigest()[:12]
    path = get_cache_directory() / "exports" / f"{name}-{digest}.onnx"
    try:
        read_manifest(path)
    except (EdgeReidError, OSError):
        require_modules("onnxruntime", "onnx", "onnx_ir")
        log.info(f"Exporting {name} to {path}. Later runs reuse that file.")
        write_export(path)
    return path
