"""Replays cached box features through a default Recognizer, and through a fixed-threshold peer. No model runs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from evaluation_sets import NO_PERSON
from msgspec.structs import replace

from edgereid import Embedder, Recognizer
from edgereid.evaluation.identity_scores import IdentityScores, score_predicted_ids
from edgereid.recordings.final_ids import UNDECIDED, EventLog, group_row_indices_by_value
from edgereid.recordings.replay import RECORDING_CONFIG
from edgereid_runtime.arrays import Array, l2_normalize
from edgereid_runtime.images.boxes import FrameCrops
from edgereid_runtime.recognition.crop_encoder import CropEncoder, CropFeatures, CropInput

Boxes = dict[str, Array]  # columns, as `load_box_features` returns them

NO_PIXELS = np.zeros((0, 0, 3), np.uint8)
PEER_THRESHOLD, PEER_CROP_COUNT = 0.5, 8
EMPTY_FRAME_DELAYS_S = 1, 6  # after a camera's last box, so that its tracks time out


class CachedCropEncoder(CropEncoder):
    """Looks up the real model's cached features of a box. A frame's pixels are all equal to its camera's index."""

    def __init__(self, boxes: Boxes) -> None:
        self.boxes, self.crop_count = boxes, 0
        self.rows_by_camera_index: dict[int, Array] = {}

    def get_row(self, crops: FrameCrops, row: int) -> int:
        return int(self.rows_by_camera_index[int(crops.get_crop(row).flat[0])][row])

    def is_identifiable(self, crops: FrameCrops, row: int) -> bool:
        return bool(self.boxes["is_identifiable"][self.get_row(crops, row)])

    def encode_crops(self, inputs: Sequence[CropInput]) -> list[CropFeatures]:
        self.crop_count += len(inputs)
        rows = [self.get_row(crops, row) for crops, row, _ in inputs]
        vectors, lightings = self.boxes["vector"][rows], self.boxes["lighting"][rows].tolist()
        return [
            CropFeatures(vector, [vector], name, NO_PIXELS) for vector, name in zip(vectors, lightings, strict=True)
        ]


def list_camera_frames(boxes: Boxes) -> list[tuple[float, str, Array]]:
    """Returns the time, camera and rows of each frame, in order. Long gaps get a few empty frames."""
    frames = []
    for camera in np.unique(boxes["camera"]).tolist():
        (rows,) = np.nonzero(boxes["camera"] == camera)
        groups = list(group_row_indices_by_value(boxes["time"][rows]).items())
        for (time, indices), (next_time, _) in zip(groups, [*groups[1:], (math.inf, None)], strict=True):
            frames.append((time, camera, rows[indices]))
            frames += [
                (time + delay, camera, rows[:0]) for delay in EMPTY_FRAME_DELAYS_S if time + delay + 0.01 < next_time
            ]
    return sorted(frames, key=lambda frame: frame[:2])


def run_recognizer(embedder: Embedder, boxes: Boxes) -> tuple[Array, Array, int]:
    """Returns the live and final id of each box, and the number of crops that were requested. Boxes are by time."""
    log, encoder, live = EventLog(), CachedCropEncoder(boxes), np.full(len(boxes["time"]), UNDECIDED)
    cameras, sizes = np.unique(boxes["camera"]).tolist(), dict(zip(boxes["camera"], boxes["frame_size"], strict=True))
    blank_frames = {name: np.broadcast_to(np.uint8(index), sizes[name]) for index, name in enumerate(cameras)}
    with Recognizer(embedder, on_event=log.handle_event, config=RECORDING_CONFIG) as recognizer:
        recognizer._pipeline.encoder = encoder
        for time, group in groupby(list_camera_frames(boxes), lambda frame: frame[0]):
            rows = {camera: indices for _, camera, indices in group}
            encoder.rows_by_camera_index = {cameras.index(camera): indices for camera, indices in rows.items()}
            inputs = {
                camera: (
                    blank_frames[camera],
                    boxes["corners"][indices],
                    boxes["track_id"][indices],
                    boxes["score"][indices],
                )
                for camera, indices in rows.items()
            }
            for camera, people in recognizer.update(inputs, time=time).items():
                live[rows[camera]] = [person.id if person else UNDECIDED for person in people]
    final = live.copy()
    for camera in cameras:
        mask = boxes["camera"] == camera
        final[mask] = log.compute_final_ids(camera, boxes["track_id"][mask], boxes["time"][mask], live[mask]).ids
    return live, final, encoder.crop_count


def run_fixed_threshold_peer(boxes: Boxes) -> Array:
    """Gives each whole track, in order, the id of the nearest earlier track if their cosine reaches the threshold."""
    tracks = defaultdict(list)
    for row, key in enumerate(zip(boxes["camera"], boxes["track_id"], strict=True)):
        tracks[key].append(row)
    ids, track_ids = np.zeros(len(boxes["time"]), int), list[int]()
    vectors = np.zeros((len(tracks), boxes["vector"].shape[1]), np.float32)
    for index, rows in enumerate(tracks.values()):
        sampled = np.array(rows)[np.unique(np.linspace(0, len(rows) - 1, PEER_CROP_COUNT).round().astype(int))]
        vectors[index] = l2_normalize(boxes["vector"][sampled].mean(axis=0))
        cosines = vectors[:index] @ vectors[index]
        track_ids.append(track_ids[cosines.argmax()] if cosines.max(initial=0) >= PEER_THRESHOLD else index)
        ids[rows] = track_ids[-1]
    return ids


def score_box_ids(boxes: Boxes, ids: Array, missed_box_count: int = 0) -> IdentityScores:
    """Scores `ids`. A box that matches no person counts against IDF1, as does each of the detector's misses."""
    is_person = boxes["label"] != NO_PERSON
    scores = score_predicted_ids(
        boxes["label"][is_person].tolist(), [None if id_ == UNDECIDED else id_ for id_ in ids[is_person].tolist()]
    )
    is_decided = ids != UNDECIDED
    matched_total = is_person.sum() + (is_decided & is_person).sum()
    total = is_person.sum() + missed_box_count + is_decided.sum()
    return replace(scores, idf1=scores.idf1 * matched_total / total, ids=len(set(ids[is_decided].tolist())))
