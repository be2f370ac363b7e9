"""Checks the range of every FP16 activation, since a CPU computes in FP32 and its outputs do not reveal overflow."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgereid.data.sampling import sample_stratified_clips
from edgereid.evaluation.comparison import generate_black_and_white_and_noise_images, generate_test_sequences
from edgereid.evaluation.evaluation_set import EvaluationSet
from edgereid_calibration.int8.ranges import measure_activation_ranges
from edgereid_export.onnx.precision import check_fp16_range, list_fp16_activations
from edgereid_runtime.arrays import NamedArrays, Pixels
from edgereid_runtime.embedding.batching import build_clip_inputs
from edgereid_runtime.embedding.self_test import draw_test_frames
from edgereid_runtime.formats.graph import FRAMES
from edgereid_runtime.formats.manifest import DetectorManifest, Manifest
from edgereid_runtime.images.generated import generate_black_white_noise_frames

_REAL_FRAME_COUNT = 32


def check_graph_for_fp16_overflow(model: ir.Model, manifest: Manifest, evaluation_set: EvaluationSet | None) -> None:
    """Runs the graph on test images and sampled real frames. Raises CheckError if a tensor nears the FP16 maximum."""
    clips: list[Iterable[Pixels]] = [
        *generate_test_sequences(manifest)[:4],
        *generate_black_and_white_and_noise_images(manifest),
    ]
    if evaluation_set:
        clips += sample_stratified_clips(evaluation_set.items, _REAL_FRAME_COUNT, clip_length=1, seed=0)
    _check_inputs_for_fp16_overflow(model, (build_clip_inputs(manifest, clip) for clip in clips))


def check_detector_for_fp16_overflow(model: ir.Model, manifest: DetectorManifest, frames: Iterable[Pixels]) -> None:
    """Does the same for a detector, on test images and on letterboxed `frames`."""
    images = [*draw_test_frames(manifest), *generate_black_white_noise_frames(manifest.height, manifest.width), *frames]
    _check_inputs_for_fp16_overflow(model, ({FRAMES: image[None]} for image in images))


def _check_inputs_for_fp16_overflow(model: ir.Model, batches: Iterable[NamedArrays]) -> None:
    ranges = measure_activation_ranges(model, list_fp16_activations(model), batches)
    check_fp16_range({name: float(np.abs(bounds).max()) for name, bounds in ranges.items()})


def check_file_for_fp16_overflow(path: Path, manifest: Manifest, evaluation_set: EvaluationSet | None) -> None:
    """Runs `check_graph_for_fp16_overflow` on an ONNX file, so that callers need not import onnx_ir."""
    check_graph_for_fp16_overflow(ir.load(path), manifest, evaluation_set)
