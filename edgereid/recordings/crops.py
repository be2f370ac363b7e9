"""Saves the crops of recognized identities as a pseudo-labeled training dataset."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from edgereid.data.model_labeled import MARKER_FILE_NAME, mark_model_labeled
from edgereid.recordings.contact_sheet import write_contact_sheets
from edgereid.recordings.final_ids import group_row_indices_by_value
from edgereid.recordings.replay import BoxAssignments
from edgereid_runtime.arrays import Array
from edgereid_runtime.errors import EdgeReidError

log = logging.getLogger(__name__)

MAX_CROPS_PER_TRACK = 32
_MAX_OCCLUDED_FRACTION = 0.1  # of a box's area
_MIN_VISIBLE_FRACTION = 0.9
_MIN_CROP_SIZE = (8, 16)  # width and height, in pixels
_JPEG_QUALITY = 95


def reject_nonempty_crops_directory(directory: Path) -> None:
    """Raises EdgeReidError unless `directory` is new or empty, since ids from two runs would collide."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise EdgeReidError(f"`save_crops=...` must be a new or empty directory, got {directory}.")


def write_crop_dataset(directory: Path, assignments: Sequence[BoxAssignments], names: Mapping[int, str]) -> int:
    """Writes person-ID/camera-NAME/track-ID/FRAME.jpg and contact sheets, and returns the number of crops.

    The model-labeled marker is written before any crop. On an error, everything that was written is removed.
    """
    existing_entries = set(directory.iterdir())  # this run's other outputs
    try:
        mark_model_labeled(directory)
        sequences: dict[int, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for camera_assignments in assignments:
            for identity_id, file in _write_crops(directory, camera_assignments):
                sequences[identity_id][file.parent].append(file)
        sequences_by_identity = {
            identity_id: list(identity_sequences.values())
            for identity_id, identity_sequences in sorted(sequences.items())
        }
        write_contact_sheets(directory, sequences_by_identity, names)
    except BaseException:
        for entry in sorted(
            set(directory.iterdir()) - existing_entries, key=lambda entry: entry.name == MARKER_FILE_NAME
        ):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        raise
    if len(sequences_by_identity) < 2:
        log.info(
            f"Training needs at least 2 identities, but {directory} has usable crops of {len(sequences_by_identity)}."
        )
    return sum(len(files) for identity_sequences in sequences_by_identity.values() for files in identity_sequences)


def _write_crops(directory: Path, assignments: BoxAssignments) -> list[tuple[int, Path]]:
    """Writes one recording's crops, and returns the identity id and the path of each."""
    import cv2  # deferred, so that the CLI starts without OpenCV

    recording, boxes = assignments.recording, assignments.recording.boxes
    clipped_corners = np.clip(boxes.corners, 0, [recording.video.width, recording.video.height] * 2)
    rows_by_frame = defaultdict(list)
    for row in _select_crop_rows(assignments, clipped_corners):
        rows_by_frame[int(boxes.frames[row])].append(row)
    written = []
    with closing(recording.iter_selected_frames(rows_by_frame, "Saving crops")) as frames:
        for index, frame in frames:
            for row in rows_by_frame[index]:
                identity_id = int(assignments.final[row])
                # The prefixes tell the dataset reader which directory level holds the identities.
                sequence = Path(f"camera-{recording.camera}", f"track-{boxes.tracks[row]}")
                file = directory / f"person-{identity_id}" / sequence / f"{boxes.frame_numbers[row]:06}.jpg"
                file.parents[2].mkdir(0o700, exist_ok=True)
                file.parent.mkdir(parents=True, exist_ok=True)
                left, top, right, bottom = clipped_corners[row].round().astype(int)
                _, jpeg = cv2.imencode(".jpg", frame[top:bottom, left:right], [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
                file.write_bytes(jpeg.tobytes())
                written.append((identity_id, file))
    return written


def _select_crop_rows(assignments: BoxAssignments, clipped_corners: Array) -> list[int]:
    """Returns the rows to save: per track, evenly spaced unoccluded boxes whose identity is consistent."""
    boxes = assignments.recording.boxes
    if not len(boxes.frames):
        return []
    is_visible = _compute_areas(clipped_corners) >= _MIN_VISIBLE_FRACTION * _compute_areas(boxes.corners)
    is_large = (clipped_corners[:, 2:] - clipped_corners[:, :2] >= _MIN_CROP_SIZE).all(axis=1)
    is_unoccluded = np.concatenate(
        [_compute_unoccluded_mask(boxes.corners[rows]) for rows in group_row_indices_by_value(boxes.frames).values()]
    )
    usable_rows = np.flatnonzero(assignments.is_consistent & is_visible & is_large & is_unoccluded)
    selected_rows: list[int] = []
    for positions in group_row_indices_by_value(boxes.tracks[usable_rows]).values():
        sample_indices = (
            np.linspace(0, len(positions) - 1, min(len(positions), MAX_CROPS_PER_TRACK)).round().astype(int)
        )
        selected_rows += usable_rows[positions[sample_indices]].tolist()
    return selected_rows


def _compute_unoccluded_mask(corners: Array) -> Array:
    """Returns, for each box of one frame, whether the others cover at most `_MAX_OCCLUDED_FRACTION` of it."""
    starts = np.maximum(corners[:, None, :2], corners[None, :, :2])
    ends = np.minimum(corners[:, None, 2:], corners[None, :, 2:])
    intersections = np.clip(ends - starts, 0, None).prod(axis=2)
    np.fill_diagonal(intersections, 0)
    is_unoccluded: Array = intersections.sum(axis=1) <= _MAX_OCCLUDED_FRACTION * _compute_areas(corners)
    return is_unoccluded


def _compute_areas(corners: Array) -> Array:
    areas: Array = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    return areas
