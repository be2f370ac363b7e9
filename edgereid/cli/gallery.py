"""Defines the `gallery` commands, which add, search, list, rename, merge, remove and migrate people."""

import re
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from edgereid.cli import options
from edgereid.cli.embed import embed_paths, embed_sequences, list_image_sequences, paths_argument, stills_option
from edgereid.cli.gallery_arguments import (
    find_person_id,
    gallery_argument,
    open_gallery_without_model,
    parse_person_id_or_name,
)
from edgereid.cli.gallery_find import find_people
from edgereid.cli.gallery_visits import list_visits, write_report
from edgereid.cli.messages import replace_arguments_with_flags
from edgereid.cli.output import print_json, print_table
from edgereid.progress import show_phase_progress
from edgereid.reports.gallery_page import COLUMNS, format_person_row, write_gallery_page
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.gallery import Gallery
from edgereid_runtime.gallery.reembedding import format_people_summary, migrate_gallery
from edgereid_runtime.gallery.repository import PersonNotFoundError, normalize_and_validate_name
from edgereid_runtime.gallery.storage.factory import DSN_PATTERN


@click.group(commands=[find_people, list_visits, write_report])
def gallery() -> None:
    """Manage and search a gallery of people, in a file or on a server.

    GALLERY is a file or a postgresql:// URL. A PERSON is a name, or an id written as id:7.

    Example: edgereid gallery add people.db model.onnx alice alice/
    """


@gallery.command()
@gallery_argument
@options.model
@click.argument("name")
@paths_argument
@stills_option
@click.option("--expire-after", type=float, metavar="SECONDS", help="The TTL after which these vectors are erased.")
@click.option("--keep-crops", is_flag=True, help="Enable crop storage for this gallery: a few crops per vector.")
@options.add_embedder_options
def add(
    location: str,
    model: Path,
    name: str,
    paths: tuple[Path, ...],
    stills: bool,
    expire_after: float | None,
    keep_crops: bool,
    **loading: Any,
) -> None:
    """Enroll NAME, with one vector per image file and per directory of images.

    Example: edgereid gallery add people.db model.onnx alice alice/
    """
    _validate_person_name(name)  # before --keep-crops changes the gallery
    with Embedder(model, **loading) as embedder:
        sequences = list(list_image_sequences(paths, stills).values())
        vectors = embed_sequences(embedder, sequences)
        with Gallery(location, embedder, expire_after=expire_after, keep_crops=keep_crops) as gallery:
            gallery.add(name, vectors, sequences)
    click.echo(f"Vectors added for {name}: {len(vectors)}.")


@gallery.command()
@gallery_argument
@options.model
@paths_argument
@stills_option
@click.option("-k", type=options.COUNT, default=1, help="The maximum number of names per sequence.")
@click.option("--threshold", type=click.FloatRange(-1, 1), help="The minimum cosine.  [default: the model's own]")
@options.add_embedder_options
@options.as_json
def search(
    location: str,
    model: Path,
    paths: tuple[Path, ...],
    stills: bool,
    k: int,
    threshold: float | None,
    as_json: bool,
    **loading: Any,
) -> None:
    """Identify the person in each image file, and in each directory of images.

    Example: edgereid gallery search people.db model.onnx track17/ -k 3
    """
    Gallery(location).close()  # raises for a mistyped path, where opening with a model would create an empty gallery
    with Embedder(model, **loading) as embedder, Gallery(location, embedder) as gallery:
        names, vectors = embed_paths(embedder, paths, stills)
        with warnings.catch_warnings(record=True) as caught_warnings:
            matches_by_path = dict(zip(names, gallery.search(vectors, k, threshold=threshold), strict=True))
    for warning in caught_warnings:
        click.echo(replace_arguments_with_flags(str(warning.message)), err=True)
    if as_json:
        entries = []
        for path, matches in matches_by_path.items():
            entries.append({"path": path, "matches": [match._asdict() for match in matches]})
        return print_json(entries)
    rows = []
    for path, matches in matches_by_path.items():
        rows += [(path, match.name, f"{match.score:.3f}") for match in matches] or [(path, "(unknown)", "")]
    return print_table(("Path", "Name", "Score"), rows)


