"""Converts a detector to an ONNX file, and writes the file only if it passes the parity check on boxes."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from edgereid.deploy.calibration import quantize_on_inputs
from edgereid.deploy.detector_data import FrameSplit, sample_frames
from edgereid.deploy.export import add_expected_outputs, write_export
from edgereid.deploy.options import ExportOptions
from edgereid.deploy.sources import load_export_as_fp32_graph
from edgereid.evaluation.box_parity import evaluate_box_parity
from edgereid.evaluation.overflow import check_detector_for_fp16_overflow
from edgereid.evaluation.parity import enforce_parity_verdict
from edgereid.models.catalog import identify_published_detector
from edgereid.progress import track_progress
from edgereid_export.detection.head import Size
from edgereid_export.detection.input_size import compute_input_size
from edgereid_export.detection.model import ExternalDetector
from edgereid_export.onnx.optimization import optimize_graph
from edgereid_export.onnx.precision import convert_to_fp16
from edgereid_export.onnx.serialization import serialize_model_with_manifest
from edgereid_export.tensorrt.graph_checks import check_tensorrt_compatibility
from edgereid_runtime.backends.onnx_runtime import OnnxBackend
from edgereid_runtime.backends.registry import get_model_suffix
from edgereid_runtime.detection.detector import Detector, reject_checkpoint_as_detector
from edgereid_runtime.embedding.self_test import draw_test_frames
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.graph import FRAMES
from edgereid_runtime.formats.manifest import DetectorManifest
from edgereid_runtime.formats.onnx_structure import is_edgereid_export
from edgereid_runtime.system.timing import time_interleaved
from edgereid_runtime.video.files import Video

log = logging.getLogger(__name__)

_MIN_CALIBRATION_FRAMES = 4
_DRIFT_FRAME_STRIDE = 2
_TIMING_ROUNDS = 5
_MAX_INT8_DRIFT = 0.01  # 1 - cosine of the fingerprints


@dataclass(frozen=True)
class DetectorSource:
    """Holds an opened detector.

    Attributes:
        reference: The detector that runs the original file, which is the reference of the parity check.
        graph: The detector as an FP32 graph with edgereid's interface.
        manifest: The manifest of `graph`.
    """

    reference: Detector
    graph: ir.Model
    manifest: DetectorManifest


def open_detector_source(
    path: Path, size: Size | None = None, frame_size: Size | None = None, video: Video | None = None
) -> DetectorSource:
    """Loads a YOLOX or Ultralytics file, or a previous export, whose input size then stays as it is.

    Args:
        path: The .onnx file.
        size: The original's input height and width, if they are dynamic.
        frame_size: The height and width of the frames, to whose aspect ratio the input is fitted.
        video: The video whose size is the default of `frame_size`.
    """
    reject_checkpoint_as_detector(path)
    if get_model_suffix(path) != ".onnx":
        raise EdgeReidError(f"{path} is not an .onnx file. Export a detector from its ONNX file.")
    if is_edgereid_export(path):
        reference = Detector(path, backend="onnxruntime")
        if size or frame_size:
            raise EdgeReidError(
                f"{path} is already an export, with an input of {reference.manifest.height} x "
                f"{reference.manifest.width}. Omit `size=...` and `frame_size=...`, or export from the original file."
            )
        return DetectorSource(reference, load_export_as_fp32_graph(path), reference.manifest)
    published = identify_published_detector(path)
    external = ExternalDetector(path, size, published.name if published else None)
    original_size = external.manifest.height, external.manifest.width
    frame_size = frame_size or ((video.height, video.width) if video else original_size)
    input_size = compute_input_size(frame_size, original_size, external.input_multiple)
    if input_size != original_size:
        try:
            source = _adapt_external_detector(external, input_size)
            with _open_graph(source.graph, source.manifest) as resized:
                parity = evaluate_box_parity(resized, source.reference)
            if parity.boxes and parity.verdict != "failed":
                return source
            reason = parity.reason
        except EdgeReidError as error:
            reason = str(error)
        log.debug(f"The input size {input_size} was rejected: {reason}")
        log.info(
            f"{path} cannot be verified with an input of {input_size[0]} x {input_size[1]}, so it keeps its own, "
            f"{original_size[0]} x {original_size[1]}."
        )
    return _adapt_external_detector(external, original_size)


def export_detector(
    source: DetectorSource, output: Path, options: ExportOptions, video: Video | None = None
) -> DetectorManifest:
    """Converts `source`, and writes it if it passes the parity check. `edgereid.export` documents the options."""
    graph = source.graph.clone()
    manifest = replace(
        source.manifest, precision=options.precision, target=options.target, parity=None, self_test=b"", batch_check=b""
    )
    split = sample_frames(video, manifest)
    if options.precision == "int8":
        graph, manifest = _quantize_detector(graph, manifest, split, options)
    if manifest.computes_in_fp16:
        convert_to_fp16(graph, keep_decoder_in_fp32=True)
        check_detector_for_fp16_overflow(graph, manifest, split.evaluation)
    if manifest.target == "tensorrt":
        check_tensorrt_compatibility(graph)
    with _open_graph(graph, manifest) as model:
        parity = evaluate_box_parity(model, source.reference, split.evaluation)
        if video and not parity.boxes:
            raise EdgeReidError(
                f"The detector finds no person in {parity.frames} frames of {video.path}, so nothing can be "
                "calibrated or compared. Pass `data=...` with a video that shows people."
            )
        if not parity.boxes:
            log.warning(
                f"The detector ({manifest.model}) finds no person in the test images, so its boxes are unchecked. "
                "If it finds none in your video either, its weights may need another input normalization."
            )
        enforce_parity_verdict(parity, options.strict, f" {output} was not written.")
        manifest = add_expected_outputs(replace(manifest, parity=parity), model.backend)
    return write_export(graph, manifest, output, options.overwrite)


def measure_detector_speedup(export_path: Path, source: DetectorSource) -> float:
    """Returns the throughput of an exported file divided by that of its source's FP32 graph, on this CPU."""
    inputs = {FRAMES: draw_test_frames(source.manifest)[:1]}
    backends = OnnxBackend(export_path), OnnxBackend(serialize_model_with_manifest(source.graph, source.manifest))
    seconds, baseline_seconds = time_interleaved([partial(backend.run, inputs) for backend in backends], _TIMING_ROUNDS)
    return min(baseline_seconds) / min(seconds)


