"""Defines the `bench` command, which prints what `edgereid.benchmark` measures."""

import math
from typing import Any

import click
from click.core import ParameterSource

from edgereid import api
from edgereid.cli import options
from edgereid.cli.output import print_json, print_table
from edgereid.results import Benchmark, Percentiles


@click.command(context_settings=options.build_context_settings_from_defaults(api.benchmark))
@click.option("--engine", "model", type=options.PATH, required=True, metavar="MODEL", help="A .plan, .onnx or .pt.")
@click.option("--sequences", type=int, help="Sequences per call.")
@click.option("--vary", is_flag=True, help="Vary the sequences per call from 1 to --sequences.")
@click.option("--frames", type=int, help="Frames per sequence.  [default: the model's window]")
@click.option("--tracks", type=int, help="Benchmark a Recognizer on one camera with this many tracks.")
@click.option("--fps", type=float, help="With --tracks, the camera's frame rate.")
@click.option("--stay", type=float, help="With --tracks, each person's dwell time in seconds.")
@click.option("--detector", metavar="NAME|FILE", help="With --tracks, also time decoding, detection and tracking.")
@click.option("--video", type=options.PATH, help="With --detector, a file to decode.  [default: a synthetic clip]")
@click.option("--seconds", type=float, help="The measurement time after warm-up.")
@options.add_embedder_options
@options.as_json
def bench(as_json: bool, **arguments: Any) -> None:
    """Benchmark Embedder.embed on BGR crops, or estimate how many cameras a Recognizer can process.

    Example: edgereid bench --engine model.plan --tracks 8
    """
    get_source = click.get_current_context().get_parameter_source
    if arguments["tracks"] is None and ParameterSource.COMMANDLINE in (get_source("fps"), get_source("stay")):
        raise click.UsageError("--fps and --stay describe a camera, so they need --tracks.")
    result = api.benchmark(**arguments)
    if as_json:
        print_json(result)
    else:
        print_table(None, _format_benchmark_rows(result))


def _format_benchmark_rows(result: Benchmark) -> list[tuple[str, str]]:
    power = f", power mode {result.power_mode}" if result.power_mode else ""
    computed = f", computed in {result.arithmetic}" if result.arithmetic != result.precision else ""
    simulated = " (simulated: the file is for a GPU's FP16)" if result.simulated else ""
    return [
        ("device", f"{result.device}{power}, with {result.backend}"),
        ("precision", result.precision + computed + simulated),
        *(_format_embedder_rows(result) if result.cameras is None else _format_recognizer_rows(result, result.cameras)),
        ("load time", f"{result.load_seconds:.2f} s"),
        ("peak memory", f"{result.peak_memory_mb:.0f} MB on the host" if result.peak_memory_mb else "not measured"),
    ]


def _format_embedder_rows(result: Benchmark) -> list[tuple[str, str]]:
    sequences = f"1 to {result.sequences}" if result.varies else result.sequences
    return [
        ("per call", f"{sequences} x {result.frames} frames; {result.calls} calls timed"),
        ("latency", _format_percentiles(result.latency_ms)),
        ("preprocessing", _format_percentiles(result.preprocessing_ms)),
        ("inference", _format_percentiles(result.inference_ms)),
        ("throughput", f"{result.sequences_per_second:.1f} sequences/s, {result.frames_per_second:.1f} frames/s"),
    ]


def _format_recognizer_rows(result: Benchmark, cameras: float) -> list[tuple[str, str]]:
    embedded_fraction = result.frames_per_second / result.sequences_per_second
    camera_count = f"{math.floor(cameras)}" if cameras >= 1 else f"only {cameras:.2g}"
    stage_rows, scope = [], "excluding"
    if result.decoding_fraction is not None:
        video, scope = result.video or "a synthetic MPEG-4 clip (pass --video for your camera's cost)", "including"
        stage_rows = [
            ("decoding", f"{result.decoding_fraction:.0%} of the time, for {video}"),
            ("detection", f"{result.detection_fraction:.0%} of the time, with tracking"),
        ]
    return [
        ("scene", f"synthetic: {result.sequences} tracks, each replaced by a new identity after {result.stay:.3g} s"),
        ("per update", f"embeds {embedded_fraction:.1%} of the boxes; {result.calls} updates timed"),
        ("latency", _format_percentiles(result.latency_ms)),
        ("inference", _format_percentiles(result.inference_ms)),
        *stage_rows,
        ("cameras", f"{camera_count} at {result.fps:g} fps, {scope} decoding, detection and tracking"),
    ]


def _format_percentiles(times: Percentiles) -> str:
    return f"p50 {times.p50:.2f} ms  p95 {times.p95:.2f} ms  p99 {times.p99:.2f} ms"
