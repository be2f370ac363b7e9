"""Adds the boxes between a track's detections, after identification, since an interpolated box makes a poor crop."""

from dataclasses import replace

import numpy as np

from edgereid.recordings.final_ids import UNDECIDED
from edgereid.recordings.replay import BoxAssignments
from edgereid.recordings.track_file import TrackFile


def interpolate_missing_boxes(assignments: BoxAssignments) -> BoxAssignments:
    """Returns `assignments` with a box in every frame of each track, interpolated linearly in time.

    A new box has the ids of the detection before it. It is omitted if another box of its frame has that final id.
    """
    recording, boxes = assignments.recording, assignments.recording.boxes
    order = np.lexsort((boxes.frames, boxes.tracks))
    gap_lengths = (np.diff(boxes.frames[order]) - 1) * (np.diff(boxes.tracks[order]) == 0)
    previous_rows, next_rows = np.repeat(order[:-1], gap_lengths), np.repeat(order[1:], gap_lengths)
    offsets = np.arange(len(previous_rows)) - np.repeat(np.cumsum(gap_lengths) - gap_lengths, gap_lengths)
    new_frames = boxes.frames[previous_rows] + 1 + offsets
    start, time, end = recording.video.times[
        np.stack([boxes.frames[previous_rows], new_frames, boxes.frames[next_rows]])
    ]
    weights = ((time - start) / (end - start))[:, None]
    new_corners = (1 - weights) * boxes.corners[previous_rows] + weights * boxes.corners[next_rows]

    # Detected boxes come first, so they take precedence as the first of a (frame, final id) pair.
    source_rows = np.concatenate([np.arange(len(order)), previous_rows])
    frames, corners = np.concatenate([boxes.frames, new_frames]), np.concatenate([boxes.corners, new_corners])
    is_detected, final = np.arange(len(frames)) < len(order), assignments.final[source_rows]
    is_kept = is_detected | (final == UNDECIDED)
    is_kept[np.unique(np.column_stack([frames, final]), axis=0, return_index=True)[1]] = True
    kept = np.flatnonzero(is_kept)
    kept = kept[np.lexsort((boxes.tracks[source_rows[kept]], frames[kept]))]
    rows = source_rows[kept]
    all_boxes = TrackFile.from_video_boxes(
        boxes.path, frames[kept], boxes.tracks[rows], corners[kept], boxes.scores[rows]
    )
    return replace(
        assignments,
        recording=replace(recording, boxes=all_boxes),
        live=assignments.live[rows],
        final=assignments.final[rows],
        is_consistent=assignments.is_consistent[rows] & is_detected[kept],  # keeps new boxes out of saved crops
    )
