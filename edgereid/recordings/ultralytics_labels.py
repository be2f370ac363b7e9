"""Reads the directory that Ultralytics' `track(..., save_txt=True)` writes, with one text file per frame."""

import logging
import re
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgereid.recordings.tables import Table
from edgereid.recordings.track_file import UNTRACKED, TrackFile, build_track_file
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.video.files import is_image

log = logging.getLogger(__name__)

_FORMAT = "class, x center, y center, width, height[, confidence], id"
_PERSON_CLASS = 0  # in COCO


def find_label_files(directory: Path, video_files: Sequence[Path]) -> dict[int, Path]:
    """Returns the label files of one video (VIDEO_FRAME.txt) or of images (IMAGE.txt), by frame number from 1."""
    files = {file.stem: file for file in directory.glob("*.txt")}
    if is_image(video_files[0]):
        return {number: files[image.stem] for number, image in enumerate(video_files, 1) if image.stem in files}
    pattern = re.compile(re.escape(video_files[0].stem) + r"_([0-9]+)")
    return {int(match[1]): file for stem, file in files.items() if (match := pattern.fullmatch(stem))}


def read_label_files(directory: Path, files: dict[int, Path]) -> TrackFile:
    """Reads label files, whose boxes are fractions of the frame. Of several classes, only class 0 is kept.

    Raises:
        EdgeReidError: A line is not a detection model's, or no box has a track id.
    """
    values = array("d")
    for number, file in sorted(files.items()):
        table = Table(file, "label file")
        for line, cells in table:
            numbers = [table.parse_number(cell) for cell in cells if table.is_number(cell)]
            if len(cells) not in (5, 6, 7) or len(numbers) != len(cells) or not all(-1 < n < 2 for n in numbers[1:5]):
                raise table.build_error(
                    line, f"expected {_FORMAT}, with sizes from 0 to 1, and found {str(cells)[:100]}."
                )
            class_id, x, y, width, height, *extras = numbers
            track_id = extras[-1] if extras and extras[-1].is_integer() else UNTRACKED  # or only a confidence
            score = extras[0] if len(extras) == 2 else 1
            values.extend([line, number, track_id, x - width / 2, y - height / 2, width, height, class_id, score])
    rows = np.array(values).reshape(-1, 9)
    is_person = rows[:, 7] == _PERSON_CLASS
    if len(np.unique(rows[:, 7])) > 1:
        if not is_person.any():
            raise EdgeReidError(f"{directory} has several classes and no class 0. Track only people (classes=0).")
        log.info(f"Dropped {(~is_person).sum():,} of the {len(rows):,} boxes in {directory}, which are not class 0.")
        rows = rows[is_person]
    rows[:, 7] = 1
    return build_track_file(directory, rows, has_named_origin=True, is_normalized=True)
