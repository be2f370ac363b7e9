"""Converts an export source to an ONNX file, and writes the file only if it passes the parity check."""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from edgereid.backup import move_file_to_backup
from edgereid.deploy.batch_check import compute_batch_check_vectors
from edgereid.deploy.benchmark import measure_speed_ratio
from edgereid.deploy.calibration import calibrate_and_quantize_to_int8, calibrate_projection
from edgereid.deploy.convention_check import check_input_convention, get_convention_caveat
from edgereid.deploy.match_threshold import fit_match_threshold
from edgereid.deploy.options import ExportOptions
from edgereid.deploy.sources import ExportSource
from edgereid.evaluation.comparison import compare_models
from edgereid.evaluation.overflow import check_graph_for_fp16_overflow
from edgereid.evaluation.parity import (
    DEFAULT_MAX_DROP,
    enforce_parity_verdict,
    evaluate_parity,
    is_above_pixel_baseline,
)
from edgereid.evaluation.split import MIN_CALIBRATION_CROPS, DataSplit
from edgereid_calibration.projection import add_projection_to_manifest, decode_projection_matrix
from edgereid_export.deepstream import render_deepstream_configs
from edgereid_export.onnx.interface import append_projection, convert_to_float_input
from edgereid_export.onnx.precision import convert_to_fp16
from edgereid_export.onnx.serialization import serialize_model_with_manifest
from edgereid_export.tensorrt.graph_checks import check_tensorrt_compatibility
from edgereid_runtime.backends.onnx_runtime import OnnxBackend
from edgereid_runtime.backends.protocol import Backend
from edgereid_runtime.backends.registry import get_model_suffix
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.embedding.self_test import compute_self_test_vectors
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import (
    AnyManifest,
    Manifest,
    ManifestType,
    Precision,
    Target,
    require_manifest_type,
)
from edgereid_runtime.formats.onnx_structure import read_manifest
from edgereid_runtime.formats.plan import rename_stale_engine
from edgereid_runtime.system.files import atomic_write

log = logging.getLogger(__name__)


def export_source(
    source: ExportSource, output: Path, options: ExportOptions, split: DataSplit | None = None
) -> Manifest:
    """Converts `source`, and writes it if it passes the parity check. `edgereid.export` documents the options.

    With `options.pipeline`, `source` must be a single-image model, as `create_single_frame_source` returns.
    """
    _validate_options_for_source(source.reference.manifest, options, split)
    evaluation_set = split.evaluation_set if split else None
    if source.unverified_model:
        caveat = check_input_convention(source.unverified_model, evaluation_set)
    else:
        caveat = get_convention_caveat(source.reference.manifest)

    graph, manifest = _apply_export_options_to_graph(source, options, split)
    if manifest.computes_in_fp16:
        check_graph_for_fp16_overflow(graph, manifest, evaluation_set)
    if manifest.target == "tensorrt":
        check_tensorrt_compatibility(graph)

    with Embedder(OnnxBackend(serialize_model_with_manifest(graph, manifest))) as model:
        cached_vectors = source.reference_vectors.get(evaluation_set)
        comparison = compare_models(model, source.reference, evaluation_set, cached_vectors)
        if evaluation_set:
            source.reference_vectors[evaluation_set] = comparison.reference_vectors
        parity = evaluate_parity(comparison, options.max_drop)
        if caveat and parity.verdict != "failed":
            parity = replace(parity, reason=f"{parity.reason}; {caveat}")
        enforce_parity_verdict(parity, options.strict, f" {output} was not written.")

        threshold = None
        if comparison.is_model_labeled:
            log.info("No match threshold was fitted: in model-labeled data, impostor pairs are only a model's choice.")
        elif split and split.labeled_tracklets and not is_above_pixel_baseline(comparison, parity.accuracy):
            log.info("No match threshold was fitted: the model's mAP is not clearly above that of raw pixels.")
        elif split and split.labeled_tracklets:
            item_vectors = dict(zip(split.evaluation_set.items, comparison.vectors, strict=True))
            threshold = fit_match_threshold(model, split.labeled_tracklets, options.false_accept_rate, item_vectors)
        manifest = replace(manifest, parity=parity, threshold=threshold or manifest.threshold)
        manifest = add_expected_outputs(manifest, model.backend)
    return write_export(graph, manifest, output, options.overwrite)


def add_expected_outputs(manifest: ManifestType, backend: Backend) -> ManifestType:
    """Returns `manifest` with the outputs of `backend` that the self-test and `build` compare with."""
    return replace(
        manifest, self_test=compute_self_test_vectors(backend), batch_check=compute_batch_check_vectors(backend)
    )


def measure_speedup_over_fp32(export_path: Path, source: ExportSource) -> float:
    """Returns the throughput of an exported file divided by that of its source's FP32 graph, on this CPU."""
    baseline = OnnxBackend(
        serialize_model_with_manifest(
            source.graph, _derive_converted_manifest(source.reference.manifest, "fp32", "cpu")
        )
    )
    return measure_speed_ratio(Embedder(export_path, backend="onnxruntime"), Embedder(baseline))


