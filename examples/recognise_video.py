"""A complete application: prints the arrival, return and departure of each person.

Usage: python examples/recognise_video.py MODEL VIDEO TRACKS.txt [GALLERY.db]

The video replaces your camera, and TRACKS.txt your tracker. Its lines are frame (from 1), id, left, top,
width, height. With a gallery file, identities persist across runs.
"""

import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from edgereid import Event, Recognizer

MESSAGES = {"arrival": "{} arrives", "return": "{} returns", "correction": "corrected to {}", "departure": "{} leaves"}


def print_event(event: Event) -> None:
    name = (event.person.name or f"person {event.person.id}") if event.person else "an unidentified person"
    if event.kind == "merge":
        print(f"person {event.previous_id} is merged into {name}")
    else:
        print(f"track {event.track}: {MESSAGES[event.kind].format(name)}")


def read_tracks(path: str) -> NDArray[np.float64]:
    """Returns rows of frame, id, left, top, width, height. Lines that do not start with a digit are skipped."""
    try:
        lines = [re.sub("[,;]", " ", line).strip() for line in Path(path).read_text("utf-8-sig").splitlines()]
        return np.loadtxt([line for line in lines if line[:1].isdigit()], usecols=range(6), ndmin=2)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read the tracks {path}: {error}")


def read_tracked_frames(
    video_path: str, tracks_path: str
) -> Iterator[tuple[float, NDArray[np.uint8], NDArray[np.float64], list[int]]]:
    """Yields each frame's time, its BGR pixels, its boxes as x1, y1, x2, y2, and their track ids."""
    video = cv2.VideoCapture(video_path)
    if not video.isOpened():
        sys.exit(f"Cannot read the video {video_path}.")
    video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    rows, fps, frame_number = read_tracks(tracks_path), video.get(cv2.CAP_PROP_FPS), 0
    start_time, seconds = time.time() - max(0, video.get(cv2.CAP_PROP_FRAME_COUNT)) / fps, -1 / fps
    while (result := video.read())[0]:
        frame_number += 1
        timestamp = video.get(cv2.CAP_PROP_POS_MSEC) / 1000  # 0 if the frame has none
        seconds = timestamp if timestamp > max(seconds, 0) else seconds + 1 / fps
        frame_rows = rows[rows[:, 0] == frame_number]
        boxes = np.hstack([frame_rows[:, 2:4], frame_rows[:, 2:4] + frame_rows[:, 4:6]])
        yield start_time + seconds, np.asarray(result[1], np.uint8), boxes, frame_rows[:, 1].astype(int).tolist()


def main(model: str, video: str, tracks: str, gallery: str | None = None) -> None:
    with Recognizer(model, gallery, on_event=print_event) as recognizer:
        camera = recognizer.camera("door")
        for timestamp, frame, boxes, track_ids in read_tracked_frames(video, tracks):
            # This returns a Person for each box, or None while it is undecided. A live camera needs no `time`.
            camera.update(frame, boxes, track_ids, color="bgr", time=timestamp)


if __name__ == "__main__":
    main(*sys.argv[1:])
