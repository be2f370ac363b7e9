"""Writes small synthetic videos and their track files."""

import csv
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgereid.data.synthetic_frames import paste_crops

WIDTH, HEIGHT = 400, 160


def write_video(path, frames, fps=10):
    """Writes RGB `frames` as MPEG-4 if `path` ends in .mp4, or else as Motion JPEG."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    codec = cv2.VideoWriter.fourcc(*("mp4v" if Path(path).suffix == ".mp4" else "MJPG"))
    writer = cv2.VideoWriter(str(Path(path).absolute()), codec, fps, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return Path(path)


def write_video_and_mot_tracks(path, visits, frame_count=None, fps=10):
    """Writes a video, and its MOT track file beside it as .txt. Returns both paths.

    Each visit is a track id, an RGB crop of 64 x 128, the left edge of its box, and its frame numbers, from 1. The
    box moves down to row 24 in its first frames, since a static one would create no identity.
    """
    frames = np.full((frame_count or max(visit[3][-1] for visit in visits), HEIGHT, WIDTH, 3), 128, np.uint8)
    lines = []
    for track_id, crop, left, frame_numbers in visits:
        for index, frame_number in enumerate(frame_numbers):
            top = min(24, 3 + 7 * index)
            paste_crops(frames[frame_number - 1], [(track_id, crop, left, top)])
            lines.append(f"{frame_number},{track_id},{left},{top},64,128,1,-1,-1,-1\n")
    video = write_video(path, frames, fps)
    video.with_suffix(".txt").write_text("".join(lines))
    return video, video.with_suffix(".txt")


def write_two_camera_recordings(directory, crops):
    """Writes door.mp4 and hall.mp4 with their tracks, and the door's truth.csv, from RGB crops of twelve people.

    The door camera sees three groups of four, and then the first group again. The hall sees the second group later.
    """
    frame_ranges = [range(1 + 24 * group, 21 + 24 * group) for group in range(4)]
    door_visits = [(1 + n, crops[n % 12], 10 + 95 * (n % 4), frame_ranges[n // 4]) for n in range(16)]
    write_video_and_mot_tracks(directory / "door.mp4", door_visits, frame_count=96)
    write_video_and_mot_tracks(
        directory / "hall.mp4", [(1 + n, crops[4 + n], 10 + 95 * n, frame_ranges[2]) for n in range(4)]
    )
    (directory / "truth.csv").write_text("track,person\n" + "".join(f"{1 + n},p{n % 12}\n" for n in range(16)))


def run_ffmpeg(*arguments):
    """Runs the ffmpeg program, or skips the test if it is not installed."""
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, arguments)], check=True)


def read_people_csv(path="people.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
