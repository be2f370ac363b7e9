"""Runs the parity check between two model files."""

import importlib.util
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from edgereid.evaluation.comparison import Comparison, compare_models
from edgereid.evaluation.evaluation_set import EvaluationSet
from edgereid.evaluation.parity import evaluate_parity
from edgereid.evaluation.split import read_calibration_evaluation_split
from edgereid_runtime.backends.protocol import is_bf16, is_fp16_simulated_on_cpu
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import CheckError
from edgereid_runtime.formats.manifest import Parity

log = logging.getLogger(__name__)


def read_evaluation_set(models: Iterable[Embedder], data: Path, simulate_infrared: Sequence[str] = ()) -> EvaluationSet:
    """Reads the evaluation set in `data`, excluding the crops that any of `models` may have been calibrated on."""
    is_calibrated = any(model.manifest.quantisation or model.manifest.projection for model in models)
    split = read_calibration_evaluation_split(data, simulate_infrared, calibration=is_calibrated)
    if split.calibration and not split.evaluation_set.protocols:
        count = len(split.evaluation_set.items)
        log.info(f"Comparing on {count} sequences of {data}: the others are reserved for calibration.")
    return split.evaluation_set


def check_file_parity_and_overflow(
    path: Path, model: Embedder, reference: Embedder, evaluation_set: EvaluationSet | None, max_drop: float | None
) -> tuple[Parity, Comparison]:
    """Runs the parity check, and also the overflow check if a CPU simulates the model's FP16 arithmetic.

    Args:
        path: The file that `model` was loaded from.
        model: The model to check.
        reference: The model that it must match.
        evaluation_set: The sequences to compare them on, or None for test images.
        max_drop: The maximum mAP drop in percentage points, or None for the precision's default.

    Returns:
        The verdict, and the embeddings that it is based on.
    """
    comparison = compare_models(model, reference, evaluation_set)
    if is_bf16(model.backend) and comparison.precision == "fp32":
        comparison = replace(comparison, precision="fp16")  # bf16 uses FP16's minimum cosine
    parity = evaluate_parity(comparison, max_drop)
    if not is_fp16_simulated_on_cpu(model.backend):
        return parity, comparison
    if not importlib.util.find_spec("onnx_ir"):
        log.info("FP16 overflow was checked at export only. To check it again on a CPU, install the export extra.")
        return parity, comparison
    from edgereid.evaluation.overflow import check_file_for_fp16_overflow

    try:
        check_file_for_fp16_overflow(path, model.manifest, evaluation_set)
    except CheckError as error:
        parity = msgspec.structs.replace(parity, verdict="failed", reason=str(error).rstrip("."))
    return parity, comparison
