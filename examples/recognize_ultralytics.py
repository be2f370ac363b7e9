"""Runs a Recognizer on the output of Ultralytics' detector and tracker, and prints its events.

Usage: python examples/recognize_ultralytics.py MODEL VIDEO [GALLERY.db] [DETECTOR.pt]

Ultralytics is under the AGPL and is no dependency of edgereid. Install it yourself. It downloads its own detector.
"""

import sys
import time

import cv2
from ultralytics import YOLO

from edgereid import Recognizer


def main(model: str, video: str, gallery: str | None = None, detector: str = "yolo26n.pt") -> None:
    capture = cv2.VideoCapture(video)
    fps, frame_count = capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)
    start_time = time.time() - frame_count / fps  # TTLs use the date, so date the last frame now
    results = YOLO(detector).track(video, classes=[0], stream=True, verbose=False)  # class 0 is people
    with Recognizer(model, gallery, on_event=print) as recognizer:
        camera = recognizer.camera("door")
        for frame_index, result in enumerate(results):
            timestamp = start_time + frame_index / fps
            # This returns a Person for each box, or None. `boxes.id` is None while nothing is tracked, which is valid.
            camera.update(result.orig_img, result.boxes.xyxy, result.boxes.id, color="bgr", time=timestamp)


if __name__ == "__main__":
    main(*sys.argv[1:])
