"""Tests whether boxes follow a video's motion better under another interpretation of their coordinates.

Between two frames, the pixels that are inside a box in exactly one of them should change. The score of a frame pair
is the cosine between that mask and the mask of changed pixels, less each pixel's mean change rate. It needs no
background model. Pairs in which the boxes barely move are not scored, so a stationary person cannot cause a refusal.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgereid.recordings.track_file import TrackFile
from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.errors import EdgeReidError

Size = tuple[int, int]  # width, height

_SAMPLE_COUNT = 96  # frames of the track file
_PAIR_LAGS = (3, 7)  # in samples
_WINDOW_LENGTHS = (16, 32)  # in samples
_MAX_BOXES = 32  # per frame; the largest are scored
_CHANGE_THRESHOLD = 20  # difference in any channel, of 255
_MIN_MOVED_FRACTION = 0.4  # of a pair's box area, which is covered in only one frame
# An alternative must pass all four.
_MIN_PAIR_COUNT = 10
_MIN_SCORE_RATIO = 1.5  # to the stated interpretation, in cosine and in coverage
_MIN_WINDOW_SCORE_RATIO = 3.0  # higher, since there are many short windows
_MIN_WIN_RATE = 0.8  # fraction of the pairs in which it scores higher
_MIN_COVERAGE = 0.12  # mean of the centered change mask where its boxes moved
_UNCOMMON_SIZE_WEIGHT = 0.93  # so that a message names a common size if that fits about as well
_FRAME_STEPS = (1, 2, 3, 4, 5, 6, 10)
_WIDTHS = (256, 320, 352, 384, 416, 480, 512, 608, 640, 704, 720, 800, 854, 960, 1024, 1280, 1600, 1920, 2560, 3840)


class Timing(NamedTuple):
    """Maps the track file's frame index i to the video's frame index `step * i + offset`."""

    step: int = 1
    offset: int = 0


class _Geometry(NamedTuple):
    size: Size  # of the image that the coordinates refer to
    is_letterboxed: bool = False  # the frame is centered in that image, with padding
    is_centered: bool = False  # the left and top columns hold the box center
    weight: float = 1.0


class _Scores(NamedTuple):
    cosines: Array  # [geometries, pairs]
    coverages: Array  # [geometries, pairs]


def list_candidate_timings(boxes: TrackFile, frame_step: int | None, frame_count: int) -> list[Timing]:
    """Returns the stated timing, then its alternatives that fit in `frame_count` frames, which is 0 if unknown."""
    last_index = int(boxes.frames[-1])
    steps = [frame_step] if frame_step else sorted({*_FRAME_STEPS, max(1, round(frame_count / (last_index + 1)))})
    # A tracker keeps the first or the last frame of each step, and may count from 0 without a box in frame 0.
    stated, *alternatives = (
        Timing(step, offset) for step in steps for offset in ((0, step - 1, step) if step > 1 else (0,))
    )
    return [stated, *(t for t in alternatives if not frame_count or t.step * last_index + t.offset < frame_count)]


def list_alignment_frame_indices(boxes: TrackFile, timings: Sequence[Timing]) -> set[int]:
    """Returns the indices of the video frames that `check_alignment_and_select_timing` needs."""
    return {step * index + offset for index in _sample_frame_indices_by_motion(boxes) for step, offset in timings}


def check_alignment_and_select_timing(
    boxes: TrackFile, thumbnails: Mapping[int, Pixels], timings: Sequence[Timing], size: Size, track_size: Size | None
) -> Timing:
    """Returns the timing with the stated step that fits best. Alternatives to a stated `track_size` are not tested.

    Raises:
        EdgeReidError: Another interpretation fits clearly better, over all samples or over a window of them.
    """
    samples = [
        i
        for i in _sample_frame_indices_by_motion(boxes)
        if all(step * i + offset in thumbnails for step, offset in timings)
    ]
    corners = [_get_largest_boxes(boxes.corners[boxes.get_frame_rows(index)]) for index in samples]
    pairs = np.array([(first, first + lag) for lag in _PAIR_LAGS for first in range(len(samples) - lag)], int)
    has_moved = np.array([_compute_moved_area_fraction(corners[a], corners[b]) > _MIN_MOVED_FRACTION for a, b in pairs])
    if has_moved.sum() < _MIN_PAIR_COUNT:
        return timings[0]
    geometries = _list_candidate_geometries(size, track_size, boxes.has_named_origin)
    moved_pairs, scores = pairs[has_moved], {}
    for timing in timings:
        frames = np.stack([thumbnails[timing.step * index + timing.offset] for index in samples])
        changes = _compute_centered_change_masks(frames, pairs)[has_moved]
        scores[timing] = _score_geometries(
            changes, [(corners[a], corners[b]) for a, b in moved_pairs], geometries, size
        )
    stated_timing = max(
        (timing for timing in timings if timing.step == timings[0].step),
        key=lambda timing: scores[timing].cosines[0].mean() * (scores[timing].coverages[0].mean() > _MIN_COVERAGE),
    )
    stated = scores[stated_timing]

    # Windows find a change of resolution, after which only a part of the file is misaligned.
    has_aligned_window, misaligned_window = False, None
    for first, last in ((i, i + length - 1) for length in _WINDOW_LENGTHS for i in range(len(samples) - length + 1)):
        is_inside = (moved_pairs[:, 0] >= first) & (moved_pairs[:, 1] <= last)
        if is_inside.sum() < _MIN_PAIR_COUNT:
            continue
        window = _Scores(stated.cosines[:, is_inside], stated.coverages[:, is_inside])
        best = _find_better_geometry(window, window, geometries, _MIN_WINDOW_SCORE_RATIO)
        if best is None:
            has_aligned_window |= window.coverages[0].mean() > _MIN_COVERAGE and _is_stated_geometry_near_best(window)
        elif not misaligned_window:
            misaligned_window = samples[first] + boxes.first_frame, samples[last] + boxes.first_frame
    if misaligned_window and has_aligned_window and track_size is None:
        raise EdgeReidError(
            f"The resolution seems to change within the video: the boxes in {boxes.path} fit its {size[0]} x {size[1]} "
            f"frames in one part, but not in frames {misaligned_window[0]} to {misaligned_window[1]}. Convert it "
            f'to one resolution and track it again. If the boxes are correct, pass `track_size="{size[0]}x{size[1]}"`.'
        )

    alternatives = [
        (scores[timing].cosines[best].mean(), timing.step, geometries[best])
        for timing in timings
        if (best := _find_better_geometry(scores[timing], stated, geometries, _MIN_SCORE_RATIO)) is not None
    ]
    if alternatives:
        _, step, geometry = max(alternatives)
        raise EdgeReidError(_describe_mismatch(boxes, geometry, geometries[0], step, stated_timing.step))
    return stated_timing


def _sample_frame_indices_by_motion(boxes: TrackFile) -> list[int]:
    """Returns frame indices with boxes, more densely where the boxes move."""
    indices, inverse, box_counts = np.unique(boxes.frames, return_inverse=True, return_counts=True)
    order = np.argsort(boxes.tracks, kind="stable")
    corners = boxes.corners[order]
    shifts = np.abs(np.diff(corners, axis=0)).mean(axis=1) / (corners[1:, 2] - corners[1:, 0])
    shifts = np.minimum(shifts, 1) * (np.diff(boxes.tracks[order]) == 0)
    motion = np.bincount(inverse[order][1:], shifts, len(indices)) / box_counts
    distance = np.cumsum(motion + 1e-6)
    positions = distance.searchsorted(np.linspace(0, distance[-1], _SAMPLE_COUNT))
    samples: list[int] = np.unique(indices[positions]).tolist()
    return samples


def _list_candidate_geometries(size: Size, track_size: Size | None, has_named_origin: bool) -> list[_Geometry]:
    """Returns the stated geometry, then its alternatives."""
    geometries = [_Geometry(track_size or size)]
    if track_size is None:
        widths = [*_WIDTHS, *(round(size[0] * factor) for factor in (1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4, 1, 1.5, 2))]
        for width in widths:
            geometries += [_Geometry((width, round(width * ratio))) for ratio in (size[1] / size[0], 1, 3 / 4, 9 / 16)]
            geometries.append(_Geometry((width, width), is_letterboxed=True))
        for scale in np.geomspace(1 / 5, 5, 81).tolist():
            geometries.append(_Geometry((round(size[0] * scale), round(size[1] * scale)), weight=_UNCOMMON_SIZE_WEIGHT))
    geometries = list(dict.fromkeys(geometry for geometry in geometries if min(geometry.size) > 0))
    if has_named_origin:
        return geometries
    return geometries + [geometry._replace(is_centered=True) for geometry in geometries]


def _get_largest_boxes(corners: Array) -> Array:
    return corners[np.argsort(_compute_areas(corners))[-_MAX_BOXES:]]


def _compute_areas(corners: Array) -> Array:
    areas: Array = np.maximum(corners[..., 2] - corners[..., 0], 0) * np.maximum(corners[..., 3] - corners[..., 1], 0)
    return areas


def _decompose_symmetric_difference(first: Array, second: Array) -> tuple[Array, Array]:
    """Returns rectangles [N, 4] and weights [N], whose weighted sum is the symmetric difference of two box sets."""
    starts, ends = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    overlaps = np.concatenate([starts, ends], axis=-1)[(ends > starts).all(axis=-1)]
    return np.vstack([first, second, overlaps]), np.repeat([1, -2], [len(first) + len(second), len(overlaps)])


def _compute_moved_area_fraction(first: Array, second: Array) -> float:
    rectangles, weights = _decompose_symmetric_difference(first, second)
    areas = _compute_areas(rectangles)
    return float(areas @ weights / areas[weights > 0].sum())


def _compute_centered_change_masks(frames: Array, pairs: Array) -> Array:
    """Returns each pair's mask of changed pixels [pairs, H, W], centered over the pairs and over the frame."""
    first, second = frames[pairs[:, 0]], frames[pairs[:, 1]]
    is_changed = np.maximum(first, second) - np.minimum(first, second) > _CHANGE_THRESHOLD
    changes: Array = (is_changed[..., 0] | is_changed[..., 1] | is_changed[..., 2]).astype(np.float32)
    changes -= changes.mean(axis=0)
    changes -= changes.mean(axis=(1, 2), keepdims=True)
    return changes


