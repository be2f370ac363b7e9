"""Fits an export's INT8 scales and projection matrix on the calibration data."""

from collections.abc import Iterable, Sequence
from functools import partial

import onnx_ir as ir

from edgereid.data.dataset import Tracklet
from edgereid.data.sampling import sample_stratified_clips
from edgereid.evaluation.embedding import embed_with_prefetch
from edgereid.progress import track_progress
from edgereid_calibration.int8.mixed_precision import convert_map_drop_to_drift, quantize_within_accuracy_budget
from edgereid_calibration.int8.quantize import list_calibration_tensors
from edgereid_calibration.int8.range_method import RangeMethod
from edgereid_calibration.int8.ranges import measure_activation_ranges
from edgereid_calibration.projection import fit_projection
from edgereid_runtime.arrays import NamedArrays
from edgereid_runtime.embedding.batching import build_clip_inputs
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import AnyManifest, Manifest, Projection, Quantization

_DRIFT_FRAME_COUNT = 128


def calibrate_and_quantize_to_int8(
    graph: ir.Model,
    manifest: Manifest,
    tracklets: Sequence[Tracklet],
    *,
    crop_count: int,
    method: RangeMethod,
    seed: int,
    max_drop: float,
) -> tuple[ir.Model, Quantization]:
    """Quantizes a graph to INT8, keeping in floating point the layers whose quantization would exceed `max_drop`.

    Args:
        graph: The FP32 model.
        manifest: Its manifest, which gives the input size, the window and the target.
        tracklets: The calibration data to sample crops from.
        crop_count: The number of crops that activation ranges are measured on.
        method: How a tensor's range is estimated from its values.
        seed: The sampling seed.
        max_drop: The maximum mAP drop, in percentage points.

    Returns:
        The quantized graph, and the quantization record for its manifest.
    """
    stills = sample_stratified_clips(tracklets, crop_count, clip_length=1, seed=seed)
    clips = sample_stratified_clips(tracklets, max(4, _DRIFT_FRAME_COUNT // manifest.window), manifest.window, seed + 1)
    range_inputs = (build_clip_inputs(manifest, still) for still in track_progress(stills, "Calibrating"))
    drift_inputs = [build_clip_inputs(manifest, clip) for clip in clips]
    return quantize_on_inputs(graph, manifest, range_inputs, method, drift_inputs, convert_map_drop_to_drift(max_drop))


def quantize_on_inputs(
    graph: ir.Model,
    manifest: AnyManifest,
    range_inputs: Iterable[NamedArrays],
    method: RangeMethod,
    drift_inputs: Sequence[NamedArrays],
    max_drift: float,
) -> tuple[ir.Model, Quantization]:
    """Measures activation ranges on `range_inputs`, and quantizes what stays within `max_drift` on `drift_inputs`."""
    ranges = measure_activation_ranges(graph, list_calibration_tensors(graph, manifest.target), range_inputs, method)
    progress = partial(track_progress, description="Measuring layer sensitivity")
    return quantize_within_accuracy_budget(graph, ranges, manifest, drift_inputs, max_drift, progress)


def calibrate_projection(reference: Embedder, tracklets: Sequence[Tracklet], dim: int, seed: int) -> Projection:
    """Fits a projection to `dim` dimensions on the reference model's embeddings of the calibration `tracklets`.

    Raises:
        EdgeReidError: `dim` is not below the embedding width, or `tracklets` yield fewer than 4 * `dim` clips.
    """
    manifest = reference.manifest
    if dim >= manifest.embedding_width:
        raise EdgeReidError(f"`dim={dim}` must be less than the model's embedding width, {manifest.embedding_width}.")
    clips = list(sample_stratified_clips(tracklets, max(1024, 16 * dim), manifest.window, seed))
    if len(clips) < 4 * dim:
        raise EdgeReidError(
            f"`dim={dim}` needs {4 * dim} training samples, but `data=...` yields {len(clips)}. "
            "Add data, or choose a smaller value."
        )
    return fit_projection(embed_with_prefetch(reference, clips), dim, manifest.space)
