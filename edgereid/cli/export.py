"""Defines the `export` command, which calls `edgereid.export` and prints the new file's manifest."""

from typing import Any

import click

from edgereid import api
from edgereid.api.deployment import try_build_engine
from edgereid.cli import options
from edgereid.cli.output import format_manifest_rows, print_json, print_table, serialize_manifest
from edgereid_calibration.int8.range_method import RangeMethod
from edgereid_export.external.convention import Normalization
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import Precision, Target, Task
from edgereid_runtime.images.preprocessing import Color


@click.command(context_settings=options.build_context_settings_from_defaults(api.export))
@options.model
@click.option("--task", type=options.create_choice_type(Task), help="The model's task.  [default: inferred]")
@click.option("--fp16", is_flag=True, help="Half precision, for GPUs.")
@click.option("--int8", is_flag=True, help="INT8 quantization, calibrated on --data.")
@click.option("--data", type=options.PATH, help="Crops, or for a detector a video, for calibration and parity.")
@click.option("--target", type=options.create_choice_type(Target), help="The deployment target.  [default: tensorrt]")
@click.option("--for", "pipeline", metavar="deepstream", help="Write that pipeline's graph and config.")
@click.option("--dim", type=int, help="Project the embedding to this dimension, fitted on --data.")
@click.option("--like", type=options.PATH, metavar="OLD.onnx", help="Reuse that file's projection.")
@options.max_drop
@options.strict
@click.option("--false-accept-rate", type=float, help="The target false accept rate of the match threshold.")
@click.option("--calibration-crops", type=int, help="The number of crops for INT8 calibration.")
@click.option("--ranges", type=options.create_choice_type(RangeMethod), help="The INT8 range estimation method.")
@click.option("--seed", type=int, help="The seed for sampling calibration crops.")
@options.simulate_infrared
@click.option(
    "--normalize", type=options.create_choice_type(Normalization), help="An external ONNX model's input normalization."
)
@click.option("--mean", type=(float, float, float), metavar="R G B", help="Or its input mean, such as 0.5 0.5 0.5.")
@click.option("--std", type=(float, float, float), metavar="R G B", help="Its input standard deviation, with --mean.")
@click.option("--color", type=options.create_choice_type(Color), help="Its channel order.  [default: rgb]")
@click.option("--size", type=(int, int), metavar="HEIGHT WIDTH", help="Its input size, if that is dynamic.")
@click.option("--frame-size", type=(int, int), metavar="HEIGHT WIDTH", help="Fit a detector to this aspect ratio.")
@click.option("--embedding", metavar="NAME", help="Its embedding output, if it has several outputs.")
@click.option("-o", "--output", type=options.PATH, help="[default: model.onnx, detector.onnx, or the pipeline's name]")
@options.overwrite
@options.as_json
def export(fp16: bool, int8: bool, as_json: bool, **arguments: Any) -> None:
    """Export an ONNX file, if it passes the parity check.

    MODEL is a checkpoint, an external single-image ONNX model, a YOLOX or Ultralytics detector in
    ONNX, an export, or a name from `edgereid models`, which is downloaded. For the tensorrt target
    this also builds the engine, if TensorRT is installed.

    Example: edgereid export ckpt.pt --int8 --data people/ --target cpu
    """
    if fp16 and int8:
        raise EdgeReidError("Choose one of --fp16 and --int8.")
    precision: Precision = "fp32"
    if int8:
        precision = "int8"
    elif fp16:
        precision = "fp16"
    # The engine is built after the summary is printed, since building can take minutes.
    result = api.export(precision=precision, engine=False, **arguments)
    if as_json:
        files = {"file": str(result.path), "settings": [str(path) for path in result.settings]}
        measurements = {"speed_ratio": result.speed_ratio, "single_frame_cost": result.single_frame_cost}
        print_json(files | serialize_manifest(result.manifest) | measurements)
    else:
        rows = [
            ("file", f"{result.path}, {result.path.stat().st_size / 1e6:.1f} MB"),
            *(("settings", str(path)) for path in result.settings),
            *format_manifest_rows(result.manifest),
        ]
        if ratio := result.speed_ratio:
            advice = ": slower, so FP32 is the better choice here" if ratio < 1 else ""
            rows.append(("speed", f"{ratio:.2f}x FP32 on this CPU{advice}"))
        print_table(None, rows)
    if result.manifest.target == "tensorrt":
        try_build_engine(result.path)
