"""Runs a Recognizer on the tracks of supervision and roboflow/trackers, and prints its events.

Usage: python examples/recognize_supervision.py MODEL VIDEO BOXES.txt [GALLERY.db]

BOXES.txt replaces your detector. It is in MOT format: frame (from 1), any id, left, top, width, height, ...
Neither package is a dependency of edgereid. Install them with: pip install supervision trackers
"""

import sys
import time

import numpy as np
import supervision as sv
from trackers import ByteTrackTracker

from edgereid import Recognizer


def main(model: str, video: str, boxes: str, gallery: str | None = None) -> None:
    rows = np.loadtxt(boxes, delimiter=",", usecols=range(6), ndmin=2, encoding="utf-8-sig")
    info = sv.VideoInfo.from_video_path(video)
    fps = info.fps
    start_time = time.time() - (info.total_frames or 0) / fps  # TTLs use the date, so date the last frame now
    tracker = ByteTrackTracker(frame_rate=fps)
    with Recognizer(model, gallery, on_event=print) as recognizer:
        camera = recognizer.camera("door")
        for frame_index, frame in enumerate(sv.get_video_frames_generator(video)):
            detections = sv.Detections(sv.xywh_to_xyxy(rows[rows[:, 0] == frame_index + 1, 2:]))
            tracked = tracker.update(detections)
            # This returns a Person for each of `tracked`, or None. An id of -1 means untracked, and gives None.
            camera.update(frame, tracked.xyxy, tracked.tracker_id, color="bgr", time=start_time + frame_index / fps)


if __name__ == "__main__":
    main(*sys.argv[1:])
