"""Samples a bounded number of tracks and crops from recordings, or from a directory of saved crops."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import numpy as np

from edgereid.data.listing import list_directories, list_images
from edgereid.progress import track_progress
from edgereid.recordings.final_ids import group_row_indices_by_value
from edgereid.recordings.recording import Recording
from edgereid_runtime.arrays import Pixels
from edgereid_runtime.errors import CheckError, EdgeReidError
from edgereid_runtime.images.boxes import FrameCrops
from edgereid_runtime.images.decode import decode_image
from edgereid_runtime.images.lighting import is_monochrome
from edgereid_runtime.images.preprocessing import Color, preprocess_crop
from edgereid_runtime.recognition.config import RecognizerConfig
from edgereid_runtime.recognition.crop_quality import is_identifiable

Item = TypeVar("Item")

MIN_DURATION_S = 45
MAX_TRACK_COUNT, MAX_CROPS_PER_TRACK = 600, 16
_PERIOD_COUNT = 4  # of longer footage. Consecutive tracks are sampled, since a person's tracks are close in time.
_MAX_CROP_SIZE = 256, 128
SAVED_CROPS_FPS = 25  # saved crops have no timestamps, and only the order of magnitude of a time gap is used


@dataclass(eq=False)
class Track:
    """Holds the sampled RGB crops of one track, in order. Times are in seconds from the start of the footage."""

    camera: str
    start_time: float
    end_time: float
    crops: list[Pixels] = field(default_factory=list)
    lightings: list[str] = field(default_factory=list)  # of each crop: "day" or "infrared"

    def add_crop(self, crop: Pixels, color: Color) -> None:
        """Appends a copy of `crop`, unless it has too little detail to tell people apart."""
        if is_identifiable(crop):
            height, width = map(min, crop.shape[:2], _MAX_CROP_SIZE)
            self.crops.append(preprocess_crop(crop, height, width, color))
            self.lightings.append("infrared" if is_monochrome(self.crops[-1]) else "day")

    def get_crops(self, lighting: str) -> list[Pixels]:
        """Returns the crops under `lighting`."""
        return [crop for crop, name in zip(self.crops, self.lightings, strict=True) if name == lighting]


def sample_evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Returns the middle item of each of `count` equal parts of `items`, or all items if there are no more."""
    count = min(count, len(items))
    return [items[(2 * part + 1) * len(items) // (2 * count)] for part in range(count)]


def check_footage_duration(recordings: Sequence[Recording]) -> None:
    """Raises CheckError if the recordings are too short for people to return or to reach another camera."""
    if (duration := max(recording.video.times[-1] for recording in recordings)) < MIN_DURATION_S:
        raise CheckError(
            f"There is too little footage, so no model was written: the longest recording lasts {duration:.0f} s, "
            f"and adaptation needs {MIN_DURATION_S} s. Pass longer recordings."
        )


def read_recording_tracks(recordings: Sequence[Recording]) -> list[Track]:
    """Returns the sampled tracks of recordings that start at the same time."""
    sources = {}
    for recording in recordings:
        for rows in group_row_indices_by_value(recording.boxes.tracks).values():
            times = recording.video.times[recording.boxes.frames[rows]]
            # After a long gap, a tracker may have given the id to another person.
            (breaks,) = np.nonzero(np.diff(times) > RecognizerConfig.track_timeout)
            for part_rows, part_times in zip(np.split(rows, breaks + 1), np.split(times, breaks + 1), strict=True):
                sources[Track(recording.camera, float(part_times[0]), float(part_times[-1]))] = part_rows.tolist()
    tracks = _select_tracks(sources)
    for recording in recordings:
        boxes_by_frame = defaultdict(list)
        for track in tracks:
            if track.camera == recording.camera:
                for row in sample_evenly(sources[track], MAX_CROPS_PER_TRACK):
                    boxes_by_frame[int(recording.boxes.frames[row])].append((track, row))
        for index, frame in recording.iter_selected_frames(boxes_by_frame, "Reading crops"):
            crops = FrameCrops(frame, recording.boxes.corners[[row for _, row in boxes_by_frame[index]]], "bgr")
            for position in crops.valid:
                boxes_by_frame[index][position][0].add_crop(crops.get_crop(position), "bgr")
    return [track for track in tracks if track.crops]


def is_saved_crops_directory(path: Path) -> bool:
    """Returns whether `path` has the layout that `recognize` writes for `save_crops`."""
    return any(path.glob("person-*/camera-*"))


def read_saved_tracks(directory: Path) -> list[Track]:
    """Returns the sampled tracks of person-ID/camera-NAME/track-ID/FRAME.jpg. The person directories are ignored."""
    sources = {}
    for person in list_directories(directory):
        for camera in list_directories(person):
            for files in filter(None, map(list_images, list_directories(camera))):
                start_time, end_time = (_parse_frame_number(file) / SAVED_CROPS_FPS for file in (files[0], files[-1]))
                sources[Track(camera.name.removeprefix("camera-"), start_time, end_time)] = files
    tracks = _select_tracks(sources)
    for track in track_progress(tracks, "Reading crops", len(tracks)):
        for file in sample_evenly(sources[track], MAX_CROPS_PER_TRACK):
            track.add_crop(decode_image(file), "rgb")
    return [track for track in tracks if track.crops]


def _select_tracks(tracks: Iterable[Track]) -> list[Track]:
    """Returns the tracks that last longer than a frame, by start time, and at most `MAX_TRACK_COUNT` of them."""
    ordered = sorted((track for track in tracks if track.end_time > track.start_time), key=attrgetter("start_time"))
    if len(ordered) <= MAX_TRACK_COUNT:
        return ordered
    length, times = MAX_TRACK_COUNT // _PERIOD_COUNT, [track.start_time for track in ordered]
    selected, end = [], 0
    for period, start in enumerate(np.searchsorted(times, np.linspace(times[0], times[-1], _PERIOD_COUNT)).tolist()):
        # Each period begins after the previous one, and leaves enough tracks for the later ones.
        end = min(max(start, end), len(ordered) - (_PERIOD_COUNT - period) * length) + length
        selected += ordered[end - length : end]
    return selected


def _parse_frame_number(file: Path) -> int:
    if not file.stem.isdecimal():
        raise EdgeReidError(f"{file} must be named after its frame number, such as 000123.jpg, as in saved crops.")
    return int(file.stem)
