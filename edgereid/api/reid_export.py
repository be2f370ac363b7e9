"""Implements `export` for a re-ID model."""

from collections.abc import Sequence
from pathlib import Path

from edgereid.api.arguments import StrPath, normalize_camera_names, validate_argument, validate_output_path
from edgereid.deploy.options import ExportOptions
from edgereid.evaluation.split import read_calibration_evaluation_split
from edgereid.models.download import resolve_or_download_model_path
from edgereid.results import ExportResult
from edgereid_export.deepstream import format_config_relative_model_path, render_deepstream_configs
from edgereid_export.external.convention import Convention, Normalization, Triple
from edgereid_runtime.backends.registry import get_model_suffix
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.images.preprocessing import Color
from edgereid_runtime.system.extras import require_modules, translate_import_errors


def export_reid_model(
    model: Path,
    output: StrPath | None,
    options: ExportOptions,
    data: StrPath | None,
    simulate_infrared: Sequence[str | int],
    convention: Convention | None,
    size: tuple[int, int] | None,
    embedding: str | None,
) -> ExportResult:
    """Writes the ONNX file, and builds no engine. `edgereid.export` documents the arguments."""
    if options.argument_requiring_calibration and data is None:
        raise EdgeReidError(
            f"{options.argument_requiring_calibration} is calibrated on real crops. "
            "Pass `data=...` with a data set or a directory of crops."
        )
    pipeline, like = options.pipeline, options.like
    output = Path(f"{pipeline or 'model'}.onnx" if output is None else output)
    validate_output_path(output, ".onnx", like)
    if pipeline:
        format_config_relative_model_path(output)  # rejects an invalid file name before any work is done
    model = resolve_or_download_model_path(model)
    require_modules("onnxruntime", "torch" if get_model_suffix(model) == ".pt" else "onnx_ir")
    validate_output_path(output, ".onnx", model)

    needs_calibration_split = bool(options.precision == "int8" or options.dim or like)
    split = None
    if data is not None:
        split = read_calibration_evaluation_split(
            Path(data), normalize_camera_names(simulate_infrared), calibration=needs_calibration_split
        )
    with translate_import_errors():
        from edgereid.deploy.export import export_source, measure_speedup_over_fp32
        from edgereid.deploy.single_frames import create_single_frame_source, measure_single_frame_accuracy_change
        from edgereid.deploy.sources import open_source

        original = open_source(model, convention, size, embedding)
    source = create_single_frame_source(original) if pipeline else original
    manifest = export_source(source, output, options, split)
    cost = (
        None
        if source is original
        else measure_single_frame_accuracy_change(original, source, split.evaluation_set if split else None)
    )
    ratio = (
        measure_speedup_over_fp32(output, source) if options.target == "cpu" and options.precision != "fp32" else None
    )
    return ExportResult(output, manifest, ratio, None, tuple(render_deepstream_configs(output, manifest)), cost)


def parse_input_convention(
    normalize: Normalization | None, mean: Triple | None, std: Triple | None, color: Color | None
) -> Convention | None:
    """Returns the input convention that `export`'s arguments describe, or None if none is given."""
    validate_argument("normalize", normalize, Normalization)
    validate_argument("color", color, Color)
    validate_argument("mean", mean, Triple)
    validate_argument("std", std, Triple)
    if normalize and not (mean or std):
        return Convention.from_preset(normalize, color or "rgb")
    if mean and std and not normalize:
        return Convention.from_mean_std(mean, std, color or "rgb")
    if normalize or mean or std or color:
        raise EdgeReidError(
            f"The input convention needs either `normalize=...`, or both `mean=...` and `std=...`. "
            f"Got normalize={normalize!r}, mean={mean}, std={std} and color={color!r}."
        )
    return None
