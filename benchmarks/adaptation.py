"""Adapts intel-0287 to public footage without its labels, and scores the result on other footage.

Usage: python benchmarks/adaptation.py DATA DIRECTORY [--pets-video FILE] [--pets-views DIRECTORY]
           [--wildtrack-crops DIRECTORY] [--sites NAME...] [--seeds N...]

DIRECTORY keeps the crops, models and embeddings, so that an interrupted run continues.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from evaluation_replay import Boxes, run_recognizer, score_box_ids
from evaluation_sets import PETS_NIGHT_S, SOURCES, BoxesWithCrops, DataPaths, load_box_features, simulate_night
from PIL import Image
from recognition import PETS_BOX_COUNT, Loader, filter_boxes, load_pets_at_night, select_boxes

from edgereid import CheckError, Embedder, adapt, export
from edgereid.adaptation.footage import SAVED_CROPS_FPS
from edgereid.deploy.cached_exports import get_or_export_cached_model
from edgereid.evaluation.metrics import EvaluationProtocol, Trial, compute_retrieval_scores
from edgereid_runtime.arrays import Array, l2_normalize

WILDTRACK_SPLIT_S, WARD_LAST_TRAINING_PERSON = 90, 35
MIN_TRACK_BOX_COUNT = 5

SOURCES["wildtrack-later"] = lambda paths: (
    item for item in SOURCES["wildtrack"](paths) if item[0].time >= WILDTRACK_SPLIT_S
)
SOURCES["ward-test"] = lambda paths: (
    item for item in SOURCES["ward"](paths) if int(item[0].label) > WARD_LAST_TRAINING_PERSON
)


def write_unlabeled_crops(directory: Path, boxes: BoxesWithCrops) -> None:
    """Writes the layout of `--save-crops`, with every track under one person."""
    for box, crop in boxes:
        track_directory = directory / "person-0" / f"camera-{box.camera}" / f"track-{box.track_id}"
        track_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(crop).save(track_directory / f"{round(box.time * SAVED_CROPS_FPS):06}.jpg", quality=95)


def compute_track_map(boxes: Boxes, are_cameras_centered: bool = True) -> float:
    """Returns the cross-camera mAP of the tracks' mean embeddings."""
    cameras = np.unique(boxes["camera"], return_inverse=True)[1]
    _, rows, tracks = np.unique(np.c_[cameras, boxes["track_id"]], axis=0, return_index=True, return_inverse=True)
    vectors = l2_normalize(np.array([boxes["vector"][tracks == track].mean(axis=0) for track in range(len(rows))]))
    cameras, items = cameras[rows], np.arange(len(rows))
    if are_cameras_centered:
        vectors = l2_normalize(vectors - np.array([vectors[cameras == camera].mean(axis=0) for camera in cameras]))
    labels = np.unique(boxes["label"][rows], return_inverse=True)[1]
    return compute_retrieval_scores(EvaluationProtocol("tracks", labels, cameras, [Trial(items, items)]), vectors).map


def compute_idf1_scores(embedder: Embedder, boxes: Boxes, name: str, missed_count: int = 0) -> dict[str, float]:
    boxes = select_boxes(boxes, np.argsort(boxes["time"], kind="stable"))
    live, final = (score_box_ids(boxes, ids, missed_count) for ids in run_recognizer(embedder, boxes)[:2])
    return {f"{name} live IDF1": live.idf1, f"{name} final IDF1": final.idf1, f"{name} wrong": final.wrong}


def filter_later_wildtrack_people(boxes: Boxes, paths: DataPaths) -> Boxes:
    table = np.genfromtxt(paths.data / "wildtrack/boxes.csv", str, delimiter=",")
    columns: dict[str, Array] = dict(zip(table[0], table[1:].T, strict=True))
    earlier_labels = columns["person"][columns["seconds"].astype(float) < WILDTRACK_SPLIT_S]
    return filter_boxes(boxes, lambda boxes: ~np.isin(boxes["label"], earlier_labels))