def _adapt_external_detector(external: ExternalDetector, input_size: Size) -> DetectorSource:
    graph = external.build_adapted_graph(input_size)
    optimize_graph(graph)
    height, width = input_size
    manifest = replace(
        external.manifest,
        height=height,
        width=width,
        candidates=external.count_candidates(input_size),
        precision="fp32",
    )
    return DetectorSource(Detector(external), graph, manifest)


def _open_graph(graph: ir.Model, manifest: DetectorManifest) -> Detector:
    return Detector(OnnxBackend(serialize_model_with_manifest(graph, manifest)))


def _quantize_detector(
    graph: ir.Model, manifest: DetectorManifest, split: FrameSplit, options: ExportOptions
) -> tuple[ir.Model, DetectorManifest]:
    if len(split.calibration) < _MIN_CALIBRATION_FRAMES:
        raise EdgeReidError(
            f'`precision="int8"` needs {2 * _MIN_CALIBRATION_FRAMES} frames, and `data=...` has '
            f"{len(split.calibration) + len(split.evaluation)}. Pass a longer video."
        )
    inputs = [{FRAMES: frame[None]} for frame in split.calibration]
    graph, quantization = quantize_on_inputs(
        graph,
        manifest,
        track_progress(inputs, "Calibrating"),
        options.ranges,
        inputs[::_DRIFT_FRAME_STRIDE],
        _MAX_INT8_DRIFT,
    )
    return graph, replace(manifest, quantisation=quantization)
