"""Defines the `models` command, which lists the catalog of published models."""

from typing import Any

import click

from edgereid.cli import options
from edgereid.cli.output import print_json, print_table
from edgereid.models.catalog import CATALOG, DETECTOR_CATALOG, PublishedFile, get_cache_path


@click.command()
@options.as_json
def models(as_json: bool) -> None:
    """List the published re-ID models and detectors that export accepts by name.

    This downloads nothing. The mAP on Market-1501 is the figure that the authors report.

    Example: edgereid models
    """
    entries: list[PublishedFile] = [*CATALOG.values(), *DETECTOR_CATALOG.values()]
    if as_json:
        return print_json([_serialize_entry(entry) for entry in entries])
    print_table(("name", "task", "size", "license", "Market-1501 mAP", "downloaded"), map(_format_row, entries))
    click.echo("\n".join(["", *dict.fromkeys(entry.training_data for entry in entries)]))
    return click.echo(f"To use one: edgereid export {entries[0].name} --fp16")


def _format_row(entry: PublishedFile) -> tuple[object, ...]:
    fields = _serialize_entry(entry)
    downloaded = "yes" if fields["downloaded"] else "no"
    size = f"{entry.size / 1e6:.1f} MB"
    return entry.name, fields["task"], size, entry.licence, fields["market_map"] or "-", downloaded


def _serialize_entry(entry: PublishedFile) -> dict[str, Any]:
    path = get_cache_path(entry)
    names = "name", "url", "size", "sha256", "sha384", "licence", "market_map", "training_data"
    task = "reid" if entry.name in CATALOG else "detection"
    status = {"task": task, "path": str(path), "downloaded": entry.matches_file(path)}
    return {name: getattr(entry, name, None) for name in names} | status
