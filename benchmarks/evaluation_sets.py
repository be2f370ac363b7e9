"""Reads public data sets as labeled tracker output, and caches the features of every box."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched, count, groupby
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from edgereid import Embedder
from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.images.decode import decode_image
from edgereid_runtime.images.lighting import classify_lighting
from edgereid_runtime.images.preprocessing import preprocess_crop
from edgereid_runtime.recognition.crop_quality import is_identifiable

PETS_FPS, MARKET_FPS, WARD_FPS = 7, 25, 10
PETS_NIGHT_S = 400 / PETS_FPS  # when simulated night begins
MARKET_MAX_GAP_S = 6  # between two stills of one track
NO_PERSON = ""  # the label of a box that matches no ground-truth box


class DataPaths(NamedTuple):
    """The data directory, and the downloads that its README describes."""

    data: Path
    pets_video: Path
    pets_views: Path
    wildtrack_crops: Path
    market: Path


class LabeledBox(NamedTuple):
    camera: str
    time: float
    track_id: int
    label: str
    corners: tuple[float, ...]
    score: float
    frame_size: tuple[int, ...]  # height and width


BoxesWithCrops = Iterator[tuple[LabeledBox, Pixels]]


def iter_video_frames(path: Path) -> Iterator[Pixels]:
    capture = cv2.VideoCapture(str(path))
    while (result := capture.read())[0]:
        yield np.asarray(result[1], np.uint8)[..., ::-1]


def read_mot_rows(path: Path) -> Array:
    """Returns rows of frame number, track id, x1, y1, x2, y2 and confidence."""
    rows = np.loadtxt(path, delimiter=",")
    scores = rows[:, 6] if rows.shape[1] > 6 else np.ones(len(rows))
    return np.column_stack([rows[:, :4], rows[:, 2:4] + rows[:, 4:6], scores])


def read_csv_rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def match_ground_truth_labels(rows: Array, truth: Array, label_by_track: dict[int, str]) -> list[str]:
    """Labels each of `rows` with the person of the `truth` row that it matches, one to one, at an IoU of 0.5."""
    labels = [NO_PERSON] * len(rows)
    for frame_number in np.unique(rows[:, 0]):
        (indices,), expected = np.nonzero(rows[:, 0] == frame_number), truth[truth[:, 0] == frame_number]
        first, second = rows[indices, None, 2:6], expected[None, :, 2:6]
        overlap = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
        intersection = overlap.clip(0).prod(-1)
        areas = sum((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second))
        ious = intersection / (areas - intersection)
        for row, column in zip(*linear_sum_assignment(-ious * (ious >= 0.5)), strict=True):
            if ious[row, column] >= 0.5:
                labels[indices[row]] = label_by_track[int(expected[column, 1])]
    return labels


def crop_video_boxes(
    camera: str, frames: Iterable[Pixels], fps: float, rows: Array, labels: list[str]
) -> BoxesWithCrops:
    for index, frame in enumerate(frames):
        for row in np.flatnonzero(rows[:, 0] == index + 1):
            _, track_id, *corners, score = rows[row].tolist()
            x1, y1, x2, y2 = (max(0, round(value)) for value in corners)
            box = LabeledBox(camera, index / fps, int(track_id), labels[row], tuple(corners), score, frame.shape[:2])
            if (crop := frame[y1:y2, x1:x2]).size:
                yield box, crop


def read_pets_tracks(paths: DataPaths, file_name: str) -> BoxesWithCrops:
    directory = paths.data / "pets"
    label_by_track = {int(row["track"]): row["person"] for row in read_csv_rows(directory / "people.csv")}
    rows = read_mot_rows(directory / file_name)
    labels = match_ground_truth_labels(rows, read_mot_rows(directory / "tracks.txt"), label_by_track)
    return crop_video_boxes("pets", iter_video_frames(paths.pets_video), PETS_FPS, rows, labels)


def read_pets_view(paths: DataPaths, number: int) -> BoxesWithCrops:
    view, directory = f"View_00{number}", paths.data / "pets-multiview"
    people = read_csv_rows(directory / "people.csv")
    label_by_track = {int(row["track"]): row["person"] for row in people if row["view"] == view}
    rows = read_mot_rows(directory / f"{view}.txt")
    frames = map(decode_image, sorted((paths.pets_views / view).glob("*.jpg")))
    return crop_video_boxes(view, frames, PETS_FPS, rows, [label_by_track[int(id_)] for id_ in rows[:, 1]])


def read_one_by_one(paths: DataPaths) -> BoxesWithCrops:
    video, rows = paths.data / "videos/one-by-one.mp4", read_mot_rows(paths.data / "videos/one-by-one.txt")
    fps = cv2.VideoCapture(str(video)).get(cv2.CAP_PROP_FPS)
    return crop_video_boxes("room", iter_video_frames(video), fps, rows, [str(int(id_)) for id_ in rows[:, 1]])


def read_wildtrack(paths: DataPaths) -> BoxesWithCrops:
    for row in read_csv_rows(paths.data / "wildtrack/boxes.csv"):
        corners = tuple(float(row[name]) for name in ("x1", "y1", "x2", "y2"))
        box = LabeledBox(
            row["camera"], float(row["seconds"]), int(row["track"]), row["person"], corners, 1, (1080, 1920)
        )
        yield box, decode_image(paths.wildtrack_crops / row["path"])


def stage_crop(camera: str, time: float, track_id: int, label: str, path: Path) -> tuple[LabeledBox, Pixels]:
    """Returns a crop without a frame as a box at a position that the replay replaces."""
    crop = decode_image(path)
    return LabeledBox(camera, time, track_id, label, (0, 0, crop.shape[1], crop.shape[0]), 1, (0, 0)), crop


def read_ward(paths: DataPaths) -> BoxesWithCrops:
    """Every sequence starts at time 0, since WARD has no timeline."""
    sequences = groupby(sorted((paths.data / "ward").rglob("*.jpg")), lambda path: path.name[:8])
    for track_id, (name, files) in enumerate(sequences):
        for index, path in enumerate(files):
            yield stage_crop(name[4:].lstrip("0"), index / WARD_FPS, track_id, name[:4].lstrip("0"), path)


def read_market(paths: DataPaths, directory_name: str) -> BoxesWithCrops:
    """A still's time is its frame number, plus the highest frame numbers of the camera's earlier sequences."""
    pattern = re.compile(r"(-?\d+)_c(\d)s(\d)_(\d+)")
    stills = {
        path: tuple(map(int, match.groups()))
        for path in sorted(paths.market.glob("*/*.jpg"))
        if (match := pattern.match(path.name))
    }
    lengths: dict[tuple[int, int], int] = defaultdict(int)
    for _, camera, sequence, frame_number in stills.values():
        lengths[camera, sequence] = max(lengths[camera, sequence], frame_number)
    track_ids, previous = count(), (0, 0, 0.0)
    for path, (label, camera, sequence, frame_number) in stills.items():
        if path.parent.name == directory_name and label > 0:
            time = (frame_number + sum(lengths[camera, earlier] for earlier in range(sequence))) / MARKET_FPS
            if previous[:2] != (label, camera) or time - previous[2] > MARKET_MAX_GAP_S:
                track_id = next(track_ids)
            previous = label, camera, time
            yield stage_crop(str(camera), time, track_id, str(label), path)


def degrade_boxes(boxes: BoxesWithCrops, camera: str) -> BoxesWithCrops:
    """Yields `camera` alone, at half the size and 40% of the brightness, with the lower half of each box covered."""
    for box, crop in boxes:
        if box.camera == camera:
            size = max(1, crop.shape[1] // 2), max(1, crop.shape[0] // 2)
            degraded = (0.4 * cv2.resize(np.ascontiguousarray(crop), size, interpolation=cv2.INTER_AREA)).astype("u1")
            degraded[len(degraded) // 2 :] = 40
            corners, frame_size = tuple(value / 2 for value in box.corners), tuple(n // 2 for n in box.frame_size)
            yield box._replace(corners=corners, frame_size=frame_size), degraded


def simulate_night(boxes: BoxesWithCrops, start_time: float) -> BoxesWithCrops:
    """Yields the boxes from `start_time` on as simulated infrared: monochrome, at half the brightness, with noise."""
    rng = np.random.default_rng(0)
    for box, crop in boxes:
        if box.time >= start_time:
            gray = 0.5 * crop.mean(axis=2) + rng.normal(0, 2, crop.shape[:2])
            yield box, np.dstack([gray.clip(0, 255).astype(np.uint8)] * 3)


SOURCES: dict[str, Callable[[DataPaths], BoxesWithCrops]] = {
    **{f"pets-view-{number}": partial(read_pets_view, number=number) for number in (1, 5, 6, 7, 8)},
    **{
        f"pets-{name}": partial(read_pets_tracks, file_name=f"{name}.txt") for name in ("tracks", "bytetrack", "ocsort")
    },
    "pets-view-8-degraded": lambda paths: degrade_boxes(read_pets_view(paths, 8), "View_008"),
    "pets-bytetrack-night": lambda paths: simulate_night(read_pets_tracks(paths, "bytetrack.txt"), PETS_NIGHT_S),
    "one-by-one": read_one_by_one,
    "wildtrack": read_wildtrack,
    "ward": read_ward,
    "ward-3-degraded": lambda paths: degrade_boxes(read_ward(paths), "3"),
    "market-train": partial(read_market, directory_name="bounding_box_train"),
    "market-test": partial(read_market, directory_name="bounding_box_test"),
}


def load_box_features(source: str, embedder: Embedder, paths: DataPaths, cache_directory: Path) -> dict[str, Array]:
    """Returns one array for each field of `LabeledBox`, with `vector`, `lighting` and `is_identifiable`."""
    cache_path = cache_directory / f"{source}-{embedder.manifest.space}.npz"
    if not cache_path.exists():
        height, width, rows = embedder.manifest.height, embedder.manifest.width, []
        for batch in batched(SOURCES[source](paths), 4, strict=False):
            vectors = embedder.embed([[crop] for _, crop in batch], color="rgb")
            for (box, crop), vector in zip(batch, vectors, strict=True):
                lighting = classify_lighting(preprocess_crop(crop, height, width, "rgb"))
                rows.append((*box, vector, lighting, is_identifiable(crop)))
        names = *LabeledBox._fields, "vector", "lighting", "is_identifiable"
        cache_directory.mkdir(parents=True, exist_ok=True)
        partial_path = cache_path.with_suffix(".partial.npz")
        np.savez(partial_path, **dict(zip(names, zip(*rows, strict=True), strict=True)))
        partial_path.replace(cache_path)
    return dict(np.load(cache_path))
