"""Reads the ground-truth identity label of each track."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from edgereid.recordings.recording import Recording
from edgereid.recordings.tables import Table, find_column_index, is_comment, is_spreadsheet_error
from edgereid_runtime.errors import EdgeReidError

log = logging.getLogger(__name__)

GroundTruth = dict[tuple[str, int], str]  # identity labels by camera and track id

_COLUMN_NAMES = ("camera video cam file", "track trackid trackerid id", "person personid identity name pid label")
_FORMAT = "the columns track and person, and with several videos also camera"


def read_ground_truth(path: Path, recordings: Sequence[Recording]) -> GroundTruth:
    """Reads a table of track and person, and camera if there are several. Rows with a blank person are skipped.

    Raises:
        EdgeReidError: The file cannot be read, contradicts itself, or names none of the recordings' tracks.
    """
    table = Table(path, "truth file")
    cameras = _map_aliases_to_cameras(recordings)
    ground_truth: GroundTruth = {}
    unknown_cameras = set()
    for line, video, track, person in _iter_ground_truth_rows(table, needs_camera=len(recordings) > 1):
        matching_cameras = {recordings[0].camera} if video is None else cameras[video]
        if len(matching_cameras) > 1:
            raise table.build_error(
                line, f"{video!r} could be the camera {' or '.join(sorted(matching_cameras))}. Use those names."
            )
        if not matching_cameras:
            unknown_cameras.add(video)
        for camera in matching_cameras:
            if person and ground_truth.setdefault((camera, track), person) != person:
                raise table.build_error(
                    line, f"track {track} is {person!r} here, and {ground_truth[camera, track]!r} on an earlier line."
                )

    tracks = {
        (recording.camera, track) for recording in recordings for track in np.unique(recording.boxes.tracks).tolist()
    }
    names = ", ".join(recording.camera for recording in recordings)
    if not tracks & ground_truth.keys():
        raise EdgeReidError(f"{path} names none of the tracks of {names}. Expected {_FORMAT}.")
    if unlabeled_count := len(tracks - ground_truth.keys()):
        detail = f" Its camera {min(map(str, unknown_cameras))!r} is not one of {names}." if unknown_cameras else ""
        log.info(
            f"{path} has no label for {unlabeled_count} of the {len(tracks)} tracks, which are not scored.{detail}"
        )
    return ground_truth


def _map_aliases_to_cameras(recordings: Sequence[Recording]) -> dict[str, set[str]]:
    """Maps each camera name, video path, file name and stem to the cameras that it can refer to."""
    cameras = defaultdict(set)
    for recording in recordings:
        for alias in (str(recording.video.path), recording.video.path.name, recording.video.path.stem):
            cameras[_normalize_cell(alias)].add(recording.camera)
    cameras.update({_normalize_cell(recording.camera): {recording.camera} for recording in recordings})
    return cameras


def _iter_ground_truth_rows(table: Table, needs_camera: bool) -> Iterator[tuple[int, str | None, int, str]]:
    """Yields each row's line number, camera (None without that column), track id and identity label."""
    rows = iter(table)
    for line, cells in rows:
        camera, track, person = (find_column_index(cells, names) for names in _COLUMN_NAMES)
        if track is not None and person is not None:
            break
        is_data_row = len(cells) in (2, 3) and (table.is_number(cells[-2]) or is_spreadsheet_error(cells[-2]))
        if is_data_row:  # there is no header
            camera, track, person = (0, 1, 2) if len(cells) == 3 else (None, 0, 1)
            rows = chain([(line, cells)], rows)
            break
    else:
        raise EdgeReidError(f"{table.path} does not have {_FORMAT}.")
    if needs_camera and camera is None:
        raise table.build_error(line, "there are several videos, so a column named camera is required.")
    column_count = len(cells)
    for line, cells in rows:
        if "".join(cells[column_count:]).strip():
            raise table.build_error(
                line, f"there are more than {column_count} cells. Put a name with a separator in quotes."
            )
        cells = [*map(_normalize_cell, cells), *[""] * column_count]
        if is_comment(cells):
            continue
        for column in (camera, track, person):
            if column is not None and is_spreadsheet_error(cells[column]):
                raise table.build_error(
                    line, f"{cells[column]!r} is a spreadsheet error. Correct the cell or delete the row."
                )
        if not (table.is_number(cells[track]) and table.parse_number(cells[track]).is_integer()):
            raise table.build_error(line, f"the track must be an integer, got {cells[track]!r}.")
        yield line, None if camera is None else cells[camera], int(table.parse_number(cells[track])), cells[person]


def _normalize_cell(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