def _score_geometries(
    changes: Array, box_pairs: Sequence[tuple[Array, Array]], geometries: Sequence[_Geometry], size: Size
) -> _Scores:
    """Scores each pair's change mask against its boxes, under each geometry."""
    height, width = changes.shape[1:]
    track_sizes = np.array([geometry.size for geometry in geometries], float)
    is_letterboxed, is_centered = np.array([(g.is_letterboxed, g.is_centered) for g in geometries]).T
    extents = np.where(is_letterboxed[:, None], track_sizes * size / max(size), track_sizes)
    offsets, scales = (np.tile(v, 2)[:, None] for v in ((track_sizes - extents) / 2, (width, height) / extents))
    sums, areas = np.zeros((2, len(geometries), len(changes)))
    for index, (change, pair) in enumerate(zip(changes, box_pairs, strict=True)):
        integral = np.pad(change.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
        centered_pair = [corners - np.tile(corners[:, 2:] - corners[:, :2], 2) / 2 for corners in pair]
        for rows, (first, second) in ((~is_centered, pair), (is_centered, centered_pair)):
            rectangles, weights = _decompose_symmetric_difference(first, second)
            scaled = ((rectangles - offsets[rows]) * scales[rows]).round()
            left, top, right, bottom = np.moveaxis(np.clip(scaled, 0, [width, height] * 2).astype(int), -1, 0)
            box_sums = integral[bottom, right] - integral[bottom, left] - integral[top, right] + integral[top, left]
            box_areas = _compute_areas(scaled)
            sums[rows, index] = box_sums @ weights
            areas[rows, index] = np.maximum(box_areas @ weights, _MIN_MOVED_FRACTION * (box_areas @ (weights > 0)) + 1)
    return _Scores(sums / np.sqrt(areas * (np.square(changes).sum(axis=(1, 2)) + 1)), sums / areas)


def _is_stated_geometry_near_best(scores: _Scores) -> bool:
    means = scores.cosines.mean(axis=1)
    return bool(means[0] > _UNCOMMON_SIZE_WEIGHT * means.max())


def _find_better_geometry(
    scores: _Scores, stated: _Scores, geometries: Sequence[_Geometry], ratio: float
) -> int | None:
    """Returns the index of the best geometry, if it is clearly better than the first geometry of `stated`."""
    means = scores.cosines.mean(axis=1)
    best = int((means * [geometry.weight for geometry in geometries]).argmax())
    is_better = (
        means[best] > ratio * stated.cosines[0].mean()
        and (scores.cosines[best] > stated.cosines[0]).mean() >= _MIN_WIN_RATE
        and scores.coverages[best].mean() > max(_MIN_COVERAGE, ratio * stated.coverages[0].mean())
    )
    return best if is_better else None


def _describe_mismatch(boxes: TrackFile, geometry: _Geometry, stated: _Geometry, step: int, stated_step: int) -> str:
    width, height = geometry.size
    causes = []
    if geometry.is_letterboxed:
        causes.append(f"pixels of a letterboxed {width} x {height} image (convert them to the video's pixels)")
    elif geometry.size != stated.size:
        causes.append(f'pixels of a frame of about {width} x {height} (pass the exact `track_size="{width}x{height}"`)')
    if geometry.is_centered:
        causes.append("centers instead of top left corners (add the header frame,id,cx,cy,width,height)")
    if step != stated_step:
        causes.append(f"frame numbers that count one video frame in {step} (pass `frame_step={step}`)")
    return (
        f"The boxes in {boxes.path} do not follow the motion in the video. They seem to use {' and '.join(causes)}. "
        f'If they are correct, pass `track_size="{stated.size[0]}x{stated.size[1]}"` and `frame_step={stated_step}`, '
        "and name the columns in a header."
    )
