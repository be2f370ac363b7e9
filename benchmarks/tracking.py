"""Compares our tracker with those of roboflow/trackers, on the same detections at 2 and 5 per second.

Usage: python benchmarks/tracking.py SEQUENCE_DIRECTORY...

Each directory is in MOTChallenge's layout: seqinfo.ini, det/det.txt and gt/gt.txt. Run it in a separate environment
(pip install . trackers), since that package brings an OpenCV that conflicts with ours. Its scorer gives all figures.
"""

import configparser
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import supervision
import trackers
from trackers.eval import evaluate_mot_sequences

from edgereid_runtime.arrays import Array
from edgereid_runtime.tracking.tracker import Tracker

DETECTION_RATES = (2, 5)
Update = Callable[[Array, Array, float], tuple[Array, Array]]  # boxes, scores and time to track ids and boxes


def create_our_update(fps: float) -> Update:
    tracker = Tracker()

    def update(boxes: Array, scores: Array, time: float) -> tuple[Array, Array]:
        tracked = tracker.update(boxes, scores, time).select_confirmed()
        return tracked.track_ids, tracked.boxes

    return update


def create_peer_update(tracker_class: Any, fps: float, **settings: object) -> Update:
    tracker = tracker_class(frame_rate=fps, **settings)

    def update(boxes: Array, scores: Array, time: float) -> tuple[Array, Array]:
        tracked = tracker.update(supervision.Detections(boxes, confidence=scores))
        is_tracked = tracked.tracker_id >= 0
        return tracked.tracker_id[is_tracked] + 1, tracked.xyxy[is_tracked]

    return update


OUR_THRESHOLDS = {"high_conf_det_threshold": 0.5, "track_activation_threshold": 0.6}
TRACKERS: dict[str, Callable[[float], Update]] = {
    "edgereid": create_our_update,
    "ByteTrack": partial(create_peer_update, trackers.ByteTrackTracker),
    "ByteTrack, our score thresholds": partial(create_peer_update, trackers.ByteTrackTracker, **OUR_THRESHOLDS),
    "OC-SORT": partial(create_peer_update, trackers.OCSORTTracker),
    "BoT-SORT, no camera motion": partial(create_peer_update, trackers.BoTSORTTracker, enable_cmc=False),
    "C-BIoU": partial(create_peer_update, trackers.CBIoUTracker),
}


def write_mot_file(path: Path, rows: Array) -> None:
    """Writes rows of frame, id, left, top, width, height."""
    path.parent.mkdir(exist_ok=True)
    np.savetxt(path, rows, "%d,%d,%.2f,%.2f,%.2f,%.2f,1,1,1")


def track_sequence(sequence: Path, create_update: Callable[[float], Update], rate: float, output: Path) -> None:
    """Writes the ground truth and the tracks of the frames that are nearest to `rate`, numbered consecutively."""
    info = configparser.ConfigParser()
    info.read(sequence / "seqinfo.ini")
    fps = info.getfloat("Sequence", "frameRate")
    step = max(1, round(fps / rate))
    detections, truth = (np.loadtxt(sequence / name / f"{name}.txt", delimiter=",") for name in ("det", "gt"))
    truth = truth[((truth[:, 0] - 1) % step == 0) & (truth[:, 6] > 0), :6]
    truth[:, 0] = (truth[:, 0] - 1) // step + 1
    update, rows = create_update(fps / step), []
    for index in range(int(truth[:, 0].max())):
        frame = detections[detections[:, 0] == index * step + 1]
        boxes = np.hstack([frame[:, 2:4], frame[:, 2:4] + frame[:, 4:6]])
        track_ids, boxes = update(boxes, frame[:, 6], index * step / fps)
        rows.append(
            np.column_stack([np.full(len(boxes), index + 1), track_ids, boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        )
    write_mot_file(output / "truth" / f"{sequence.name}.txt", truth)
    write_mot_file(output / "tracks" / f"{sequence.name}.txt", np.vstack(rows))


def main(sequences: list[Path]) -> None:
    print(f"{'tracker':32} {'rate':>4} {'IDF1':>5} {'HOTA':>5} {'ID switches':>11}")
    for rate in DETECTION_RATES:
        for name, create_update in TRACKERS.items():
            with tempfile.TemporaryDirectory() as directory:
                for sequence in sequences:
                    track_sequence(sequence, create_update, rate, Path(directory))
                result = evaluate_mot_sequences(
                    Path(directory, "truth"), Path(directory, "tracks"), metrics=["CLEAR", "HOTA", "Identity"]
                ).aggregate
            idf1, hota = 100 * result.Identity.IDF1, 100 * result.HOTA.HOTA
            print(f"{name:32} {rate:4} {idf1:5.1f} {hota:5.1f} {result.CLEAR.IDSW:11}")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]] or sys.exit(__doc__))
