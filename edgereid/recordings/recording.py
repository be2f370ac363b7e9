"""Pairs each video with its tracks, validates the pair, and derives the camera name."""

from collections import Counter
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgereid.progress import track_progress
from edgereid.recordings.alignment import (
    Size,
    check_alignment_and_select_timing,
    list_alignment_frame_indices,
    list_candidate_timings,
)
from edgereid.recordings.tables import is_binary_file
from edgereid.recordings.track_file import FORMAT, NoBoxesError, TrackFile, read_track_file
from edgereid.recordings.ultralytics_labels import find_label_files, read_label_files
from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.repository import normalize_and_validate_name
from edgereid_runtime.video.files import (
    Video,
    concatenate_videos,
    estimate_frame_count,
    is_image,
    is_video,
    list_video_or_image_files,
    scan_video,
)

_MAX_OUTSIDE_FRACTION = 0.1  # of the boxes; a tracker follows a few people beyond the frame's edge
_MIN_PLAUSIBILITY_MARGIN = 0.25  # in the fraction of plausible boxes, between two interpretations of the columns
_MIN_CONTINUATION_IOU = 0.3  # between a track's boxes on both sides of a file boundary
_TRACK_SUFFIXES = (".txt", ".csv", ".tsv")


class TrackedVideoFrame(NamedTuple):
    """Holds a frame's BGR pixels, which are None if it is corrupt, and its boxes as `TrackFile` describes them."""

    frame_index: int  # from 0
    pixels: "Pixels | None"
    corners: Array
    tracks: Array
    scores: Array


@dataclass(frozen=True, eq=False)
class Recording:
    """Holds one camera's video and a tracker's boxes, in the video's pixels and frame indices.

    Without a track file, `boxes` is empty until a `DetectionPass` fills it.
    """

    camera: str
    video: Video
    boxes: TrackFile
    frame_step: int = 1
    has_track_file: bool = True

    @property
    def frame_count(self) -> int:
        """The number of frames up to and including the last one with a box, or of all frames if none has a box."""
        return int(self.boxes.frames[-1]) + 1 if len(self.boxes.frames) else len(self.video.times)

    @property
    def duration_seconds(self) -> float:
        """The duration of those frames, in seconds."""
        return float(self.video.times[self.frame_count - 1] + 1 / self.video.fps)

    def iter_selected_frames(
        self, indices: Collection[int], description: str
    ) -> Generator[tuple[int, Pixels], None, None]:
        """Yields each of `indices` with its BGR pixels, unless it is corrupt. `description` labels the progress."""
        frame_count = max(indices, default=-1) + 1
        with closing(self.video.read_frames(indices.__contains__)) as frames:
            for index, pixels in enumerate(track_progress(islice(frames, frame_count), description, frame_count)):
                if pixels is not None:
                    yield index, pixels

    def iter_tracked_frames(self) -> Generator[TrackedVideoFrame, None, None]:
        """Decodes the video up to its last box, and yields the frames that have boxes."""
        if not (indices := set(self.boxes.frames.tolist())):
            return
        with closing(self.video.read_frames(indices.__contains__)) as frames:
            for index, pixels in enumerate(islice(frames, self.frame_count)):
                if index in indices:
                    rows, boxes = self.boxes.get_frame_rows(index), self.boxes
                    yield TrackedVideoFrame(index, pixels, boxes.corners[rows], boxes.tracks[rows], boxes.scores[rows])


