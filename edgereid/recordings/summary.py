"""Summarizes a replay: the identities and, with ground truth, their metrics."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import msgspec

from edgereid.evaluation.identity_scores import IdentityScores, score_predicted_ids
from edgereid.recordings.final_ids import UNDECIDED, group_row_indices_by_value
from edgereid.recordings.ground_truth import GroundTruth
from edgereid.recordings.replay import BoxAssignments
from edgereid_runtime.recognition.crop_quality import MIN_CROP_HEIGHT

log = logging.getLogger(__name__)


class PersonFound(msgspec.Struct, frozen=True):
    """Describes one identity that `recognize` found.

    Attributes:
        id: The `final_id` of its boxes, which is also its id in the gallery.
        name: Its name in the gallery, or None.
        tracks: Its track ids, by camera.
        boxes: The number of its boxes.
    """

    id: int
    name: str | None
    tracks: dict[str, list[int]]
    boxes: int


class RecognitionResult(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `recognize`.

    Attributes:
        path: The CSV file, with one row per box.
        people: The identities, in ascending order of id.
        boxes: The total number of boxes.
        undecided_boxes: The number of boxes without a final id.
        annotated: The annotated videos, in the order of the recordings.
        crops: The number of saved crops.
        final: The metrics of the final ids, or None without ground truth.
        live: The metrics of the ids that were returned online, frame by frame, or None without ground truth.
    """

    path: Path
    people: list[PersonFound]
    boxes: int
    undecided_boxes: int
    annotated: list[Path]
    crops: int
    final: IdentityScores | None
    live: IdentityScores | None


def summarize_identities(assignments: Sequence[BoxAssignments], names: Mapping[int, str]) -> list[PersonFound]:
    """Returns each identity that is the final id of at least one box, in ascending order of id."""
    tracks: dict[int, dict[str, list[int]]] = defaultdict(dict)
    box_counts: Counter[int] = Counter()
    for camera_assignments in assignments:
        recording = camera_assignments.recording
        for identity_id, rows in group_row_indices_by_value(camera_assignments.final).items():
            tracks[identity_id][recording.camera] = list(dict.fromkeys(recording.boxes.tracks[rows].tolist()))
            box_counts[identity_id] += len(rows)
    return [
        PersonFound(identity_id, names.get(identity_id), tracks[identity_id], box_counts[identity_id])
        for identity_id in sorted(tracks.keys() - {UNDECIDED})
    ]


def log_undecided_small_box_counts(assignments: Sequence[BoxAssignments]) -> None:
    """Logs, for each camera, how many boxes stayed undecided because they are too small."""
    for camera_assignments in assignments:
        corners = camera_assignments.recording.boxes.corners[camera_assignments.final == UNDECIDED]
        if box_count := int((corners[:, 3] - corners[:, 1] < MIN_CROP_HEIGHT).sum()):
            log.warning(
                "%d undecided boxes of camera %s are under %d pixels high, which is too small for re-ID. "
                "Use a higher resolution or a closer camera.",
                *(box_count, camera_assignments.recording.camera, MIN_CROP_HEIGHT),
            )


def score_assignments(
    assignments: Sequence[BoxAssignments], ground_truth: GroundTruth
) -> tuple[IdentityScores, IdentityScores]:
    """Returns the metrics of the final ids and of the live ids, over the boxes that have ground truth."""
    true_labels: list[Hashable] = []
    final: list[int | None] = []
    live: list[int | None] = []
    for camera_assignments in assignments:
        for track, rows in group_row_indices_by_value(camera_assignments.recording.boxes.tracks).items():
            if label := ground_truth.get((camera_assignments.recording.camera, track)):
                true_labels += [label] * len(rows)
                for ids, assigned_ids in ((final, camera_assignments.final), (live, camera_assignments.live)):
                    ids += [
                        None if identity_id == UNDECIDED else identity_id for identity_id in assigned_ids[rows].tolist()
                    ]
    return score_predicted_ids(true_labels, final), score_predicted_ids(true_labels, live)