def _validate_options_for_source(manifest: Manifest, options: ExportOptions, split: DataSplit | None) -> None:
    """Raises EdgeReidError if `options` cannot be applied to the source with this `manifest`, or lack data."""
    if options.argument_requiring_calibration and not (split and split.calibration):
        raise EdgeReidError(
            f"{options.argument_requiring_calibration} needs calibration data. "
            f"Pass `data=...` with training identities, or with at least {MIN_CALIBRATION_CROPS} unlabeled crops."
        )
    if manifest.pipeline:
        raise EdgeReidError(
            f"The source ({manifest.model}) was exported for {manifest.pipeline}. Export from the original model."
        )
    if manifest.projection and (options.dim or options.like):
        argument = f"`dim={options.dim}`" if options.dim else f"`like=...` ({options.like})"
        raise EdgeReidError(
            f"The source ({manifest.model}) is an export with a projection to {manifest.embedding_width} dimensions, "
            f"which the new file keeps. Omit {argument}, or export from the full-width model."
        )
    if (manifest.precision, options.precision) == ("fp16", "fp32"):
        log.info('The source is FP16, and this export converts it to FP32. To keep FP16, pass `precision="fp16"`.')


def _derive_converted_manifest(source: Manifest, precision: Precision, target: Target) -> Manifest:
    """Returns the manifest for a converted graph, without the source's parity record and expected outputs."""
    return replace(source, precision=precision, target=target, parity=None, self_test=b"", batch_check=b"")


def _apply_export_options_to_graph(
    source: ExportSource, options: ExportOptions, split: DataSplit | None
) -> tuple[ir.Model, Manifest]:
    """Applies the precision, projection and pipeline of `options` to a copy of the source's graph."""
    graph = source.graph.clone()
    manifest = _derive_converted_manifest(source.reference.manifest, options.precision, options.target)
    projection = None
    if options.like:
        previous = _read_like_manifest(options.like, manifest.space)
        projection = previous.projection
        # Its threshold stays valid, unless a new one is fitted on labeled data.
        manifest = replace(manifest, threshold=previous.threshold if previous.window == manifest.window else None)
    elif split and options.dim:
        projection = calibrate_projection(source.reference, split.calibration, options.dim, options.seed)
        manifest = replace(manifest, threshold=None)  # the source's threshold is valid only in its embedding space
    if split and options.precision == "int8":
        graph, quantization = calibrate_and_quantize_to_int8(
            graph,
            manifest,
            split.calibration,
            crop_count=options.calibration_crops,
            method=options.ranges,
            seed=options.seed,
            max_drop=DEFAULT_MAX_DROP["int8"] if options.max_drop is None else options.max_drop,
        )
        manifest = replace(manifest, quantisation=quantization)
    if manifest.computes_in_fp16:
        convert_to_fp16(graph)
    if projection:  # after the precision conversion, so that it stays in FP32 and is identical in every precision
        append_projection(graph, decode_projection_matrix(projection, manifest.embedding_width))
        manifest = add_projection_to_manifest(manifest, projection)
    if options.pipeline:
        convert_to_float_input(graph, manifest)
        manifest = replace(manifest, pipeline=options.pipeline)
    return graph, manifest


def write_export(graph: ir.Model, manifest: ManifestType, output: Path, overwrite: bool) -> ManifestType:
    """Writes the model and its pipeline configs atomically, backing up files that they do not supersede.

    Returns:
        The manifest as written. Without a threshold of its own, it inherits that of the export that it supersedes.
    """
    superseded = _read_manifest_if_superseded(output, manifest)
    configs: dict[Path, str] = {}
    if isinstance(manifest, Manifest):
        if isinstance(superseded, Manifest) and not manifest.threshold:
            manifest = replace(manifest, threshold=superseded.threshold)
        configs = render_deepstream_configs(output, manifest)

    def back_up_model_and_engine() -> None:
        if stale_engine := rename_stale_engine(output.with_suffix(".plan")):
            log.info(f"The engine of the previous {output.name} was renamed to {stale_engine}.")
        if not (superseded or overwrite):
            move_file_to_backup(output)

    def back_up_changed_config(path: Path, content: bytes) -> None:
        if not overwrite and path.exists() and path.read_bytes() != content:
            move_file_to_backup(path)

    with ExitStack() as stack:  # no file is replaced until all are written
        for path, text in configs.items():
            content = text.encode()
            back_up = partial(back_up_changed_config, path, content)
            stack.enter_context(atomic_write(path, before_replace=back_up)).write_bytes(content)
        temporary_path = stack.enter_context(atomic_write(output, before_replace=back_up_model_and_engine))
        temporary_path.write_bytes(serialize_model_with_manifest(graph, manifest))
    return manifest


def _read_manifest_if_superseded(path: Path, new_manifest: AnyManifest) -> AnyManifest | None:
    """Returns the manifest of the file at `path`, if it has the weights and the interface of `new_manifest`."""
    try:
        manifest = read_manifest(path)
    except (EdgeReidError, OSError):
        return None
    return manifest if _get_model_identity(manifest) == _get_model_identity(new_manifest) else None


def _get_model_identity(manifest: AnyManifest) -> tuple[object, ...]:
    if isinstance(manifest, Manifest):
        return manifest.space, manifest.pipeline
    return manifest.source_hash, manifest.height, manifest.width


def _read_like_manifest(path: Path, space: str) -> Manifest:
    """Returns the manifest of the `like` file, which must have been exported from a model with embedding `space`."""
    if get_model_suffix(path) != ".onnx":
        raise EdgeReidError(f"`like=...` takes the .onnx file of a previous export, not {path}.")
    manifest = require_manifest_type(read_manifest(path), Manifest, path)
    source_space = manifest.projection.source_space if manifest.projection else manifest.space
    if source_space != space:
        raise EdgeReidError(
            f"{path} was exported from other weights (embedding space {source_space}, not {space}), so its galleries "
            "are incompatible. Omit `like=...`, or name an export of this model."
        )
    return manifest