def open_recordings(
    pairs: Sequence[tuple[Path, Path | None]],
    *,
    fps: float | None = None,
    frame_step: int | None = None,
    track_size: Size | None = None,
) -> list[Recording]:
    """Opens pairs of a video and its tracks, each a file or a directory. The options are those of `recognize`.

    The tracks are None for a video in which people are still to be detected.

    Raises:
        EdgeReidError: A file cannot be read, a video is given twice, or tracks do not fit their video.
    """
    recordings = []
    for camera, (video_path, tracks_path) in zip(
        derive_camera_names([video for video, _ in pairs]), pairs, strict=True
    ):
        if tracks_path is None:
            _list_video_files(video_path)
            video, _ = scan_video(video_path, fps, track_progress=track_progress)
            no_rows = np.zeros(0, np.int64)
            no_boxes = TrackFile.from_video_boxes(video_path, no_rows, no_rows, np.zeros((0, 4)), np.zeros(0))
            recordings.append(Recording(camera, video, no_boxes, has_track_file=False))
            continue
        segments = [
            (scan_video(path, fps, track_progress=track_progress)[0], None)
            if boxes is None
            else _align_boxes_to_video(path, boxes, fps, frame_step, track_size)
            for path, boxes in _read_video_segments_with_boxes(video_path, tracks_path)
        ]
        video = concatenate_videos(video_path, [video for video, _ in segments])
        recordings.append(Recording(camera, video, _concatenate_segment_tracks(tracks_path, segments), frame_step or 1))
    return recordings


def pair_videos_with_tracks(paths: Sequence[Path]) -> list[tuple[Path, Path | None]]:
    """Splits paths of the form VIDEO [TRACKS] VIDEO [TRACKS] ... into pairs, with None for absent tracks."""
    pairs: list[tuple[Path, Path | None]] = []
    for path in paths:
        if pairs and pairs[-1][1] is None and _is_tracks_of_video(path, pairs[-1][0]):
            pairs[-1] = pairs[-1][0], path
        else:
            pairs.append((path, None))
    return pairs


def has_track_suffix(path: Path) -> bool:
    """Returns whether a path has the suffix of a track file."""
    return path.suffix.lower() in _TRACK_SUFFIXES


def _is_tracks_of_video(path: Path, video_path: Path) -> bool:
    """Returns whether `path` is the track file or directory of the video before it, instead of another video."""
    if not path.is_dir():
        is_text = has_track_suffix(path) or not (path.is_file() and is_binary_file(path))
        return is_text and not (is_video(path) or is_image(path))
    if not any(is_video(file) or is_image(file) for file in path.iterdir()):
        return True
    # A directory may hold both videos and tracks.
    groups = _group_files_by_frame_numbering(video_path) if video_path.exists() else {}
    return any(_find_track_file(path, video) or find_label_files(path, files) for video, files in groups.items())


def derive_camera_names(videos: Sequence[Path]) -> list[str]:
    """Returns each video's shortest unique camera name: its stem, extended by parent directories or the suffix."""
    candidates_by_video = [_list_candidate_names(video) for video in videos]
    # Names become file names, in which some systems ignore case.
    name_counts = Counter(
        name for candidates in candidates_by_video for name in {name.casefold() for name in candidates}
    )
    names = []
    for video, candidates in zip(videos, candidates_by_video, strict=True):
        unique_names = [name for name in candidates if name_counts[name.casefold()] == 1]
        if not unique_names:
            raise EdgeReidError(f"{video} is given twice. Give each video once.")
        names.append(unique_names[0])
    return names


def _list_candidate_names(video: Path) -> list[str]:
    """Returns the candidate camera names for a video, in order of preference."""
    path = video.resolve() if video.name in ("", "..") else Path(video.parent.resolve(), video.name)
    directories = path.parent.parts[1:]
    base_names = [path.name] if path.is_dir() else [path.stem, path.name]
    names = [
        "-".join([*directories[start:], base_name])
        for base_name in base_names
        for start in range(len(directories), -1, -1)
    ]
    # Camera names must be printable, and normalized as the gallery stores them, since events use that form.
    return [
        normalize_and_validate_name("".join(letter if letter.isprintable() else "_" for letter in name))
        for name in names
    ]


