"""Writes and finds the marker file of a dataset whose labels a model assigned and no user has confirmed."""

from collections.abc import Iterable
from pathlib import Path

from edgereid.data.dataset import Tracklet

MARKER_FILE_NAME = "MODEL-LABELLED.txt"

_MARKER_TEXT = """\
A model assigned these identity labels, and they have not been confirmed. You can train and calibrate on them as they
are. But a model repeats its own errors, so no parity check on them has the verdict "proved" while this file exists.

To confirm the labels:

1. Review the contact sheets. Each person directory must show one person, and no person may have two directories.
2. Move each track directory that is under the wrong person, and delete any that shows several people.
3. Delete this file.
"""


def mark_model_labeled(directory: Path) -> None:
    """Writes the marker file, which applies to `directory` recursively and explains how to confirm the labels."""
    (directory / MARKER_FILE_NAME).write_text(_MARKER_TEXT, "utf-8")


def find_model_labeled_marker(tracklets: Iterable[Tracklet]) -> Path | None:
    """Returns a marker file in an ancestor directory of any of `tracklets`, also through symlinks, or None."""
    frame_by_directory = {tracklet.frames[0].parent: tracklet.frames[0] for tracklet in tracklets}
    ancestors = {
        directory
        for frame in frame_by_directory.values()
        for path in (frame.absolute(), frame.resolve())
        for directory in path.parents
        if ".." not in path.parts[len(directory.parts) :]  # a/../b is not inside a
    }
    candidates = (directory / MARKER_FILE_NAME for directory in sorted(ancestors))
    return next((candidate for candidate in candidates if candidate.exists()), None)
