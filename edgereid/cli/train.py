"""Defines the `train` command, which calls `edgereid.train` and prints a summary of the last step."""

import re
from collections.abc import Iterable
from typing import Any

import click
import msgspec

from edgereid import api
from edgereid.cli import options
from edgereid.cli.output import print_json, print_table
from edgereid.training.recipes import BUILT_IN_RECIPES
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.extras import require_modules


@click.command(context_settings=options.build_context_settings_from_defaults(api.train))
@click.argument("data", type=options.PATH)
@click.option("--recipe", required=True, metavar="NAME|FILE.toml", help=f"Built in: {', '.join(BUILT_IN_RECIPES)}.")
@click.option("--from", "start_from", metavar="NAME|FILE", help="A published model or a checkpoint to fine-tune.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a recipe setting.")
@options.max_steps
@click.option("--resume", is_flag=True, help="Resume the unfinished run of this output.")
@click.option("-o", "--output", type=options.PATH)
@options.overwrite
@options.as_json
def train(overrides: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Train a model, and save its last step's weights.

    Example: edgereid train people/ --recipe hcstnet-edge --set seed=1
    """
    require_modules("torch")  # the train extra also installs the TOML parser on Python 3.10
    result = api.train(settings=parse_recipe_overrides(overrides), **arguments)
    if not result.is_leader:
        return
    last_step = result.history[-1] if result.history else {}
    summary: dict[str, object] = {"checkpoint": str(result.checkpoint), "steps": len(result.history)}
    summary |= {name: round(last_step[name], 2) for name in ("loss", "map", "rank1") if name in last_step}
    if as_json:
        print_json(summary)
    else:
        print_table(None, summary.items())


def parse_recipe_overrides(overrides: Iterable[str]) -> dict[str, object]:
    """Parses KEY=VALUE overrides. VALUE is TOML, or a bare string since the shell removes quotes."""
    settings = {}
    for override in overrides:
        if not (match := re.fullmatch(r"\s*([\w.-]+)\s*=(.*)", override)):
            raise EdgeReidError(f"--set takes KEY=VALUE, such as model.rows=2, not {override!r}.")
        settings[match[1]] = _parse_toml_value_or_string(match[2].strip())
    return settings


def _parse_toml_value_or_string(text: str) -> object:
    try:
        return msgspec.toml.decode(f"value = {text}")["value"]
    except msgspec.DecodeError:
        is_list = text.startswith("[") and text.endswith("]")
        return [item.strip() for item in text[1:-1].split(",")] if is_list else text