def _list_video_files(video_path: Path) -> list[Path]:
    """Returns the files of a video, and refuses a track file."""
    files = list_video_or_image_files(video_path)
    if has_track_suffix(files[0]):
        raise EdgeReidError(
            f"{video_path} is given as a video, but is a text file. Put each video before its track file."
        )
    return files


def _group_files_by_frame_numbering(video_path: Path) -> dict[Path, list[Path]]:
    """Maps each part of a video that has its own frame numbers to its files."""
    files = _list_video_files(video_path)
    return {video_path: files} if is_image(files[0]) else {file: [file] for file in files}


def _find_track_file(directory: Path, video_path: Path) -> Path | None:
    candidates = (directory / f"{video_path.stem}{suffix}" for suffix in _TRACK_SUFFIXES)
    return next((file for file in candidates if file.is_file()), None)


def _read_video_segments_with_boxes(video_path: Path, tracks_path: Path) -> list[tuple[Path, TrackFile | None]]:
    """Returns each part of a video that has its own frame numbers, with its boxes, or None if it has none."""
    groups = _group_files_by_frame_numbering(video_path)
    if not tracks_path.is_dir():
        return [(video_path, read_track_file(tracks_path))]
    label_files = {path: find_label_files(tracks_path, group) for path, group in groups.items()}
    segments: list[tuple[Path, TrackFile | None]] = []
    for path in groups:
        track_file = _find_track_file(tracks_path, path)
        if track_file is None and not any(label_files.values()):
            raise EdgeReidError(
                f"{tracks_path} has no tracks for {path}. Expected {path.stem}.txt, which may be empty, or "
                "Ultralytics' label files, which are named after the video or the images."
            )
        try:
            boxes = read_track_file(track_file) if track_file else read_label_files(tracks_path, label_files[path])
        except NoBoxesError:
            if len(groups) == 1:
                raise
            boxes = None
        segments.append((path, boxes))
    if not any(boxes for _, boxes in segments):
        raise NoBoxesError(f"{tracks_path} has no boxes with a track id for the videos in {video_path}.")
    return segments


def _align_boxes_to_video(
    path: Path, boxes: TrackFile, fps: float | None, frame_step: int | None, track_size: Size | None
) -> tuple[Video, TrackFile]:
    """Scans a video, checks that the boxes fit it, and converts them to its pixels and frame indices."""
    timings = list_candidate_timings(boxes, frame_step, estimate_frame_count(list_video_or_image_files(path)))
    sample_indices = list_alignment_frame_indices(boxes, timings)
    video, thumbnails = scan_video(path, fps, sample_indices, track_progress, counts_dropped_frames=False)
    size, frame_count, last_index = (video.width, video.height), len(video.times), int(boxes.frames[-1])
    if timings[0].step * last_index >= frame_count:
        detail = f" at `frame_step={frame_step}`" if frame_step else ""
        raise EdgeReidError(
            f"{boxes.path} has boxes up to frame {boxes.frame_numbers[-1]}{detail}, and only {frame_count} frames of "
            f"{path} can be read. The tracks belong to another video, or this one is truncated."
        )
    if boxes.is_normalized:
        boxes, track_size = replace(boxes, corners=boxes.corners * (size * 2), is_normalized=False), size
    _reject_normalized_or_corner_boxes(boxes, track_size or size)
    timings = [timing for timing in timings if timing.step * last_index + timing.offset < frame_count]
    step, offset = check_alignment_and_select_timing(boxes, thumbnails, timings, size, track_size)
    corners = boxes.corners * np.tile(np.divide(size, track_size or size), 2)
    outside_fraction = ((corners[:, :2] >= size) | (corners[:, 2:] <= 0)).any(axis=1).mean()
    if outside_fraction > _MAX_OUTSIDE_FRACTION:
        raise EdgeReidError(
            f"{outside_fraction:.0%} of the boxes in {boxes.path} lie outside the {video.width} x {video.height} "
            f"frames of {path}. The tracks belong to another video, or use another resolution: pass `track_size=...`."
        )
    return video, replace(boxes, frames=step * boxes.frames + offset, corners=corners)


