"""Writes the result CSV file: one row per box, with its identity."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from edgereid.recordings.final_ids import UNDECIDED
from edgereid.recordings.replay import BoxAssignments

HEADER = ("camera", "frame", "seconds", "track", "left", "top", "width", "height", "live_id", "final_id", "name")
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_CHUNK_ROW_COUNT = 4096


def write_people_csv(path: Path, assignments: Sequence[BoxAssignments], names: Mapping[int, str]) -> None:
    """Writes the CSV file as UTF-8 with a byte order mark, which Excel needs to detect the encoding."""
    escaped_names = {identity_id: escape_formula(name) for identity_id, name in names.items()}
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(HEADER)
        for camera_assignments in assignments:
            writer.writerows(_iter_csv_rows(camera_assignments, escaped_names))


def _iter_csv_rows(assignments: BoxAssignments, names: Mapping[int, str]) -> Iterator[tuple[object, ...]]:
    recording, boxes = assignments.recording, assignments.recording.boxes
    camera = escape_formula(recording.camera)
    for start in range(0, len(boxes.frames), _CHUNK_ROW_COUNT):
        rows = slice(start, start + _CHUNK_ROW_COUNT)
        frames, corners = boxes.frames[rows], boxes.corners[rows]
        columns = [
            boxes.frame_numbers[rows],
            np.round(recording.video.times[frames], 3),
            boxes.tracks[rows],
            *np.round(corners[:, :2], 3).T,
            *np.round(corners[:, 2:] - corners[:, :2], 3).T,
            assignments.live[rows],
            assignments.final[rows],
        ]
        for *box, live, final in zip(*(column.tolist() for column in columns), strict=True):
            yield camera, *box, _format_identity_id(live), _format_identity_id(final), names.get(final, "")


def _format_identity_id(identity_id: int) -> int | str:
    return "" if identity_id == UNDECIDED else identity_id


def escape_formula(cell: str) -> str:
    """Prefixes a quote to text that a spreadsheet would evaluate as a formula (CSV injection)."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else cell
