"""Defines the `embed` command, and the embedding of PATH arguments that `gallery` also uses."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from edgereid.api.arguments import validate_output_path
from edgereid.cli import options
from edgereid.data.listing import find_frame_files_by_sequence
from edgereid.evaluation.embedding import embed_with_prefetch
from edgereid_runtime.arrays import Floats
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.system.files import atomic_write

paths_argument = click.argument("paths", metavar="PATH...", type=options.PATH, nargs=-1, required=True)
stills_option = click.option(
    "--stills", is_flag=True, help="Embed each image separately, not one sequence per directory."
)


def embed_paths(embedder: Embedder, paths: tuple[Path, ...], stills: bool) -> tuple[list[str], Floats]:
    """Returns the name and the embedding of each image sequence under `paths`."""
    sequences = list_image_sequences(paths, stills)
    return [click.format_filename(name) for name in sequences], embed_sequences(embedder, list(sequences.values()))


def list_image_sequences(paths: tuple[Path, ...], stills: bool) -> dict[Path, list[Path]]:
    """Maps each sequence under `paths` to its image files. With `stills`, each image is a sequence."""
    return {name: frames for path in paths for name, frames in find_frame_files_by_sequence(path, stills).items()}


def embed_sequences(embedder: Embedder, sequences: list[list[Path]]) -> Floats:
    """Returns one embedding per sequence, and prints a notice if a directory was treated as a sequence."""
    vectors = embed_with_prefetch(embedder, sequences)
    if any(len(frames) > 1 for frames in sequences):
        click.echo(
            "Each directory is treated as one person's sequence; --stills embeds each image separately.", err=True
        )
    return vectors


@click.command()
@options.model
@paths_argument
@stills_option
@click.option("-o", "--output", type=options.PATH, required=True, metavar="FILE.npz")
@options.add_embedder_options
def embed(model: Path, paths: tuple[Path, ...], stills: bool, output: Path, **embedder_options: Any) -> None:
    """Embed images, and write `vectors`, `paths` and `space` to an .npz file.

    A file is one crop. Each directory of images, at any depth, is one sequence.

    Example: edgereid embed model.onnx tracks/ -o vectors.npz
    """
    validate_output_path(output, ".npz", *paths)
    with Embedder(model, **embedder_options) as embedder:
        names, vectors = embed_paths(embedder, paths, stills)
        with atomic_write(output, private=True) as temporary_path:
            np.savez(temporary_path, vectors=vectors, paths=names, space=embedder.manifest.space)
    click.echo(f"Wrote {len(names)} x {vectors.shape[1]} values to {output}.")
