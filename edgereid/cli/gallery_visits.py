"""Defines the commands `gallery visits` and `gallery report`."""

import csv
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from pathlib import Path

import click
from rich.cells import cell_len

from edgereid.cli import options
from edgereid.cli.gallery_arguments import (
    find_person_id,
    gallery_argument,
    open_gallery_without_model,
    parse_person_id_or_name,
)
from edgereid.cli.output import print_json
from edgereid.recordings.people_csv import escape_formula
from edgereid.reports.pages import reject_unrelated_file
from edgereid.reports.visit_report import GENERATOR, write_visit_report
from edgereid_runtime.gallery.repository import PersonNotFoundError
from edgereid_runtime.gallery.storage.factory import DSN_PATTERN
from edgereid_runtime.gallery.visits import Visit

_FIELDS = ("person_id", "name", "camera", "start", "end", "duration")
_DAYS_AGO = {"today": 0, "yesterday": 1}
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


@click.command("visits")
@gallery_argument
@click.option("--person", metavar="PERSON", help="Only this person: a name, or an id written as id:7.")
@click.option("--camera", metavar="NAME", help="Only this camera.")
@click.option("--since", metavar="TIME", help="Only visits that end at or after this time.")
@click.option("--until", metavar="TIME", help="Only visits that start before this time, or by the end of this date.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV instead of a table.")
@options.as_json
def list_visits(
    location: str,
    person: str | None,
    camera: str | None,
    since: str | None,
    until: str | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """List who was in view of which camera, when, and for how long.

    A TIME is today, yesterday, a date, or an ISO 8601 time, which is local unless it has an offset.

    Example: edgereid gallery visits people.db --camera door --since 2026-05-17T09:00
    """
    if as_csv and as_json:
        raise click.UsageError("Pass only one of --csv and --json.")
    start = None if since is None else _parse_time("--since", since)
    end = None if until is None else _parse_time("--until", until, includes_whole_date=True)
    if start is not None and end is not None and start > end:
        raise click.UsageError(f"--since {since} must not be after --until {until}.")
    with open_gallery_without_model(location) as gallery:
        id_or_name = None if person is None else parse_person_id_or_name(gallery, person)
        if id_or_name is not None and find_person_id(gallery, id_or_name) is None:
            raise PersonNotFoundError(gallery.label, id_or_name)
        visits = gallery.list_visits(id_or_name, camera=camera, since=start, until=end)
    if as_json:
        print_json([serialize_visit(visit) for visit in visits])
    elif as_csv:
        writer = csv.DictWriter(sys.stdout, _FIELDS, lineterminator="\n")
        writer.writeheader()
        for visit in visits:
            escaped = visit._replace(name=escape_formula(visit.name or ""), camera=escape_formula(visit.camera))
            writer.writerow(serialize_visit(escaped))
    else:
        print_visit_table(visits)


@click.command("report")
@gallery_argument
@click.option("-o", "--output", type=options.PATH, default="report.html", metavar="FILE", help="The page to write.")
@click.option("--since", metavar="DATE", help="The first date.  [default: the first with visits]")
@click.option("--until", metavar="DATE", help="The last date.  [default: the last with visits]")
@click.option("--exclude", multiple=True, metavar="PERSON", help="Omit this person, such as staff. Repeatable.")
def write_report(location: str, output: Path, since: str | None, until: str | None, exclude: tuple[str, ...]) -> None:
    """Write an HTML page of visitor counts, dwell times, flows and timelines.

    A DATE is today, yesterday, or a date such as 2026-05-17.

    Example: edgereid gallery report people.db --since today --exclude alice
    """
    dates = []
    for flag, text in (("--since", since), ("--until", until)):
        dates.append(None if text is None else _parse_date(text))
        if text is not None and dates[-1] is None:
            raise click.UsageError(f"{flag} cannot be {text!r}. Expected today, yesterday or a date like 2026-05-17.")
    first, last = dates
    if first and last and first > last:
        raise click.UsageError(f"--since {since} must not be after --until {until}.")
    if DSN_PATTERN.search(str(output)):
        raise click.UsageError("--output must be a file path, not a URL.")
    reject_unrelated_file(output, GENERATOR, "a visit report")
    with open_gallery_without_model(location) as gallery:
        write_visit_report(output, gallery, first, last, [parse_person_id_or_name(gallery, text) for text in exclude])
    click.echo(f"Wrote {output}.")


def serialize_visit(visit: Visit) -> dict[str, object]:
    """Returns a visit's fields for CSV or JSON, with its times as local ISO 8601 text."""
    start, end = (_convert_to_local_time(time).isoformat(timespec="milliseconds") for time in (visit.start, visit.end))
    return visit._asdict() | {"start": start, "end": end, "duration": round(visit.duration, 3)}


def print_visit_table(visits: Sequence[Visit]) -> None:
    """Prints aligned columns. `print_table` would take minutes for a month of visits."""
    rows = [["Id", "Name", "Camera", "Start", "End", "Seconds"]]
    for visit in visits:
        times = (_convert_to_local_time(time).isoformat(" ", "seconds") for time in (visit.start, visit.end))
        rows.append([f"id:{visit.person_id}", visit.name or "(unnamed)", visit.camera, *times, f"{visit.duration:.1f}"])
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for *cells, seconds in rows:
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=False)]
        print(*padded, seconds.rjust(widths[-1]), sep="  ")


def _convert_to_local_time(unix_time: float) -> datetime:
    return (_EPOCH + timedelta(seconds=unix_time)).astimezone()


def _parse_date(text: str) -> date | None:
    if text in _DAYS_AGO:
        return date.today() - timedelta(days=_DAYS_AGO[text])
    with suppress(ValueError):
        return date.fromisoformat(text)
    return None


def _parse_time(flag: str, text: str, includes_whole_date: bool = False) -> float:
    """Returns a Unix time. A date means the start of that local day, or its end if `includes_whole_date` is set."""
    with suppress(ValueError, OverflowError, OSError):
        if day := _parse_date(text):
            return datetime.combine(day + timedelta(days=includes_whole_date), datetime.min.time()).timestamp()
        return datetime.fromisoformat(re.sub("Z$", "+00:00", text)).timestamp()  # Python 3.10 does not parse Z
    raise click.UsageError(
        f"{flag} cannot be {text!r}. Expected today, yesterday, a date or an ISO 8601 time like 2026-05-17T09:30."
    )
