"""Defines the `adapt` command, which calls `edgereid.adapt` and prints its self-check and the next commands."""

import shlex
from pathlib import Path
from typing import Any

import click

from edgereid import api
from edgereid.cli import options
from edgereid.cli.output import print_json
from edgereid.recordings.recording import pair_videos_with_tracks


@click.command(context_settings=options.build_context_settings_from_defaults(api.adapt))
@click.argument("files", nargs=-1, required=True, type=options.PATH, metavar="VIDEO [TRACKS] [VIDEO [TRACKS]]...")
@click.option("--from", "start_from", metavar="NAME|FILE", help="A published model or a checkpoint to start from.")
@click.option("-o", "--output", type=options.PATH, metavar="FILE.pt")
@options.add_recording_options
@click.option("--steps", type=int, help="The number of training steps.")
@click.option("--seed", type=int, help="The seed of the held-out set and the batches.")
@options.overwrite
@options.as_json
def adapt(files: tuple[Path, ...], as_json: bool, **arguments: Any) -> None:
    """Fit a model to these cameras, without labels.

    The videos and tracks are as for recognize: simultaneous recordings, one for each camera. A directory from
    recognize --save-crops can replace them. If there is too little footage or no gain, no model is written, and the
    exit code is 1.

    Example: edgereid adapt door.mp4 hall.mp4 -o site.pt
    """
    options.silence_decoder_log()
    result = api.adapt(pair_videos_with_tracks(files), **arguments)
    if as_json:
        print_json(result)
        return
    checkpoint, model = (shlex.quote(str(result.checkpoint.with_suffix(suffix))) for suffix in (".pt", ".onnx"))
    click.echo(
        f"On held-out tracks, pseudo-label mAP rose from {result.source_map:.1f} to {result.adapted_map:.1f}.\n"
        f"Wrote {result.checkpoint}. Export it, and migrate any gallery that keeps crops:\n\n"
        f"  edgereid export {checkpoint} --target cpu -o {model}    # for a GPU, --fp16 instead of --target cpu\n"
        f"  edgereid gallery migrate people.db new.db --model {model}"
    )
