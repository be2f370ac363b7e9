"""Reads a tracker's boxes from a file in MOTChallenge's format, or from a table with named columns."""

import logging
from array import array
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgereid.recordings.tables import Table, find_column_index, is_comment
from edgereid_runtime.arrays import Array
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.images.boxes import MAX_BOXES

log = logging.getLogger(__name__)

FORMAT = "frame, id, left, top, width, height"
# The accepted header names of each column. The digits are pandas' default column names.
_COLUMN_NAMES = [
    "frame frameid frameidx frameindex framenumber framenum frameno 0",
    "trackid trackerid track id objectid objid identity 1",
    "bbleft bboxleft left x x1 xmin bboxx 2",
    "bbtop bboxtop top y y1 ymin bboxy 3",
    "bbwidth bboxwidth width w bboxw 4",
    "bbheight bboxheight height h bboxh 5",
]
_FLAG_NAMES = "conf confidence flag notignored 6"
_SCORE_NAMES = "conf confidence score 6"
_CENTER_NAMES = ("cx xc xcenter xcentre centerx centrex", "cy yc ycenter ycentre centery centrey")
_FAR_CORNER_NAMES = ("x2 xmax right", "y2 ymax bottom")
_ORIGIN_NAMES = "bbleft bboxleft left x1 xmin"  # unlike x, these cannot mean a center
_GROUND_TRUTH_COLUMNS = 9  # or more; the seventh of fewer is as likely a class as a flag
UNTRACKED = -1
_MAX_EXACT_INTEGER = 2**53  # in a float64
_MAX_REPEATED_FRACTION = 0.1  # of the boxes; more repeated ids than this indicate two runs of a tracker
_MIN_SECOND_RUN_ROWS = 3


class NoBoxesError(EdgeReidError):
    """Reports a track file without usable boxes."""


class _Columns(NamedTuple):
    indices: list[int]  # of the six values of `FORMAT`
    flag_index: int | None = None
    score_index: int | None = None
    has_center: bool = False  # instead of left and top
    has_far_corner: bool = False  # instead of width and height
    has_named_origin: bool = False


@dataclass(frozen=True)
class TrackFile:
    """Holds the N boxes of a track file, in the order of their frames and then of their tracks.

    Attributes:
        path: The file.
        first_frame: The file's number for the video's first frame, 0 or 1.
        frame_numbers: Each box's frame as the file numbers it, [N].
        frames: Each box's frame index, from 0, [N].
        tracks: Each box's track id, [N].
        corners: The boxes as x1, y1, x2, y2, [N, 4].
        scores: The detector's confidence in each box, from 0 to 1, or 1 where it is unknown, [N].
        has_named_origin: Whether the file states if its coordinates are corners or centers.
        is_normalized: Whether `corners` are fractions of the frame instead of pixels.
    """

    path: Path
    first_frame: int
    frame_numbers: Array
    frames: Array
    tracks: Array
    corners: Array
    scores: Array
    has_named_origin: bool
    is_normalized: bool

    @classmethod
    def from_video_boxes(cls, path: Path, frames: Array, tracks: Array, corners: Array, scores: Array) -> "TrackFile":
        """Returns sorted boxes that are already in the video's pixels and frame indices, numbered from frame 1."""
        return cls(path, 1, frames + 1, frames, tracks, corners, scores, has_named_origin=True, is_normalized=False)

    def get_frame_rows(self, frame: int) -> slice:
        """Returns the rows of the frame with the zero-based index `frame`."""
        return slice(*self.frames.searchsorted((frame, frame + 1)).tolist())


def read_track_file(path: Path) -> TrackFile:
    """Reads a track file, and drops untracked detections, empty boxes and boxes with the ignore flag.

    Raises:
        EdgeReidError: The file is missing, a line cannot be read, or no box is left.
    """
    rows, columns = _read_rows(Table(path, "track file"))
    if columns.has_far_corner:
        rows[:, 5:7] -= rows[:, 3:5]
    if columns.has_center:
        rows[:, 3:5] -= rows[:, 5:7] / 2
    return build_track_file(path, rows, has_named_origin=columns.has_named_origin)