def score_wildtrack(embedder: Embedder, load: Loader, paths: DataPaths) -> dict[str, float]:
    boxes = load("wildtrack-later")
    scores = compute_idf1_scores(embedder, boxes, "later")
    people = filter_later_wildtrack_people(boxes, paths)
    is_long_track = np.bincount(people["track_id"])[people["track_id"]] >= MIN_TRACK_BOX_COUNT
    long_tracks = select_boxes(people, is_long_track)
    return {"later people mAP": compute_track_map(long_tracks), "with short tracks": compute_track_map(people)} | scores


def score_pets(embedder: Embedder, load: Loader, _: DataPaths) -> dict[str, float]:
    day, night = load("pets-bytetrack"), load_pets_at_night(load)
    missed_count = PETS_BOX_COUNT - int((day["label"] != "").sum())
    # Tracks before the switch against tracks after it, as if those were two cameras.
    halves = night | {"camera": night["lighting"] == "infrared"}
    return (
        compute_idf1_scores(embedder, day, "day", missed_count)
        | compute_idf1_scores(embedder, night, "night", missed_count)
        | {"day-night mAP": compute_track_map(filter_boxes(halves, lambda boxes: boxes["label"] != ""))}
    )


def score_ward(embedder: Embedder, load: Loader, _: DataPaths) -> dict[str, float]:
    return {"mAP": compute_track_map(load("ward-test"), are_cameras_centered=False)}


def read_other_pets_views(paths: DataPaths) -> BoxesWithCrops:
    """Yields views 5 to 8, which turn to simulated night when view 1 does."""
    for view in 5, 6, 7, 8:
        items = list(SOURCES[f"pets-view-{view}"](paths))
        yield from (item for item in items if item[0].time < PETS_NIGHT_S)
        yield from simulate_night(iter(items), PETS_NIGHT_S)


class Site(NamedTuple):
    read_footage: Callable[[DataPaths], BoxesWithCrops]
    score_model: Callable[[Embedder, Loader, DataPaths], dict[str, float]]


SITES = {
    "wildtrack": Site(
        lambda paths: (item for item in SOURCES["wildtrack"](paths) if item[0].time < WILDTRACK_SPLIT_S),
        score_wildtrack,
    ),
    "pets": Site(read_other_pets_views, score_pets),
    "ward": Site(
        lambda paths: (item for item in SOURCES["ward"](paths) if int(item[0].label) <= WARD_LAST_TRAINING_PERSON),
        score_ward,
    ),
}


def iter_models(name: str, paths: DataPaths, directory: Path, seeds: list[int]) -> Iterator[tuple[str, Path]]:
    """Yields the name and export of the source model, and of each adapted one that passed its self-check."""
    yield "intel-0287", get_or_export_cached_model()
    if not (crops := directory / name).exists():
        write_unlabeled_crops(partial_directory := directory / f"{name}.partial", SITES[name].read_footage(paths))
        partial_directory.rename(crops)
    for seed in seeds:
        checkpoint, start_times = directory / f"{name}-{seed}.pt", (time.perf_counter(), time.process_time())
        if not checkpoint.exists():
            try:
                print(adapt([crops], checkpoint, seed=seed))
            except CheckError as error:
                print(f"{name}, seed {seed}: {error}")
                continue
            print(f"{time.perf_counter() - start_times[0]:.0f} s, {time.process_time() - start_times[1]:.0f} s of CPU")
        if not (model := checkpoint.with_suffix(".onnx")).exists():
            export(checkpoint, model, target="cpu")
        yield f"seed {seed}", model


def run_adaptation_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "data", "directory", "--pets-video", "--pets-views", "--wildtrack-crops", "--market":
        parser.add_argument(name, type=Path)
    parser.add_argument("--sites", nargs="+", choices=SITES, default=list(SITES))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    paths = DataPaths(*(getattr(arguments, name) for name in DataPaths._fields))
    for site in arguments.sites:
        for name, model in iter_models(site, paths, arguments.directory, arguments.seeds):
            with Embedder(model) as embedder:
                load = partial(load_box_features, embedder=embedder, paths=paths, cache_directory=arguments.directory)
                scores = SITES[site].score_model(embedder, load, paths)
            print(f"{site}, {name}:", ", ".join(f"{key} {value:.1f}" for key, value in scores.items()), flush=True)


if __name__ == "__main__":
    run_adaptation_benchmark()
