"""Rejects directory trees whose top level would be misread as identities."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from edgereid.data.dataset import CUSTOM_LAYOUT, Tracklet, UnlabeledError
from edgereid.data.duplicates import find_single_video_identities

MIN_IDENTITY_DIRECTORIES = 10  # fewer directories are more likely cameras or days than identities

_CAMERA_NAME = re.compile(r"(cam|camera|view|channel)[ _-]?(\d+|[a-z])|(cam|camera)[ _-].+", re.IGNORECASE)
_SEQUENCE_NAME = re.compile(
    r"(c|seq|sequence|track|tracklet|clip|walk|day|night)[ _-]?\d+|20\d\d-?\d\d-?\d\d.*", re.IGNORECASE
)
_MIN_SHARED_SUBDIRECTORY_NAMES = 5
_MIN_MEAN_SUBDIRECTORY_COUNT = 15


def validate_directory_order(parent: Path, tracklets: Sequence[Tracklet]) -> None:
    """Raises UnlabeledError if the tree under `parent` appears to be <camera>/<person>, not <person>/<camera>."""
    people = {tracklet.person for tracklet in tracklets}
    if people and all(map(_CAMERA_NAME.fullmatch, people)):
        raise UnlabeledError(
            f"The directories in {parent} are named like cameras ({_format_first_three_names(people)}), "
            f"but must be people. Expected {CUSTOM_LAYOUT}."
        )
    # A site has few cameras and many people, so the level with more names is the identity level.
    subdirectories = {(tracklet.person, tracklet.camera) for tracklet in tracklets}
    name_counts = Counter(name for _, name in subdirectories if not _is_camera_or_sequence_name(name))
    shared_count = sum(count > 1 for count in name_counts.values())
    has_many_shared_names = shared_count > len(people) and shared_count >= _MIN_SHARED_SUBDIRECTORY_NAMES
    has_many_subdirectories = name_counts.total() >= _MIN_MEAN_SUBDIRECTORY_COUNT * len(people)
    if 0 < len(people) < MIN_IDENTITY_DIRECTORIES and (has_many_shared_names or has_many_subdirectories):
        raise UnlabeledError(
            f"{parent} looks like <camera>/<person>/: its {len(people)} directories have subdirectories with "
            f"{len(name_counts)} distinct names ({_format_first_three_names(name_counts)}). Expected {CUSTOM_LAYOUT}. "
            "If the subdirectories are cameras or sequences, name them cam1, cam2 or seq1, seq2 and so on."
        )


def reject_single_video_directories(parent: Path, tracklets: Sequence[Tracklet]) -> None:
    """Raises UnlabeledError if `parent` has only a few directories, and each contains the frames of one video."""
    people = {tracklet.person for tracklet in tracklets}
    if 0 < len(people) < MIN_IDENTITY_DIRECTORIES and find_single_video_identities(tracklets) == people:
        raise UnlabeledError(
            f"Each directory in {parent} ({_format_first_three_names(people)}) contains the frames of one video, "
            f"so they look like one person's cameras or a few tracks, not like people. Expected {CUSTOM_LAYOUT}."
        )


def _is_camera_or_sequence_name(name: str) -> bool:
    return bool(_CAMERA_NAME.fullmatch(name) or _SEQUENCE_NAME.fullmatch(name))


def _format_first_three_names(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
