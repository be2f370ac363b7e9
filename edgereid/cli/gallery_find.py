"""Defines the command `gallery find`."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import click

from edgereid.cli import options
from edgereid.cli.embed import embed_sequences, list_image_sequences, paths_argument, stills_option
from edgereid.cli.gallery_arguments import gallery_argument
from edgereid.cli.gallery_visits import print_visit_table, serialize_visit
from edgereid.cli.messages import replace_arguments_with_flags
from edgereid.cli.output import print_json, print_table
from edgereid.deploy.cached_exports import DEFAULT_DETECTOR, get_or_export_cached_detector, get_or_export_cached_model
from edgereid.models.catalog import DETECTOR_CATALOG, get_cache_path
from edgereid_runtime.arrays import Floats
from edgereid_runtime.detection.detector import Detector
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.gallery import Gallery
from edgereid_runtime.images.decode import decode_image
from edgereid_runtime.matching.template_search import Candidate

_MIN_CROP_ASPECT_RATIO = 1.8  # height over width; a portrait photo has at most 16:9
_MIN_PORTRAIT_PHOTO_WIDTH = 480  # in pixels


class _Query(NamedTuple):
    """Holds one person of an image. `box` is None for a crop."""

    box: list[int] | None
    vector: Floats


@click.command("find")
@gallery_argument
@options.model
@paths_argument
@stills_option
@click.option("--detector", metavar="NAME|FILE", help="Detect the people in every image with this detector.")
@click.option("--crop", "is_crop", is_flag=True, help="Treat every image as the crop of one person.")
@click.option("-k", type=options.COUNT, default=3, help="The maximum number of candidates per person.")
@options.add_embedder_options
@options.as_json
def find_people(
    location: str,
    model: Path,
    paths: tuple[Path, ...],
    stills: bool,
    detector: str | None,
    is_crop: bool,
    k: int,
    as_json: bool,
    **loading: Any,
) -> None:
    """Find the people of a crop or a photo, named or not, and list their visits.

    An image that is not shaped like a crop is a photo, and needs a detector. The default one is used if it is cached.

    Example: edgereid gallery find people.db model.onnx photo.jpg
    """
    if detector and is_crop:
        raise click.UsageError("Pass only one of --detector and --crop.")
    Gallery(location).close()  # raises for a mistyped path, where opening with a model would create an empty gallery
    sequences = list_image_sequences(paths, stills or bool(detector))
    with ExitStack() as stack:
        embedder = stack.enter_context(Embedder(get_or_export_cached_model(model), **loading))
        gallery = stack.enter_context(Gallery(location, embedder))

        @cache
        def open_detector() -> Detector:
            path = get_or_export_cached_detector(detector or DEFAULT_DETECTOR)
            return stack.enter_context(Detector(path, threads=embedder.threads))

        crops = {
            name: frames
            for name, frames in sequences.items()
            if not detector and (is_crop or len(frames) > 1 or not _requires_detection(frames[0]))
        }
        crop_vectors = dict(zip(crops, embed_sequences(embedder, list(crops.values())), strict=True))
        queries = {
            click.format_filename(name): [_Query(None, crop_vectors[name])]
            if name in crops
            else list(_iter_detected_people(frames[0], open_detector(), embedder))
            for name, frames in sequences.items()
        }
        with warnings.catch_warnings(record=True) as caught_warnings:
            results = {
                path: [(query.box, gallery.find_people(query.vector, k)[0]) for query in path_queries]
                for path, path_queries in queries.items()
            }
        for warning in caught_warnings:
            click.echo(replace_arguments_with_flags(str(warning.message)), err=True)
        if as_json:
            entries = []
            for path, people in results.items():
                serialized = [_serialize_result(gallery, box, candidates) for box, candidates in people]
                entries.append({"path": path, "people": serialized})
            print_json(entries)
            return
        for path, people in results.items():
            if not people:
                click.echo(f"{path}: no person was detected. If the image is a crop, pass --crop.\n")
            for box, candidates in people:
                _print_result(gallery, path if box is None else f"{path}, box {box}", candidates)


def _requires_detection(path: Path) -> bool:
    """Returns whether the default detector must run on an image. Raises EdgeReidError for a photo without one."""
    height, width, _ = decode_image(path).shape
    if height >= _MIN_CROP_ASPECT_RATIO * width or width < min(height, _MIN_PORTRAIT_PHOTO_WIDTH):
        return False
    if get_cache_path(DETECTOR_CATALOG[DEFAULT_DETECTOR]).is_file():
        return True
    raise EdgeReidError(
        f"{path} is {width} x {height} pixels, which is too wide for the crop of one person. "
        f"Pass --detector {DEFAULT_DETECTOR} to detect the people in it, or --crop if it is a crop."
    )


def _iter_detected_people(path: Path, detector: Detector, embedder: Embedder) -> Iterator[_Query]:
    """Yields the people of a photo, from left to right."""
    frame = decode_image(path)
    [(boxes, _)] = detector.detect_batch([frame], color="rgb")
    result = embedder.embed_boxes(frame, boxes, color="rgb")
    for row in boxes[:, 0].argsort():
        if result.valid[row]:
            yield _Query(boxes[row].round().astype(int).tolist(), result.vectors[row])


def _serialize_result(gallery: Gallery, box: list[int] | None, candidates: list[Candidate]) -> dict[str, object]:
    serialized = [
        candidate._asdict() | {"visits": [serialize_visit(visit) for visit in gallery.list_visits(candidate.id)]}
        for candidate in candidates
    ]
    return {"box": box, "candidates": serialized}


def _print_result(gallery: Gallery, title: str, candidates: list[Candidate]) -> None:
    """Prints one person's candidates, and the visits of those that match."""
    if not candidates:
        click.echo(f"{title}: no match. The gallery has no vectors.\n")
        return
    verdict = f"matches id:{candidates[0].id}" if candidates[0].is_match else "no match. The most similar people:"
    click.echo(f"{title}: {verdict}")
    rows, matching_visits = [], []
    for identity_id, name, score, is_match in candidates:
        visits = gallery.list_visits(identity_id)
        rows.append(
            (f"id:{identity_id}", name or "(unnamed)", f"{score:.3f}", "yes" if is_match else "no", len(visits))
        )
        matching_visits += visits if is_match else []
    print_table(("Id", "Name", "Score", "Match", "Visits"), rows)
    click.echo()
    if matching_visits:
        print_visit_table(matching_visits)
        click.echo()
