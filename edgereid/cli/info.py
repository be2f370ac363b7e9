"""Defines the `info` command, which prints a model's manifest."""

from pathlib import Path

import click
import msgspec

from edgereid.cli import options
from edgereid.cli.output import format_manifest_rows, print_json, print_table, serialize_manifest
from edgereid.deploy.model_metadata import read_model_metadata


@click.command()
@options.model
@options.as_json
def info(model: Path, as_json: bool) -> None:
    """Print a model's metadata without running it.

    Example: edgereid info model.plan
    """
    manifest, record = read_model_metadata(model)
    engine = msgspec.structs.asdict(record) if record else {}
    engine.pop("manifest", None)
    if as_json:
        return print_json(serialize_manifest(manifest) | ({"engine": engine} if engine else {}))
    rows = format_manifest_rows(manifest)
    if engine:
        gpu_text = f"on {engine['gpu']}" if engine["gpu"] else "without a GPU, so not verified"
        build_text = f"built with {engine['library']} {engine['library_version']} {gpu_text}"
        rows.insert(0, ("engine", f"{build_text}; up to {engine['max_batch']} frames per call"))
    return print_table(None, rows)