@gallery.command("list")
@gallery_argument
@options.as_json
@click.option("--people", "as_records", is_flag=True, help="With --json, print all person records instead of names.")
@click.option("--page", type=options.PATH, metavar="FILE", help="Write an HTML page, with any crops.")
def list_people(location: str, as_json: bool, as_records: bool, page: Path | None) -> None:
    """List all people, with their ids, first and last sightings, and cameras.

    Example: edgereid gallery list people.db --page people.html
    """
    if as_records and not as_json:
        raise click.UsageError("--people requires --json. The table and the page always list all people.")
    if page and DSN_PATTERN.search(str(page)):
        raise click.UsageError("--page must be a file path, not a URL.")
    with Gallery(location) as gallery:
        if page:
            write_gallery_page(page, gallery)
            click.echo(f"Wrote {page}.", err=True)
        if as_json:
            print_json([person._asdict() for person in gallery.people()] if as_records else gallery.names())
        elif not page:
            people = sorted(gallery.people(), key=lambda person: (person.name is None, person.name or ""))
            print_table(COLUMNS, map(format_person_row, people))


@gallery.command()
@gallery_argument
@click.argument("person")
@click.argument("name")
def rename(location: str, person: str, name: str) -> None:
    """Set or change a person's name. A previously unnamed person no longer expires.

    Example: edgereid gallery rename people.db id:7 alice
    """
    _validate_person_name(name)
    with open_gallery_without_model(location) as gallery:
        gallery.rename(parse_person_id_or_name(gallery, person), name)
    click.echo(f"{person} is now named {name}.")


@gallery.command()
@gallery_argument
@click.argument("person")
@click.argument("into")
def merge(location: str, person: str, into: str) -> None:
    """Merge PERSON into INTO, which keeps its id and any name.

    Example: edgereid gallery merge people.db id:12 alice
    """
    with open_gallery_without_model(location) as gallery:
        gallery.merge(parse_person_id_or_name(gallery, person), parse_person_id_or_name(gallery, into))
    click.echo(f"Merged {person} into {into}.")


@gallery.command()
@gallery_argument
@click.argument("person")
def remove(location: str, person: str) -> None:
    """Erase a person, with their vectors, crops and visits.

    Example: edgereid gallery remove people.db alice
    """
    with open_gallery_without_model(location) as gallery:
        id_or_name = parse_person_id_or_name(gallery, person)
        was_listed = find_person_id(gallery, id_or_name) is not None  # a listed person can have no vectors
        count = gallery.remove(id_or_name)  # also erases a person whom an unconfirmed date hides
        if not (was_listed or count):
            raise PersonNotFoundError(gallery.label, id_or_name)
    click.echo(f"Vectors erased for {person}: {count}.")


@gallery.command("erase-crops")
@gallery_argument
def erase_crops(location: str) -> None:
    """Erase all crops and disable crop storage. People and their vectors are kept.

    Example: edgereid gallery erase-crops people.db
    """
    with Gallery(location) as gallery:
        gallery.erase_crops()
    click.echo("The gallery keeps no crops now.")


@gallery.command()
@gallery_argument
@click.argument("destination")
@click.option(
    "--model", type=options.PATH, help="The new model, which re-embeds the stored crops.  [default: the same]"
)
@click.option("--allow-loss", is_flag=True, help="Proceed even if some people have no crops to re-embed.")
@options.add_embedder_options
def migrate(location: str, destination: str, model: Path | None, allow_loss: bool, **loading: Any) -> None:
    """Copy a gallery to a new file or server, or to a new model. The source is not modified.

    Example: edgereid gallery migrate people.db new.db --model new.onnx
    """
    with ExitStack() as stack:
        embedder = stack.enter_context(Embedder(model, **loading)) if model else None
        on_progress = stack.enter_context(show_phase_progress())
        migration = migrate_gallery(location, destination, embedder, allow_loss=allow_loss, on_progress=on_progress)
    click.echo(f"People carried over: {migration.people}. Vectors: {migration.vectors}.")
    if migration.lost_vectors:
        click.echo(f"Vectors left behind, since they had no crops: {migration.lost_vectors}.")
    if migration.unrecognisable:
        click.echo(f"Not recognized until they are added again: {format_people_summary(migration.unrecognisable)}.")
    click.echo("The old gallery still holds everyone. Delete it once the new one is in use.")


def _validate_person_name(name: str) -> None:
    """Raises EdgeReidError if `name` is invalid, or has the form of an id."""
    if re.fullmatch(r"id:[0-9]+", normalize_and_validate_name(name)):
        raise EdgeReidError(
            f"NAME must be a name, but {name} is an id. If that person is unnamed, name them first: "
            f"edgereid gallery rename GALLERY {name} NAME"
        )
