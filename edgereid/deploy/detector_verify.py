"""Runs the parity check between two detector files."""

import importlib.util
from pathlib import Path

from msgspec.structs import replace

from edgereid.deploy.detector_data import sample_frames, scan_detector_data
from edgereid.evaluation.box_parity import evaluate_box_parity
from edgereid_runtime.backends.protocol import is_fp16_simulated_on_cpu
from edgereid_runtime.backends.registry import get_model_suffix
from edgereid_runtime.detection.detector import Detector
from edgereid_runtime.embedding.backend_selection import get_reference_backend_name
from edgereid_runtime.errors import CheckError
from edgereid_runtime.formats.manifest import BoxParity
from edgereid_runtime.formats.onnx_structure import is_edgereid_export
from edgereid_runtime.system.extras import translate_import_errors


def verify_detector(path: Path, model: Detector, against: Path, data: Path | None) -> BoxParity:
    """Compares `model`, loaded from `path`, with an exported detector or with a YOLOX or Ultralytics file.

    If a CPU simulates the model's FP16 arithmetic and the export extra is installed, it also checks for overflow.
    """
    with _open_reference(against, model.threads) as reference:
        frames = sample_frames(scan_detector_data(data), model.manifest).evaluation
        parity = evaluate_box_parity(model, reference, frames)
    if is_fp16_simulated_on_cpu(model.backend) and importlib.util.find_spec("onnx_ir"):
        import onnx_ir as ir

        from edgereid.evaluation.overflow import check_detector_for_fp16_overflow

        try:
            check_detector_for_fp16_overflow(ir.load(path), model.manifest, frames)
        except CheckError as error:
            return replace(parity, verdict="failed", reason=str(error).rstrip("."))
    return parity


def _open_reference(path: Path, threads: int | None) -> Detector:
    if get_model_suffix(path) != ".onnx" or is_edgereid_export(path):
        return Detector(path, backend=get_reference_backend_name(path), threads=threads)
    with translate_import_errors():
        from edgereid_export.detection.model import ExternalDetector

    return Detector(ExternalDetector(path))
