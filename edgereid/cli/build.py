"""Defines the `build` command, which calls `edgereid.build`."""

from typing import Any

import click

from edgereid import api
from edgereid.cli import options


@click.command(context_settings=options.build_context_settings_from_defaults(api.build))
@options.model
@click.option("--max-batch", type=int, help="The maximum batch size, in frames.  [default: 32; 8 for a detector]")
@click.option("--workspace", type=int, help="The builder's workspace limit, in MiB.")
@click.option("--gpu", type=int, help="The CUDA device index.")
@options.self_test
@click.option("-o", "--output", type=options.PATH, help="[default: MODEL with the suffix .plan]")
def build(**arguments: Any) -> None:
    """Build a TensorRT engine. Run this on the deployment GPU.

    Example: edgereid build model.onnx --max-batch 16
    """
    api.build(**arguments)
