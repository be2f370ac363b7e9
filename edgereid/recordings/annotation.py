"""Draws labels on images, and writes a copy of a video with each box's identity."""

import colorsys
import unicodedata
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from edgereid.progress import track_progress
from edgereid.recordings.final_ids import UNDECIDED
from edgereid.recordings.replay import BoxAssignments
from edgereid_runtime.arrays import Pixels
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.video.files import format_opencv_path

Color = tuple[int, int, int]

_GRAY = (190, 190, 190)
_GOLDEN_RATIO = 0.618  # a hue step that gives consecutive ids distant colors


def format_identity_label(identity_id: int, name: str | None) -> str:
    """Returns "ID NAME". The id is always included, since OpenCV cannot draw every name."""
    return f"{identity_id} {name}" if name else str(identity_id)


def draw_label(image: Pixels, text: str, left: int, bottom: int, height: int, background: Color) -> None:
    """Draws black text on a filled rectangle that is `height` pixels high, shifted to fit inside `image`."""
    import cv2  # deferred, so that the CLI starts without OpenCV

    # OpenCV 4 draws only ASCII, so letters lose their accents.
    letters = (letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    text = "".join(letters).encode("ascii", "replace").decode()
    font, thickness, margin = cv2.FONT_HERSHEY_SIMPLEX, 1 + height // 32, height // 5
    scale = (height - 2 * margin) / 22  # the font's cap height at scale 1
    width = cv2.getTextSize(text, font, scale, thickness)[0][0] + 2 * margin
    left = max(0, min(left, image.shape[1] - width))
    bottom = max(height, min(bottom, image.shape[0]))
    cv2.rectangle(image, (left, bottom - height), (left + width, bottom - 1), background, cv2.FILLED)
    cv2.putText(image, text, (left + margin, bottom - margin - 1), font, scale, (0, 0, 0), thickness, cv2.LINE_AA)


def get_annotated_video_path(directory: Path, camera: str) -> Path:
    """Returns the path of a camera's annotated video."""
    return directory / f"{camera}.annotated.mp4"


def write_annotated_video(path: Path, assignments: BoxAssignments, names: Mapping[int, str]) -> None:
    """Writes every frame with each box's final id, as MPEG-4, which all OpenCV builds can encode.

    Raises:
        EdgeReidError: The video cannot be written.
    """
    import cv2  # deferred, so that the CLI starts without OpenCV

    video, boxes = assignments.recording.video, assignments.recording.boxes
    codec, size = cv2.VideoWriter.fourcc(*"mp4v"), (video.width, video.height)
    # The frame rate is rounded to fit MPEG-4's time base.
    writer = cv2.VideoWriter(format_opencv_path(path), cv2.CAP_FFMPEG, codec, max(0.01, round(video.fps, 2)), size)
    frame_count = 0
    try:
        with closing(video.read_frames(lambda _: True)) as frames:
            for frame in track_progress(frames, "Annotating", len(video.times)) if writer.isOpened() else ():
                if frame is None:  # corrupt
                    frame = np.zeros((video.height, video.width, 3), np.uint8)
                rows = boxes.get_frame_rows(frame_count)
                _draw_boxes(frame, boxes.corners[rows].tolist(), assignments.final[rows].tolist(), names)
                writer.write(frame)
                frame_count += 1
    finally:
        writer.release()
    # OpenCV does not report failed writes.
    if (
        not frame_count
        or cv2.VideoCapture(format_opencv_path(path), cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT) != frame_count
    ):
        raise EdgeReidError(f"Cannot write the annotated copy of {video.path} in {path.parent}. Is the disk full?")


def _draw_boxes(frame: Pixels, boxes: list[list[float]], identity_ids: list[int], names: Mapping[int, str]) -> None:
    import cv2

    max_side = max(frame.shape)
    corners = np.clip(boxes, -max_side, 2 * max_side).round().astype(int).tolist()
    for (left, top, right, bottom), identity_id in zip(corners, identity_ids, strict=True):
        cv2.rectangle(frame, (left, top), (right, bottom), _get_identity_color(identity_id), 2 + max_side // 1500)
    for (left, top, right, bottom), identity_id in zip(
        corners, identity_ids, strict=True
    ):  # so that no line crosses a label
        if right > 0 and bottom > 0 and left < frame.shape[1] and top < frame.shape[0]:
            label = "?" if identity_id == UNDECIDED else format_identity_label(identity_id, names.get(identity_id))
            draw_label(frame, label, left - 1, top, max(18, max_side // 50), _get_identity_color(identity_id))


def _get_identity_color(identity_id: int) -> Color:
    """Returns a BGR color."""
    if identity_id == UNDECIDED:
        return _GRAY
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(identity_id * _GOLDEN_RATIO % 1, 0.6, 1))
    return blue, green, red
