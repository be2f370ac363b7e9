"""Implements `export` for a person detector."""

from pathlib import Path

from edgereid.api.arguments import validate_output_path
from edgereid.deploy.detector_data import scan_detector_data
from edgereid.deploy.options import ExportOptions
from edgereid.models.download import resolve_or_download_model_path
from edgereid.results import ExportResult
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.extras import require_modules


def export_detector_model(
    model: Path,
    output: Path,
    options: ExportOptions,
    data: Path | None,
    size: tuple[int, int] | None,
    frame_size: tuple[int, int] | None,
) -> ExportResult:
    """Writes the ONNX file, and builds no engine. `edgereid.export` documents the arguments."""
    if options.precision == "int8" and data is None:
        raise EdgeReidError(
            '`precision="int8"` is calibrated on real frames. Pass `data=...` with a video or a directory of frames.'
        )
    validate_output_path(output, ".onnx", model)
    require_modules("onnxruntime", "onnx_ir")
    video = scan_detector_data(data)
    model = resolve_or_download_model_path(model)
    validate_output_path(output, ".onnx", model)
    from edgereid.deploy.detector_export import export_detector, measure_detector_speedup, open_detector_source

    source = open_detector_source(model, size, frame_size, video)
    manifest = export_detector(source, output, options, video)
    ratio = (
        measure_detector_speedup(output, source) if options.target == "cpu" and options.precision != "fp32" else None
    )
    return ExportResult(output, manifest, ratio)
