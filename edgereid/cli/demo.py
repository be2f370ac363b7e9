"""Defines the `demo` command, which runs the demo and prints its tables."""

from pathlib import Path

import click

from edgereid.api.arguments import validate_argument
from edgereid.cli import options
from edgereid.cli.output import print_json, print_table
from edgereid.cli.recognize import print_recognition_summary
from edgereid_runtime.system.extras import require_modules


@click.command()
@click.option("--data", type=options.PATH, help="A labeled dataset.  [default: synthetic data]")
@click.option("-o", "--output", type=options.PATH, default="edgereid-demo", metavar="DIR", help="The output directory.")
@options.max_steps
@options.as_json
def demo(data: Path | None, output: Path, max_steps: int | None, as_json: bool) -> None:
    """Recognize people across two rendered videos, with a model that is trained and exported first.

    It downloads nothing without --data, and writes the annotated videos.

    Example: edgereid demo --data people/
    """
    validate_argument("max_steps", max_steps, int, ge=0)
    require_modules("onnxruntime", "torch")
    from edgereid.demo import run_demo

    rows, result = run_demo(output, data, max_steps)
    if as_json:
        return print_json(rows)
    print_table(
        ("Model", "Size (MB)", "mAP", "Recognizer IDF1", "Cosine to PyTorch", "Sequences/s on this CPU"),
        [
            (
                row.model,
                f"{row.size_mb:.1f}",
                f"{row.map:.2f}",
                f"{row.idf1:.1f}",
                f"{row.cosine:.6f}",
                f"{row.sequences_per_second:.0f}",
            )
            for row in rows
        ],
    )
    click.echo()
    print_recognition_summary(result)
    return click.echo("For your own video, run: edgereid recognize VIDEO --annotate .")
