"""Converts a sequence model to a single-image one for stateless pipelines, and measures the resulting mAP change."""

import logging
from dataclasses import replace

from edgereid.deploy.sources import ExportSource
from edgereid.evaluation.comparison import create_single_frame_embedder
from edgereid.evaluation.embedding import embed_with_prefetch
from edgereid.evaluation.evaluation_set import EvaluationSet
from edgereid.evaluation.intervals import compute_accuracy_change
from edgereid_export.onnx.interface import convert_to_single_frame
from edgereid_runtime.formats.manifest import Accuracy

log = logging.getLogger(__name__)


def create_single_frame_source(source: ExportSource) -> ExportSource:
    """Returns a single-image source that embeds each frame as `source` embeds a one-frame clip."""
    manifest = source.reference.manifest
    if manifest.window == 1:
        return source
    graph = source.graph.clone()
    convert_to_single_frame(graph, manifest)
    return replace(source, reference=create_single_frame_embedder(source.reference), graph=graph, reference_vectors={})


def measure_single_frame_accuracy_change(
    sequence_source: ExportSource, single_frame_source: ExportSource, evaluation_set: EvaluationSet | None
) -> Accuracy | None:
    """Measures and logs the accuracy change when mean pooling replaces a sequence model's temporal aggregation.

    Args:
        sequence_source: The sequence model.
        single_frame_source: The result of `create_single_frame_source`, after an export on `evaluation_set`.
        evaluation_set: The data of that export, if it had any.

    Returns:
        The scores of both sources, or None without labeled sequences.
    """
    window = sequence_source.reference.manifest.window
    notice = f"This file embeds single frames, whereas the model aggregates windows of {window}."
    if not (evaluation_set and evaluation_set.protocols and any(len(item) > 1 for item in evaluation_set.items)):
        log.info(f"{notice} To measure the mAP change, pass `data=...` with labeled sequences.")
        return None
    sequence_vectors = embed_with_prefetch(sequence_source.reference, evaluation_set.items)
    pooled_vectors = single_frame_source.reference_vectors[evaluation_set]
    cost = compute_accuracy_change(evaluation_set.protocols["all"], sequence_vectors, pooled_vectors)
    low, high = cost.map.interval
    log.info(
        f"{notice} With mean pooling, mAP changes from {cost.map.reference:.2f} to {cost.map.model:.2f} "
        f"(95% interval of the change: {low:+.2f} to {high:+.2f}). The parity check excludes this change."
    )
    return cost
