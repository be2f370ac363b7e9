"""Validates the arguments that describe recordings, and opens their detectors, for `recognize` and `adapt`."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from edgereid.api.arguments import StrPath, validate_argument
from edgereid.deploy.cached_exports import get_or_export_cached_detector
from edgereid.recordings.detection import select_detection_frames
from edgereid.recordings.recording import Recording, has_track_suffix
from edgereid_runtime.detection.detector import Detector
from edgereid_runtime.embedding.backend_selection import BackendName, get_reference_backend_name
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.video.files import MAX_FPS

RecordingPaths: TypeAlias = Sequence[StrPath | tuple[StrPath, StrPath | None]]

_URL_PATTERN = re.compile(r"[a-z][a-z0-9+]+:/", re.IGNORECASE)  # a Path keeps only one slash of rtsp://
_MAX_FRAME_STEP = 10_000
_SHORT_JOB_DETECTION_COUNT = 1000  # too few to amortize OpenVINO's compilation


def parse_recording_arguments(
    recordings: RecordingPaths,
    detector: StrPath | None,
    fps: float | None,
    frame_step: int | None,
    track_size: tuple[int, int] | str | None,
) -> tuple[list[tuple[Path, Path | None]], tuple[int, int] | None]:
    """Validates these arguments of `recognize`. Returns the (video, tracks) paths, and `track_size` as a pair."""
    validate_argument("fps", fps, float, ge=0.001, le=MAX_FPS)
    validate_argument("frame_step", frame_step, int, ge=1, le=_MAX_FRAME_STEP)
    size = None if track_size is None else _parse_track_size(track_size)
    pairs = _parse_recording_paths(recordings)
    if size and all(tracks is None for _, tracks in pairs):
        raise EdgeReidError("`track_size=...` applies only to track files, and no video has one. Omit it.")
    if detector is not None and all(tracks is not None for _, tracks in pairs):
        raise EdgeReidError("`detector=...` applies only to videos without tracks. Omit it, or omit the track files.")
    return pairs, size


def select_backend_for_job(model_path: Path, is_short_job: bool) -> BackendName | None:
    """Returns the backend that needs no compilation for a short job, and otherwise None."""
    return get_reference_backend_name(model_path) if is_short_job and not os.environ.get("EDGEREID_BACKEND") else None


def open_detectors(
    recordings: Sequence[Recording], source: StrPath, frame_step: int | None, options: dict[str, Any], stack: ExitStack
) -> dict[str, Detector]:
    """Returns a detector for each camera without a track file. `options` are `Detector`'s, and `stack` closes it."""
    videos = {recording.camera: recording.video for recording in recordings if not recording.has_track_file}
    frame_count = sum(select_detection_frames(video, frame_step).sum() for video in videos.values())

    @cache
    def open_detector(height: int, width: int) -> Detector:
        path = get_or_export_cached_detector(source, (height, width))
        backend = options["backend"] or select_backend_for_job(path, frame_count < _SHORT_JOB_DETECTION_COUNT)
        job_options: dict[str, Any] = options | {"backend": backend}
        return stack.enter_context(Detector(path, **job_options))

    return {camera: open_detector(video.height, video.width) for camera, video in videos.items()}


def _parse_track_size(track_size: tuple[int, int] | str) -> tuple[int, int]:
    """Returns `track_size` as (width, height)."""
    text = "x".join(map(str, track_size)) if isinstance(track_size, tuple | list) else str(track_size)
    if not (match := re.fullmatch(r"([1-9][0-9]{0,4}) ?[xX] ?([1-9][0-9]{0,4})", text)):
        raise EdgeReidError(f"`track_size=...` cannot be {track_size!r}. Expected a width and height, such as 640x360.")
    return int(match[1]), int(match[2])


def _parse_recording_paths(recordings: RecordingPaths) -> list[tuple[Path, Path | None]]:
    """Returns `recordings` as (video, tracks) paths, and rejects URLs."""
    items = [] if isinstance(recordings, str | os.PathLike) else list(recordings)
    pairs = [(item, None) if isinstance(item, str | os.PathLike) else item for item in items]
    has_unpaired_tracks = any(isinstance(item, str | os.PathLike) and has_track_suffix(Path(item)) for item in items)
    if not pairs or any(len(pair) != 2 for pair in pairs) or has_unpaired_tracks:
        raise EdgeReidError(
            '`recordings` must be a non-empty list of videos, such as recordings=["door.mp4"], or a list of pairs, '
            'such as [("door.mp4", "door.txt")].'
        )
    if any(path and _URL_PATTERN.match(str(path)) and not Path(path).exists() for pair in pairs for path in pair):
        # The value is not quoted, since a camera URL often contains a password.
        raise EdgeReidError(
            "Each path in `recordings` must be a file or a directory, not a URL. For a live camera, use a `Recognizer`."
        )
    return [(Path(video), None if tracks is None else Path(tracks)) for video, tracks in pairs]
