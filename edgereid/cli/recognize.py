"""Defines the `recognize` command, which prints the people that `edgereid.recognize` finds in videos."""

from pathlib import Path
from typing import Any, Literal

import click

from edgereid import api
from edgereid.cli import options
from edgereid.cli.output import print_json, print_table
from edgereid.data.model_labeled import MARKER_FILE_NAME
from edgereid.deploy.cached_exports import DEFAULT_MODEL
from edgereid.evaluation.identity_scores import IdentityScores
from edgereid.models.catalog import get_published_file
from edgereid.recordings.recording import pair_videos_with_tracks
from edgereid.recordings.summary import PersonFound, RecognitionResult
from edgereid_runtime.backends.registry import has_model_suffix

_MAX_LISTED_PEOPLE = 30  # the CSV file and the JSON output list all


@click.command(context_settings=options.build_context_settings_from_defaults(api.recognize))
@click.argument(
    "files", nargs=-1, required=True, type=options.PATH, metavar="[MODEL] VIDEO [TRACKS] [VIDEO [TRACKS]]..."
)
@click.option("-o", "--output", type=options.PATH, metavar="FILE.csv", help="The table of boxes and ids.")
@click.option("--gallery", metavar="FILE|URL", help="Match against this gallery, and store new identities in it.")
@click.option("--annotate", type=options.PATH, metavar="DIR", help="Write the videos with the ids drawn in.")
@click.option("--save-crops", type=options.PATH, metavar="DIR", help="Write a pseudo-labeled training dataset.")
@click.option("--report", type=options.PATH, metavar="FILE.html", help="Write visitor counts, flows and timelines.")
@click.option("--truth", type=options.PATH, metavar="FILE", help="A ground-truth CSV file of track and person.")
@click.option("--start", metavar="DATETIME", help="The date of the first frame, such as 2026-05-17T09:30:00.")
@options.add_recording_options
@click.option("--budget", type=int, help="The maximum number of crops to embed per update.  [default: no limit]")
@click.option("--forget-after", metavar="SECONDS|never", help="The TTL of unnamed people. auto: 24 h, or as stored.")
@click.option("--keep-crops", is_flag=True, help="Store crops in the gallery.")
@click.option("--overwrite", is_flag=True, help="Replace an existing output file without a backup.")
@options.add_embedder_options
@options.as_json
def recognize(files: tuple[Path, ...], forget_after: str, as_json: bool, **arguments: Any) -> None:
    """Assign each person in recorded videos one id across tracks and cameras.

    Each video is a camera, and so is a directory of consecutive videos or of images. MODEL is a file or a published
    model's name, by default intel-0287. People are detected and tracked, unless TRACKS gives your own tracker's output
    in MOT format: frame, id, left, top, width, height. Published models are downloaded once.

    Example: edgereid recognize door.mp4 --annotate videos/
    """
    model, paths = (files[0], files[1:]) if _is_model(files[0]) else (Path(DEFAULT_MODEL), files)
    if not paths:
        raise click.UsageError(f"{model} is taken for the model, and no VIDEO follows it.")
    ttl = _parse_ttl(forget_after)
    options.silence_decoder_log()
    result = api.recognize(model, pair_videos_with_tracks(paths), forget_after=ttl, **arguments)
    if as_json:
        print_json(result)
    else:
        print_recognition_summary(result, arguments["save_crops"], arguments["report"])


def _is_model(path: Path) -> bool:
    """Returns whether the first argument is MODEL instead of VIDEO."""
    if get_published_file(path) or has_model_suffix(path):
        return True
    return not (path.suffix or path.parent.name or path.exists())  # a misspelled name


def _parse_ttl(text: str) -> float | Literal["auto"] | None:
    """Returns the `forget_after` argument for the text of --forget-after."""
    if text == "auto":
        return "auto"
    try:
        return None if text == "never" else float(text)
    except ValueError:
        raise click.UsageError(f"--forget-after cannot be {text!r}. Expected seconds, never or auto.") from None


def print_recognition_summary(
    result: RecognitionResult, crops_directory: Path | None = None, report: Path | None = None
) -> None:
    """Prints the people, any scores, and the output files."""
    if 0 < len(result.people) <= _MAX_LISTED_PEOPLE:
        print_table(("id", "name", "boxes", "tracks", "cameras"), map(_format_person_row, result.people))
        click.echo()
    if result.final and result.live:
        header = ("", "IDF1", "ids", "true people", "undecided", "named as someone else")
        print_table(header, [_format_score_row("final", result.final), _format_score_row("live", result.live)])
        click.echo()
    people_text = "1 person" if len(result.people) == 1 else f"{len(result.people):,} people"
    click.echo(f"Found {people_text} in {result.boxes:,} boxes, of which {result.undecided_boxes:,} stayed undecided.")
    click.echo(f"Wrote {', '.join(str(path) for path in (result.path, report, *result.annotated) if path)}.")
    if crops_directory:
        click.echo(
            f"Wrote {result.crops:,} crops to {crops_directory}. {MARKER_FILE_NAME} there explains how to review them."
        )


def _format_person_row(person: PersonFound) -> list[object]:
    track_count = sum(map(len, person.tracks.values()))
    return [person.id, person.name or "", person.boxes, track_count, ", ".join(person.tracks)]


def _format_score_row(name: str, scores: IdentityScores) -> list[object]:
    return [name, f"{scores.idf1:.1f}", scores.ids, scores.people, f"{scores.undecided:.1f}%", f"{scores.wrong:.1f}%"]
