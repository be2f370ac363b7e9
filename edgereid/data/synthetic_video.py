"""Renders videos of two cameras in which people leave, return and change camera, with tracks and ground truth."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.video.files import format_opencv_path

PERSON_COUNT = 6
_FRAME_SIZE, _FPS, _VISIT_FRAME_COUNT = (640, 360), 10, 50
_SPRITE_SIZE = (64, 128)
_WALL_AND_FLOOR_COLORS = {"door": ((206, 200, 188), (150, 146, 140)), "hall": ((186, 198, 206), (156, 140, 122))}

Sprites = Sequence[Image.Image]  # the poses of one walk, as RGBA


class _Visit(NamedTuple):
    person: int
    camera: str
    first_frame: int
    top: int  # of the box, in pixels
    direction: int  # 1 for left to right, or -1


class SyntheticRecordings(NamedTuple):
    """Holds the paths of each camera's video and track file, and of the ground truth."""

    recordings: list[tuple[Path, Path]]
    truth: Path


def write_synthetic_recordings(directory: Path, walks_by_person: Sequence[Sequence[Sprites]]) -> SyntheticRecordings:
    """Writes door.mp4 and hall.mp4. Each person passes the door, then the hall, then the door again.

    A person's visits use their walks in turn.
    """
    visits = [
        _Visit(person, camera, first_frame + 14 * person, 70 + 75 * ((person + index) % 3), direction)
        for index, (camera, first_frame, direction) in enumerate([("door", 0, 1), ("hall", 60, 1), ("door", 120, -1)])
        for person in range(len(walks_by_person))
    ]
    walks = [
        walks_by_person[visit.person][index // len(walks_by_person) % len(walks_by_person[visit.person])]
        for index, visit in enumerate(visits)
    ]
    truth = directory / "truth.csv"
    with truth.open("w", newline="") as file:
        rows = [(visit.camera, track_id, visit.person) for track_id, visit in enumerate(visits, 1)]
        csv.writer(file).writerows([("camera", "track", "person"), *rows])
    return SyntheticRecordings(
        [_write_camera(directory, name, visits, walks) for name in _WALL_AND_FLOOR_COLORS], truth
    )


def _write_camera(
    directory: Path, camera: str, visits: Sequence[_Visit], walks: Sequence[Sprites]
) -> tuple[Path, Path]:
    import cv2  # deferred, so that the CLI starts without OpenCV

    video, tracks = directory / f"{camera}.mp4", directory / f"{camera}.txt"
    background, lines = _draw_background(*_WALL_AND_FLOOR_COLORS[camera]), ["frame,id,left,top,width,height"]
    far_to_near = sorted(range(len(visits)), key=lambda index: visits[index].top)
    writer = cv2.VideoWriter(format_opencv_path(video), cv2.VideoWriter.fourcc(*"mp4v"), _FPS, _FRAME_SIZE)
    if not writer.isOpened():
        raise EdgeReidError(f"OpenCV cannot write the video {video}. Install a build of it that includes FFmpeg.")
    for frame_index in range(max(visit.first_frame for visit in visits) + _VISIT_FRAME_COUNT):
        frame = background.copy()
        for index in far_to_near:
            visit, step = visits[index], frame_index - visits[index].first_frame
            if visit.camera == camera and 0 <= step < _VISIT_FRAME_COUNT:
                progress = 0.5 + visit.direction * (step / _VISIT_FRAME_COUNT - 0.5)
                left = round(progress * (_FRAME_SIZE[0] - _SPRITE_SIZE[0]))
                sprite = walks[index][step % len(walks[index])].resize(_SPRITE_SIZE)
                frame.paste(sprite, (left, visit.top), sprite)
                lines.append(",".join(map(str, [frame_index + 1, index + 1, left, visit.top, *_SPRITE_SIZE])))
        writer.write(cv2.cvtColor(np.asarray(frame), cv2.COLOR_RGB2BGR))
    writer.release()
    tracks.write_text("\n".join(lines))
    return video, tracks


def _draw_background(wall_color: tuple[int, ...], floor_color: tuple[int, ...]) -> Image.Image:
    background = Image.new("RGB", _FRAME_SIZE, floor_color)
    draw = ImageDraw.Draw(background)
    draw.rectangle((0, 0, _FRAME_SIZE[0], 160), wall_color)
    for left in range(60, _FRAME_SIZE[0], 150):
        draw.rectangle((left, 24, left + 70, 90), (214, 228, 238), outline=(110, 110, 110), width=2)
    return background
