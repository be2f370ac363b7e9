"""Defines the `watch` command, which runs the live camera service."""

import os
from pathlib import Path

import click

from edgereid.cli import options
from edgereid.service.config import load_config
from edgereid.service.runner import run_service
from edgereid_runtime.system.extras import require_modules


@click.command()
@click.argument("config", type=options.PATH, metavar="SITE.toml")
def watch(config: Path) -> None:
    """Recognize people on live cameras until stopped, and print each event as a line of JSON.

    SITE.toml needs only a table for each camera: [cameras.door], and url = "rtsp://..." below it. It can also name a
    model, a detector, a gallery and an MQTT broker. ${NAME} in a value is replaced by that environment variable.

    Example: edgereid watch site.toml
    """
    if os.name != "posix":
        raise click.UsageError("watch needs Linux, since it passes sockets to its decoder processes.")
    require_modules()
    run_service(load_config(config))