def build_track_file(path: Path, rows: Array, *, has_named_origin: bool, is_normalized: bool = False) -> TrackFile:
    """Validates and sorts rows [N, 9], each a line number, the six values of `FORMAT`, an ignore flag and a score."""
    _validate_row_values(path, rows)
    # Only a box in frame 0 reveals zero-based numbering. An offset of one frame has little effect.
    first_frame = 0 if (rows[:, 1] == 0).any() else 1
    rows = _drop_unusable_rows(path, rows)
    rows = _drop_duplicate_ids_per_frame(path, rows[np.lexsort((rows[:, 2], rows[:, 1]))])
    lines, numbers, tracks = rows[:, :3].T.astype(np.int64)
    exceeds_limit = numbers[MAX_BOXES:] == numbers[:-MAX_BOXES]
    if exceeds_limit.any():
        row = exceeds_limit.argmax() + MAX_BOXES
        raise _build_line_error(
            path, lines[row], f"frame {numbers[row]} has over {MAX_BOXES} boxes, the limit for one frame."
        )
    corners = np.hstack([rows[:, 3:5], rows[:, 3:5] + rows[:, 5:7]])
    scores = _select_confidence_scores(rows[:, 8])
    return TrackFile(
        path, first_frame, numbers, numbers - first_frame, tracks, corners, scores, has_named_origin, is_normalized
    )


def _select_confidence_scores(values: Array) -> Array:
    """Returns a column as confidences, or ones if it holds flags, classes or scores on another scale."""
    is_confidence = ((values > 0) & (values < 1)).any() and not (values > 1).any()
    return np.where(is_confidence & (values >= 0), values, 1.0)  # trackers write -1 for an unknown confidence


def _read_rows(table: Table) -> tuple[Array, _Columns]:
    """Returns the rows [N, 9], each as its line number, the six values of `columns.indices`, its flag and score."""
    rows = iter(table)
    header: tuple[int, list[str]] | None = None
    for line, cells in rows:
        is_default_header = cells[-2:] == [str(len(cells) - 2), str(len(cells) - 1)] and cells[0] == "0"
        if table.is_number(cells[0]) and not is_default_header:
            break
        if header is None or len(cells) >= len(_COLUMN_NAMES):  # a title may come before the header
            header = line, cells
        if sum(map(table.is_number, cells)) >= len(_COLUMN_NAMES) - 1 and find_column_index(cells, "0") is None:
            raise table.build_error(line, f"{cells[0]!r} is not a frame number. Expected {FORMAT}.")
    else:
        raise NoBoxesError(f"{table.path} has no boxes. Expected lines of {FORMAT}.")
    columns = _find_columns(table, header, len(cells))
    id_index = columns.indices[1]
    values = array("d")
    for line, cells in chain([(line, cells)], rows):  # noqa: B020
        if is_comment(cells):
            continue
        if id_index < len(cells) and cells[id_index] in ("", "None"):  # as supervision writes an untracked box
            cells[id_index] = str(UNTRACKED)
        try:
            values.extend([line, *[table.parse_number(cells[column]) for column in columns.indices]])
        except (IndexError, ValueError):
            raise table.build_error(line, f"expected numbers for {FORMAT}, and found {str(cells)[:100]}.") from None
        for column in (columns.flag_index, columns.score_index):
            cell = cells[column] if column is not None and column < len(cells) else ""
            values.append(table.parse_number(cell) if table.is_number(cell) else 1)
    return np.frombuffer(values).reshape(-1, 9), columns


