"""Detects label leakage: duplicate images, and stills that are frames of one video.

Even a random network matches such images, so they must not count as true matches in an evaluation.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgereid.data.dataset import Tracklet
from edgereid_runtime.arrays import Floats, Pixels, iter_similarity_rows

# Thumbnails correlate at about 0.9 for adjacent video frames, and at 0.5 for separate photos of one person.
_MIN_DUPLICATE_CORRELATION = 0.99
_MIN_ADJACENT_FRAME_CORRELATION = 0.7


def create_thumbnail_bytes(rgb: Pixels) -> bytes:
    """Resizes an RGB crop [H, W, 3] to [16, 8, 3], and returns the raw bytes."""
    import cv2  # lazy, so that the CLI starts without it

    return cv2.resize(rgb, (8, 16), interpolation=cv2.INTER_AREA).tobytes()


def compute_pixel_vectors(tracklets: Sequence[Tracklet]) -> Floats:
    """Returns model-free features [N, 384]: each tracklet's middle-frame thumbnail, with zero mean and unit length."""
    thumbnails = b"".join(_get_middle_thumbnail(tracklet) for tracklet in tracklets)
    vectors = np.frombuffer(thumbnails, np.uint8).reshape(len(tracklets), -1).astype(np.float32)
    vectors -= vectors.mean(axis=1, keepdims=True)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)
    return vectors


def find_single_video_identities(tracklets: Sequence[Tracklet]) -> set[str]:
    """Returns the labels of the identities whose stills without a camera are consecutive video frames."""
    stills_by_person = defaultdict(list)
    for tracklet in tracklets:
        if len(tracklet) == 1 and not tracklet.camera:
            stills_by_person[tracklet.person].append(tracklet)
    vectors_by_person = {person: compute_pixel_vectors(stills) for person, stills in stills_by_person.items()}
    median_correlations = {}  # between consecutive stills, excluding duplicates
    for person, vectors in vectors_by_person.items():
        correlations = _correlate_consecutive_rows(vectors)
        without_duplicates = correlations[correlations < _MIN_DUPLICATE_CORRELATION]
        if len(without_duplicates):
            median_correlations[person] = np.median(without_duplicates)
    if not median_correlations:
        return set()
    first_vectors = np.array([vectors[0] for vectors in vectors_by_person.values()])
    impostor_correlation = np.median(_correlate_consecutive_rows(first_vectors)) if len(first_vectors) > 1 else 0
    threshold = max(_MIN_ADJACENT_FRAME_CORRELATION, impostor_correlation)
    video_identities = {person for person, correlation in median_correlations.items() if correlation > threshold}
    # If most directories are videos, the others are assumed to be videos with fast motion.
    return set(median_correlations) if 2 * len(video_identities) > len(median_correlations) else video_identities


def assign_source_groups(tracklets: Sequence[Tracklet]) -> list[Tracklet]:
    """Returns copies of `tracklets` with `source_group` set.

    A source group counts as one observation of an identity: the duplicates of one image, or the frames of one video.
    """
    video_identities = find_single_video_identities(tracklets)
    indices_by_person, people_by_thumbnail = defaultdict(list), defaultdict(set)
    for index, tracklet in enumerate(tracklets):
        indices_by_person[tracklet.person].append(index)
        people_by_thumbnail[tracklet.thumbnail].add(tracklet.person)
    groups, vectors = np.arange(len(tracklets)), compute_pixel_vectors(tracklets)
    for person, indices in indices_by_person.items():
        if person in video_identities:
            frames = {index: tracklets[index].frames[0] for index in indices if not tracklets[index].camera}
            for video_indices in _group_frames_by_video(frames):
                groups[video_indices] = video_indices[0]
        for index, correlations in zip(indices, iter_similarity_rows(vectors[indices], vectors[indices]), strict=True):
            # An image that several identities share, such as a blank frame, leaks no label.
            has_one_identity = len(people_by_thumbnail[tracklets[index].thumbnail]) == 1
            is_duplicate = correlations >= _MIN_DUPLICATE_CORRELATION
            if has_one_identity and is_duplicate.any():
                first_duplicate = indices[np.argmax(is_duplicate)]
                groups[index] = groups[first_duplicate]
    return [replace(tracklet, source_group=group) for tracklet, group in zip(tracklets, groups.tolist(), strict=True)]


def _get_middle_thumbnail(tracklet: Tracklet) -> bytes:
    return tracklet.thumbnail or create_thumbnail_bytes(tracklet.read_crop(len(tracklet) // 2))


def _correlate_consecutive_rows(vectors: Floats) -> Floats:
    """Returns the correlation [N - 1] of each of N pixel vectors with the next one."""
    correlations: Floats = (vectors[1:] * vectors[:-1]).sum(axis=1)
    return correlations


def _group_frames_by_video(frames: dict[int, Path]) -> Iterable[list[int]]:
    """Groups the keys of `frames` by directory, and by file name prefix for series such as door_1, door_2, hall_1."""
    prefixes = {index: re.sub(r"\d+(?=\D*$)", "", path.stem) for index, path in frames.items()}
    names_form_series = 2 * len(set(prefixes.values())) <= len(prefixes)
    videos = defaultdict(list)
    for index, path in frames.items():
        prefix = prefixes[index] if names_form_series else ""
        videos[path.parent, prefix].append(index)
    return videos.values()
