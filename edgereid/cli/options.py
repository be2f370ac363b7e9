"""Defines the arguments and options that several commands share."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from edgereid.deploy.cached_exports import DEFAULT_DETECTOR
from edgereid.evaluation.parity import DEFAULT_MAX_DROP
from edgereid_runtime.embedding.backend_selection import BackendName

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)

model = click.argument("model", type=PATH)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
simulate_infrared = click.option(
    "--simulate-infrared", multiple=True, metavar="CAMERA", help="Read this camera as simulated infrared."
)
max_drop = click.option(
    "--max-drop",
    type=float,
    help=f"The allowed mAP drop.  [default: {DEFAULT_MAX_DROP['fp32']}; {DEFAULT_MAX_DROP['int8']} for INT8]",
)
strict = click.option("--strict", is_flag=True, help="Fail unless the data prove that mAP held.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an existing model without a backup.")
max_steps = click.option("--max-steps", type=int, help="Stop training at this step. 0 gives the untrained model.")
self_test = click.option("--self-test/--no-self-test", default=True, help="Verify the model's outputs at load.")


def add_embedder_options(command: Command) -> Command:
    """Adds `Embedder`'s options to a command: --device, --backend, --threads and --self-test."""
    device = click.option("--device", help="cpu, cuda or cuda:N.  [default: cuda for a .plan, else cpu]")
    threads = click.option("--threads", type=int, help="CPU threads.  [default: one per core]")
    backend = click.option("--backend", type=create_choice_type(BackendName), help="The CPU backend for an .onnx file.")
    return device(backend(threads(self_test(command))))


def add_recording_options(command: Command) -> Command:
    """Adds the options that describe videos and tracks: --detector, --fps, --frame-step and --track-size."""
    detector = click.option(
        "--detector", metavar="NAME|FILE", help=f"For videos without tracks.  [default: {DEFAULT_DETECTOR}]"
    )
    fps = click.option("--fps", type=float, metavar="N", help="The frame rate.  [default: from the timestamps]")
    frame_step = click.option(
        "--frame-step", type=int, metavar="N", help="Detect in every Nth frame, or TRACKS counts only those."
    )
    track_size = click.option(
        "--track-size", metavar="WxH", help="The frame size that TRACKS refers to.  [default: the video's]"
    )
    return detector(fps(frame_step(track_size(command))))


def silence_decoder_log() -> None:
    """Turns off OpenCV's and FFmpeg's logs, since an unreadable file gets our own error message."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")


def build_context_settings_from_defaults(function: Callable[..., object]) -> dict[str, Any]:
    """Returns click context settings that take a command's defaults from the signature of `function`."""
    parameters = inspect.signature(function).parameters.values()
    return {
        "default_map": {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.default not in (parameter.empty, None)
        }
    }


def create_choice_type(literal: object) -> click.Choice[Any]:
    """Returns a click type that accepts the values of a `Literal`."""
    return click.Choice(get_args(literal))
