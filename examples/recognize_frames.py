"""A complete application for a video alone: detects and tracks people, and prints each arrival, return and departure.

Usage: python examples/recognize_frames.py MODEL DETECTOR VIDEO [GALLERY.db]

`edgereid export intel-0287 --target cpu` writes a model, and `edgereid export yolox-nano --target cpu` a detector.
"""

import sys
import time

import cv2

from edgereid import Event, Recognizer


def print_event(event: Event) -> None:
    name = (event.person.name or f"person {event.person.id}") if event.person else "an unidentified person"
    print(f"{event.kind}: {name}")


def main(model: str, detector: str, video_path: str, gallery: str | None = None) -> None:
    video = cv2.VideoCapture(video_path)
    if not video.isOpened():
        sys.exit(f"Cannot read the video {video_path}.")
    interval = 1 / video.get(cv2.CAP_PROP_FPS)
    timestamp = time.time() - max(0, video.get(cv2.CAP_PROP_FRAME_COUNT)) * interval  # so that the video ends now
    with Recognizer(model, gallery, detector=detector, on_event=print_event) as recognizer:
        camera = recognizer.camera("door")
        while (result := video.read())[0]:
            # This returns the boxes, scores, track ids and people. A live camera needs no `time`.
            camera.process_frame(result[1], color="bgr", time=timestamp)
            timestamp += interval


if __name__ == "__main__":
    main(*sys.argv[1:])
