"""Reads a model file's metadata without running inference."""

from pathlib import Path

from edgereid.models.catalog import DETECTOR_CATALOG, get_published_file
from edgereid_runtime.backends.registry import get_model_suffix
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.formats.manifest import AnyManifest, DetectorManifest, Task
from edgereid_runtime.formats.onnx_structure import is_edgereid_export, read_manifest
from edgereid_runtime.formats.plan import PlanRecord, read_plan
from edgereid_runtime.system.extras import translate_import_errors


def read_model_metadata(path: Path) -> tuple[AnyManifest, PlanRecord | None]:
    """Returns the model's manifest and, for an engine, its build record."""
    suffix = get_model_suffix(path)
    if suffix == ".plan":
        record = read_plan(path).record
        return record.manifest, record
    manifest = read_manifest(path) if suffix == ".onnx" else Embedder(path).manifest
    return manifest, None


def is_exported_detector(path: Path) -> bool:
    """Returns whether a model file is a detector that `export` or `build` wrote."""
    return get_model_suffix(path) != ".pt" and isinstance(read_model_metadata(path)[0], DetectorManifest)


def infer_task(model: Path) -> Task:
    """Returns the task of a catalog name or a model file. Whatever is not recognized as a detector counts as re-ID."""
    if get_published_file(model):
        return "detection" if str(model) in DETECTOR_CATALOG else "reid"
    if not model.is_file():
        return "reid"
    if get_model_suffix(model) != ".onnx" or is_edgereid_export(model):
        return "detection" if is_exported_detector(model) else "reid"
    with translate_import_errors():
        from edgereid_export.detection.signature import has_detector_signature

    return "detection" if has_detector_signature(model) else "reid"