def _find_columns(table: Table, header: tuple[int, list[str]] | None, column_count: int) -> _Columns:
    if header is None or len(header[1]) < len(_COLUMN_NAMES):
        return _Columns(list(range(len(_COLUMN_NAMES))), 6 if column_count >= _GROUND_TRUTH_COLUMNS else None, 6)
    line, names = header
    if names[0] == "#":  # as numpy writes a header
        names = names[1:]
    named = [find_column_index(names, aliases) for aliases in _COLUMN_NAMES]
    center, far_corner = (
        [find_column_index(names, axis) for axis in axes] for axes in (_CENTER_NAMES, _FAR_CORNER_NAMES)
    )
    has_center = None in named[2:4] and center != [None, None]
    has_far_corner = None in named[4:] and far_corner != [None, None]
    named = [*named[:2], *(center if has_center else named[2:4]), *(far_corner if has_far_corner else named[4:])]
    indices = [default if index is None else index for default, index in enumerate(named)]
    if len(set(indices)) < len(indices) or (has_center and has_far_corner):
        missing = ", ".join(name for name, index in zip(FORMAT.split(", "), named, strict=True) if index is None)
        detail = f": it has no column for {missing}" if missing else ""
        raise table.build_error(line, f"the header does not identify the columns{detail}. Name them {FORMAT}.")
    has_named_origin = has_center or has_far_corner or find_column_index(names, _ORIGIN_NAMES) is not None
    flag_index, score_index = find_column_index(names, _FLAG_NAMES), find_column_index(names, _SCORE_NAMES)
    return _Columns(indices, flag_index, score_index, has_center, has_far_corner, has_named_origin)


def _build_line_error(path: Path, line: float, message: str) -> EdgeReidError:
    return EdgeReidError(f"{path}, line {line:.0f}: {message}")


def _validate_row_values(path: Path, rows: Array) -> None:
    """Raises EdgeReidError for a non-finite value, a negative frame, or a frame or id that is not an integer."""
    frames, tracks = rows[:, 1], rows[:, 2]
    masks_by_message = {
        "a number is too large or not finite": ~(np.abs(rows[:, 1:7]) < _MAX_EXACT_INTEGER).all(axis=1),
        "the frame must be an integer from 0 or 1": (frames < 0) | (frames != frames.round()),
        "the id must be an integer": tracks != tracks.round(),
    }
    for message, is_invalid in masks_by_message.items():
        if is_invalid.any():
            line, *values = rows[is_invalid.argmax(), :7]
            found = ", ".join(f"{value:g}" for value in values)
            raise _build_line_error(path, line, f"{message}. Expected {FORMAT}, got {found}.")


def _drop_unusable_rows(path: Path, rows: Array) -> Array:
    """Returns the rows without untracked, empty and ignored boxes, and logs the counts."""
    flags = rows[:, 7]
    has_flags = np.isin(flags, (0, 1)).all() and flags.any()  # a tracker writes a confidence there, or a constant
    reasons = {
        "have the id -1, as detections do before tracking": rows[:, 2] == UNTRACKED,
        "have a width or height of 0 or less": (rows[:, 5:7] <= 0).any(axis=1),
        "are flagged to be ignored, as in MOT's ground truth": (flags == 0) & has_flags,
    }
    is_kept = np.ones(len(rows), bool)
    for reason, is_dropped in reasons.items():
        is_kept &= ~is_dropped
        if not is_kept.any():
            raise NoBoxesError(f"{path} has no usable tracks: its boxes {reason}. Expected a tracker's {FORMAT}.")
        if is_dropped.any():
            log.info(f"Dropped {is_dropped.sum():,} of the {len(rows):,} boxes in {path}, which {reason}.")
    usable: Array = rows[is_kept]
    return usable


def _drop_duplicate_ids_per_frame(path: Path, rows: Array) -> Array:
    """Keeps the first box of each id in each frame of the sorted rows, and refuses a file with two tracker runs."""
    lines, frames, tracks = rows[:, :3].T
    repeats = np.flatnonzero((np.diff(frames) == 0) & (np.diff(tracks) == 0)) + 1
    if not len(repeats):
        return rows
    # Within one run, both boxes are among the lines of their frame.
    is_distant = lines[repeats] - lines[repeats - 1] >= 2 * np.unique(frames, return_counts=True)[1].max()
    suspects = repeats if len(repeats) > _MAX_REPEATED_FRACTION * len(rows) else repeats[is_distant]
    if len(suspects) >= _MIN_SECOND_RUN_ROWS:
        row = suspects[0]
        raise _build_line_error(
            path,
            lines[row],
            f"track {tracks[row]:.0f} already has a box in frame {frames[row]:.0f}, on line {lines[row - 1]:.0f}, and "
            f"{len(repeats):,} boxes repeat an id in this way. A file must hold one run of a tracker on one video.",
        )
    log.info(f"Dropped {len(repeats):,} of the {len(rows):,} boxes in {path}, which repeat an id within a frame.")
    return np.delete(rows, repeats, axis=0)