def _concatenate_segment_tracks(path: Path, segments: Sequence[tuple[Video, TrackFile | None]]) -> TrackFile:
    """Concatenates the boxes of consecutive videos, and numbers the frames through all of them from 1.

    A tracker that restarts on each file reuses its ids. In the file with index k, a reused id gets k times a power of
    ten added, unless its box continues that id's box at the end of the previous file.
    """
    parts = [boxes for _, boxes in segments if boxes]
    if len(segments) == 1:
        return parts[0]
    id_stride = 10 ** len(str(2 * max(int(np.abs(boxes.tracks).max()) for boxes in parts)))
    frames, tracks, first_index = [], [], 0
    used_ids: set[int] = set()
    final_boxes: dict[int, tuple[int, Array]] = {}  # in the previous file's last second: id -> joined id, corners
    for file_index, (video, boxes) in enumerate(segments):
        previous_boxes, final_boxes = final_boxes, {}
        if boxes:
            ids, first_rows, inverse = np.unique(boxes.tracks, return_index=True, return_inverse=True)
            joined_ids = np.where(np.isin(ids, list(used_ids)), ids + file_index * id_stride, ids)
            for index, (track_id, row) in enumerate(zip(ids.tolist(), first_rows, strict=True)):
                if track_id in previous_boxes and boxes.frames[row] < video.fps:
                    previous_id, corners = previous_boxes[track_id]
                    if _compute_iou(corners, boxes.corners[row]) >= _MIN_CONTINUATION_IOU:
                        joined_ids[index] = previous_id
            used_ids.update(ids.tolist())
            frames.append(boxes.frames + first_index)
            tracks.append(joined_ids[inverse])
            for row in np.flatnonzero(boxes.frames >= len(video.times) - video.fps).tolist():
                final_boxes[int(boxes.tracks[row])] = int(tracks[-1][row]), boxes.corners[row]
        first_index += len(video.times)
    indices, all_corners = np.concatenate(frames), np.concatenate([boxes.corners for boxes in parts])
    scores = np.concatenate([boxes.scores for boxes in parts])
    return TrackFile.from_video_boxes(path, indices, np.concatenate(tracks), all_corners, scores)


def _compute_iou(first: Array, second: Array) -> float:
    intersection = np.clip(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0, None).prod()
    return float(intersection / ((first[2:] - first[:2]).prod() + (second[2:] - second[:2]).prod() - intersection))


def _reject_normalized_or_corner_boxes(boxes: TrackFile, size: Size) -> None:
    """Raises EdgeReidError if the boxes look normalized, or like corners instead of sizes."""
    starts, sizes, frame = boxes.corners[:, :2], boxes.corners[:, 2:] - boxes.corners[:, :2], np.array(size)
    if sizes.max() < 1.5 < max(size):
        raise EdgeReidError(f"The boxes in {boxes.path} are normalized to [0, 1]. Write them in pixels, as {FORMAT}.")
    could_be_corners = (sizes > starts).all(axis=1).mean() > 0.99
    if (
        could_be_corners
        and _compute_plausible_box_fraction(starts, sizes - starts, frame)
        > _compute_plausible_box_fraction(starts, sizes, frame) + _MIN_PLAUSIBILITY_MARGIN
    ):
        raise EdgeReidError(
            f"The boxes in {boxes.path} look like corners. Add the header frame,id,x1,y1,x2,y2, or write {FORMAT}."
        )


def _compute_plausible_box_fraction(starts: Array, sizes: Array, frame: Array) -> float:
    """Returns the fraction of boxes whose center is in the frame and whose width is at most 1.5 times the height."""
    is_in_frame = (starts + sizes / 2 < frame).all(axis=1)
    return float((is_in_frame & (sizes[:, 0] <= 1.5 * sizes[:, 1])).mean())
