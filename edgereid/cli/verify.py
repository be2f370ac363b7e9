"""Defines the `verify` command, which prints the verdict of `edgereid.verify` and makes it the exit code."""

from typing import Any

import click

from edgereid import api
from edgereid.cli import options
from edgereid.cli.output import format_parity_rows, print_json, print_table
from edgereid.evaluation.parity import enforce_parity_verdict


@click.command()
@options.model
@click.option("--against", type=options.PATH, required=True, metavar="REFERENCE", help="The reference model.")
@click.option("--data", type=options.PATH, help="Crops, or for a detector a video.  [default: synthetic frames]")
@click.option("--report", type=options.PATH, metavar="FILE.html", help="Also write an HTML report.")
@options.max_drop
@options.strict
@options.simulate_infrared
@options.add_embedder_options
@options.as_json
def verify(strict: bool, as_json: bool, **arguments: Any) -> None:
    """Check a model's parity with a reference model. --device applies to MODEL.

    Example: edgereid verify model.plan --against ckpt.pt --data people/
    """
    parity = api.verify(**arguments)
    if as_json:
        print_json(parity)
    else:
        print_table(None, format_parity_rows(parity))
    enforce_parity_verdict(parity, strict)
