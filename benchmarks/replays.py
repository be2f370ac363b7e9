"""Converts public data sets to frames with labeled tracker output, and replays them through a real model."""

import csv
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from edgereid import Embedder, Recognizer
from edgereid.data.synthetic_frames import paste_crops
from edgereid.evaluation.identity_scores import score_predicted_ids
from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.images.decode import decode_image

SEEDS = 0, 1, 2
SLOT_COUNT, SLOT_WIDTH, FRAME_HEIGHT = 4, 200, 320
MARKET_MAX_GAP_FRAMES = 150  # between two stills of one track
MARKET_FRAMES_PER_STILL = 4


class LabeledFrame(NamedTuple):
    """One camera's RGB frame, with the tracker's output and the ground truth."""

    camera: str
    time: float
    pixels: Pixels
    boxes: Array
    track_ids: list[int]
    labels: list[Hashable]


class Visit(NamedTuple):
    label: int
    camera: str
    crop_paths: list[Path]  # one for each frame


class BoxResult(NamedTuple):
    frame_index: int
    track_key: tuple[str, int]  # camera and track id
    label: Hashable
    live_id: int | None  # as `update` returned it
    resolved_id: int | None = None  # after all merges


def replay_through_recognizer(embedder: Embedder, frames: Iterable[LabeledFrame]) -> list[BoxResult]:
    results = []
    with Recognizer(embedder) as recognizer:
        for index, frame in enumerate(frames):
            camera = recognizer.camera(frame.camera)
            people = camera.update(frame.pixels, frame.boxes, frame.track_ids, color="rgb", time=frame.time)
            for track_id, label, person in zip(frame.track_ids, frame.labels, people, strict=True):
                results.append(BoxResult(index, (frame.camera, track_id), label, person.id if person else None))
    return [box._replace(resolved_id=box.live_id and recognizer.resolve(box.live_id)) for box in results]


def compute_identity_metrics(results: list[BoxResult]) -> list[float]:
    """Returns final IDF1, live IDF1, the id count, the true identity count, and the higher rate of wrong ids."""
    ground_truth = [box.label for box in results]
    final_ids = {box.track_key: box.resolved_id for box in results if box.resolved_id}
    final = score_predicted_ids(ground_truth, [final_ids.get(box.track_key) for box in results])
    live = score_predicted_ids(ground_truth, [box.live_id for box in results])
    return [final.idf1, live.idf1, final.ids, final.people, max(final.wrong, live.wrong)]


def read_labeled_pets_frames(video: Path, directory: Path) -> list[LabeledFrame]:
    all_rows = np.loadtxt(directory / "tracks.txt", delimiter=",")
    with (directory / "people.csv").open() as file:
        label_by_track = {int(row["track"]): row["person"] for row in csv.DictReader(file)}
    capture = cv2.VideoCapture(str(video))
    frames: list[LabeledFrame] = []
    while (result := capture.read())[0]:
        rows = all_rows[all_rows[:, 0] == len(frames) + 1]
        boxes = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]])
        track_ids = rows[:, 1].astype(int).tolist()
        labels: list[Hashable] = [label_by_track[track_id] for track_id in track_ids]
        pixels = np.asarray(cv2.cvtColor(result[1], cv2.COLOR_BGR2RGB), np.uint8)
        frames.append(LabeledFrame("pets", len(frames) / 7, pixels, boxes, track_ids, labels))
    return frames


def fragment_tracks(frames: list[LabeledFrame], fragment_length: int) -> Iterator[LabeledFrame]:
    """Gives each track a new id after every `fragment_length` frames."""
    first_indices: dict[int, int] = {}  # by track id
    for index, frame in enumerate(frames):
        ages = {track_id: index - first_indices.setdefault(track_id, index) for track_id in frame.track_ids}
        yield frame._replace(track_ids=[track_id + 1000 * (age // fragment_length) for track_id, age in ages.items()])


def swap_track_ids(
    frames: list[LabeledFrame], first_id: int, second_id: int, start_index: int
) -> Iterator[LabeledFrame]:
    new_ids = {first_id: second_id, second_id: first_id}
    yield from frames[:start_index]
    for frame in frames[start_index:]:
        yield frame._replace(track_ids=[new_ids.get(track_id, track_id) for track_id in frame.track_ids])


def read_ward_visits(directory: Path, labels: range = range(36, 71)) -> list[Visit]:
    sequences = groupby(sorted(directory.glob("*.jpg")), lambda path: (int(path.name[:4]), path.name[4:8].lstrip("0")))
    return [Visit(label, camera, list(paths)) for (label, camera), paths in sequences if label in labels]


def read_market_visits(*directories: Path, frames_per_still: int = MARKET_FRAMES_PER_STILL) -> list[Visit]:
    stills_by_sequence = defaultdict(list)
    for path in sorted(path for directory in directories for path in directory.glob("*.jpg")):
        if (match := re.match(r"(\d+)_c(\d)s(\d)_(\d+)", path.name)) and int(match[1]):
            stills_by_sequence[int(match[1]), match[2], match[3]].append((int(match[4]), path))
    visits: list[Visit] = []
    for (label, camera, _), stills in stills_by_sequence.items():
        previous_number = -np.inf
        for frame_number, path in sorted(stills):
            if frame_number - previous_number > MARKET_MAX_GAP_FRAMES:
                visits.append(Visit(label, camera, []))
            visits[-1].crop_paths.extend([path] * frames_per_still)
            previous_number = frame_number
    return visits


def render_visits_to_frames(visits: list[Visit], seed: int, slot_count: int = SLOT_COUNT) -> Iterator[LabeledFrame]:
    """Pastes visits into their cameras' frames in a seeded order, in groups of up to `slot_count` identities.

    One group is visible at a time, and an empty frame follows it, so that no identity is in two boxes at once.
    """
    rng = np.random.default_rng(seed)
    pending = [visits[index] for index in rng.permutation(len(visits))]
    new_track_ids, ticks = count(1), count()
    while pending:
        group_size, group = rng.integers(1, slot_count + 1), [pending.pop(0)]
        for visit in pending:
            if len(group) == group_size:
                break
            if visit.camera == group[0].camera and all(visit.label != other.label for other in group):
                group.append(visit)
        for visit in group[1:]:
            pending.remove(visit)
        visit_by_track = {next(new_track_ids): visit for visit in group}
        paths = {path for visit in group for path in visit.crop_paths}
        crops = {path: decode_image(path)[: FRAME_HEIGHT - 20, : SLOT_WIDTH - 20] for path in paths}
        for index in range(max(len(visit.crop_paths) for visit in group) + 1):
            placements = [
                (track_id, crops[visit.crop_paths[index]], slot * SLOT_WIDTH + 10, 10)
                for slot, (track_id, visit) in enumerate(visit_by_track.items())
                if index < len(visit.crop_paths)
            ]
            background = np.zeros((FRAME_HEIGHT, slot_count * SLOT_WIDTH, 3), np.uint8)
            pixels, boxes, track_ids = paste_crops(background, placements)
            labels: list[Hashable] = [visit_by_track[track_id].label for track_id in track_ids]
            yield LabeledFrame(group[0].camera, next(ticks) / 10, pixels, boxes, track_ids, labels)
