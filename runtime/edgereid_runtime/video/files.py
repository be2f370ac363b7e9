"""Decodes a video file, or a directory of videos or images, as one sequence of timestamped frames."""

import logging
import re
import statistics
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.video.packet_index import FrameSeeker, PacketIndex, grab_next_frame, read_packet_index

if TYPE_CHECKING:
    import cv2

log = logging.getLogger("edgereid.video")

MAX_FPS = 1000
_DEFAULT_FPS = 25.0
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
_VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".flv", ".wmv"),
    *(".asf", ".3gp", ".ogv", ".dav", ".mjpeg", ".mjpg", ".h264", ".264", ".h265", ".265", ".hevc"),
)
_PREFETCH_BYTES = 2**25  # of decoded frames per video, which cover a burst of model calls
_THUMBNAIL_PIXELS = 192 * 144
_REORDER_DEPTH = 32  # frames; with B-frames, a grab fails before the gap appears in the timestamps
_MAX_CORRUPT_GAP_S = 30.0  # a longer timestamp gap is a pause in the recording


class _Frame(NamedTuple):
    timestamp: float  # in seconds, or 0 if the container has none
    retrieve: "Callable[[], Pixels | None] | None"  # valid until the next frame is read; None for a corrupt frame


_MISSING_FRAME = _Frame(0.0, None)


@dataclass(frozen=True, eq=False)
class Video:
    """Describes a sequence of N frames.

    Attributes:
        path: The file or directory.
        files: The video files or images, in order.
        width: The frame width, in pixels.
        height: The frame height, in pixels.
        times: Each frame's seconds since the first frame, strictly increasing, [N].
        fps: The reciprocal of the median frame interval.
        segments: The videos that were concatenated into this one, if any.
        packet_timestamps: The container's timestamp of each frame, if decoded frames are to be numbered by them.
    """

    path: Path
    files: Sequence[Path]
    width: int
    height: int
    times: Array
    fps: float
    segments: Sequence["Video"] = ()
    packet_timestamps: "Array | None" = None
    _corrupt_indices: set[int] = field(default_factory=set, repr=False)  # those that have been logged

    def read_frames(self, is_needed: Callable[[int], bool]) -> Generator["Pixels | None", None, None]:
        """Yields every frame as BGR [H, W, 3], or as None if it is corrupt or `is_needed(index)` is false."""
        with (
            closing(self._iter_frames()) as frames,
            ThreadPoolExecutor(1, "edgereid-decode") as decoder,
        ):

            def decode_frame(index: int) -> "tuple[Pixels | None, bool]":
                """Returns the pixels, and whether the frame is corrupt."""
                if not (frame := next(frames, None)) or not frame.retrieve:
                    return None, True
                return frame.retrieve() if is_needed(index) else None, False

            depth = max(2, min(64, _PREFETCH_BYTES // (3 * self.width * self.height)))
            pending = deque(decoder.submit(decode_frame, index) for index in range(depth))
            corrupt_indices = []
            try:
                for index in range(len(self.times)):
                    pending.append(decoder.submit(decode_frame, index + depth))
                    pixels, is_corrupt = pending.popleft().result()
                    if is_corrupt:
                        corrupt_indices.append(index)
                    yield pixels
            finally:
                decoder.shutdown(cancel_futures=True)
                self._log_new_corrupt_frames(corrupt_indices)

    def _iter_frames(self) -> Generator[_Frame, None, None]:
        """Yields one frame for each of `times`, so that a damaged file cannot shift the files after it."""
        for segment in self.segments:
            yield from segment._iter_frames()
        if not self.segments:
            with closing(_iter_frames_from_files(self.files)) as decoded:
                timestamps = self.packet_timestamps
                frames = decoded if timestamps is None else _align_frames_to_packets(decoded, timestamps)
                yield from islice(chain(frames, repeat(_MISSING_FRAME)), len(self.times))

    def _log_new_corrupt_frames(self, indices: Iterable[int]) -> None:
        if new_indices := set(indices) - self._corrupt_indices:
            self._corrupt_indices.update(new_indices)
            log.info(
                f"Skipped {len(new_indices):,} of the {len(self.times):,} frames of {self.path}, which cannot be "
                f"decoded. The first is frame {min(new_indices) + 1}."
            )


def list_video_or_image_files(path: Path) -> list[Path]:
    """Returns a video file itself, or a directory's videos in name order, or its images if it has no videos.

    Hidden files and the annotated copies that `recognize` writes are skipped.

    Raises:
        EdgeReidError: There are none.
    """
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise EdgeReidError(f"There is no video file or directory at {path}.")
    files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
    files.sort(key=lambda file: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), file.name), file.name))
    videos = [file for file in files if is_video(file) and ".annotated." not in file.name]
    if not (selected := videos or [file for file in files if is_image(file)]):
        raise EdgeReidError(f"The directory {path} has no video files and no images.")
    return selected


def is_image(file: Path) -> bool:
    """Returns whether a file has the suffix of a still image."""
    return file.suffix.lower() in _IMAGE_SUFFIXES


def is_video(file: Path) -> bool:
    """Returns whether a file has the suffix of a video."""
    return file.suffix.lower() in _VIDEO_SUFFIXES


def estimate_frame_count(files: Sequence[Path]) -> int:
    """Returns the frame count in the files' headers, which many formats only estimate, or 0 if one has none."""
    import cv2  # deferred, so that the CLI starts without OpenCV

    if is_image(files[0]):
        return len(files)
    counts = []
    for file in files:
        with _open_capture(file) as capture:
            counts.append(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
    return sum(counts) if min(counts) > 0 else 0


def scan_video(
    path: Path,
    fps: float | None = None,
    sample_indices: Collection[int] = (),
    track_progress: Callable[[Iterable[Any], str, int | None], Iterable[Any]] = lambda frames, *_: frames,
    counts_dropped_frames: bool = True,
) -> tuple[Video, dict[int, Pixels]]:
    """Reads a video's timestamps, and returns it with a small BGR thumbnail of each frame in `sample_indices`.

    Of a file with a constant frame rate, it decodes only the ends and the samples. It decodes any other file in full.
    `fps` replaces the video's timestamps with evenly spaced ones. `track_progress(frames, description, total)` wraps
    the iteration over each file, as a progress bar does. A decoder may drop damaged frames without an error. Unless
    `counts_dropped_frames` is set, those get no index, as in a program that counts the frames that it reads.

    Raises:
        EdgeReidError: A file is missing or cannot be decoded, or the files of a directory differ in resolution.
    """
    import cv2

    files = list_video_or_image_files(path)
    thumbnails, videos = {}, list[Video]()
    first_index = 0
    for group in [files] if is_image(files[0]) else [[file] for file in files]:
        source = path if is_image(files[0]) else group[0]
        timestamps, size = [], None
        packet_index = None if is_image(files[0]) else _read_verified_packet_index(source)
        frames = _iter_frames_by_seeking(source, packet_index) if packet_index else _iter_frames_from_files(group)
        with closing(frames):
            for index, frame in enumerate(track_progress(frames, "Scanning", estimate_frame_count(group) or None)):
                timestamps.append(frame.timestamp)
                is_sample = first_index + index in sample_indices
                if frame.retrieve and (is_sample or size is None) and (pixels := frame.retrieve()) is not None:
                    size = size or (pixels.shape[1], pixels.shape[0])
                    if is_sample:
                        scale = min(1.0, (_THUMBNAIL_PIXELS / (size[0] * size[1])) ** 0.5)
                        thumbnail_size = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
                        thumbnail = cv2.resize(pixels, thumbnail_size, interpolation=cv2.INTER_AREA)
                        thumbnails[first_index + index] = np.asarray(thumbnail, np.uint8)
        if size is None:
            raise EdgeReidError(f"{source} is not a video that OpenCV can decode. Convert it to H.264 in an .mp4 file.")
        timing = _compute_frame_times_and_fps(source, np.array(timestamps), fps)
        packet_timestamps = packet_index.timestamps if packet_index and counts_dropped_frames else None
        videos.append(Video(source, group, *size, *timing, packet_timestamps=packet_timestamps))
        first_index += len(timestamps)
    return concatenate_videos(path, videos), thumbnails


def concatenate_videos(path: Path, videos: Sequence[Video]) -> Video:
    """Concatenates videos. Raises EdgeReidError if they differ in resolution."""
    first, times, start = videos[0], [], 0.0
    for video in videos:
        _check_same_resolution(video.path, (video.width, video.height), first.path, (first.width, first.height))
        times.append(start + video.times)
        start = times[-1][-1] + 1 / video.fps
    files = [file for video in videos for file in video.files]
    return Video(path, files, first.width, first.height, np.concatenate(times), first.fps, videos)


def format_opencv_path(path: Path) -> str:
    """Returns `path` as a string for OpenCV. Raises EdgeReidError for a non-UTF-8 path, which crashes OpenCV."""
    name = str(path.absolute())  # FFmpeg would parse a relative path such as 09:30.mp4 as a URL
    try:
        name.encode()
    except UnicodeEncodeError:
        raise EdgeReidError(f"OpenCV cannot open {name!r}, whose name is not UTF-8. Rename it.") from None
    return name


def _compute_frame_times_and_fps(path: Path, timestamps: Array, fps: float | None) -> tuple[Array, float]:
    """Returns strictly increasing times from 0, and the median frame rate."""
    intervals = np.diff(timestamps)
    is_valid = intervals > 0
    is_valid[1:] &= timestamps[1:-1] != 0  # 0 after the first frame is a missing timestamp
    if fps is None and is_valid.any():
        median_interval = float(np.median(intervals[is_valid]))
        # A small negative interval is jitter, and the next one compensates. A large one is a clock reset.
        is_jitter = (intervals > -1) & (intervals < 0) & (timestamps[1:] != 0)
        times = np.cumsum(np.r_[0, np.where(is_valid | is_jitter, intervals, median_interval)])
        minimum_times = np.arange(len(times)) / MAX_FPS
        return np.maximum.accumulate(times - minimum_times) + minimum_times, min(1 / median_interval, MAX_FPS)
    if fps is None and len(timestamps) > 1:
        log.info(f"{path} has no timestamps, so {_DEFAULT_FPS:.0f} fps is assumed. Set its rate with `fps=...`.")
    fps = fps or _DEFAULT_FPS
    return np.arange(len(timestamps)) / fps, fps


def _check_same_resolution(path: Path, size: tuple[int, int], first_path: Path, first_size: tuple[int, int]) -> None:
    if size != first_size:
        raise EdgeReidError(
            f"The resolution changes from {first_size[0]} x {first_size[1]} in {first_path} to {size[0]} x {size[1]} "
            f"in {path}. Put the files of each resolution in a separate directory."
        )


def _iter_frames_from_files(files: Sequence[Path]) -> Generator[_Frame, None, None]:
    if is_image(files[0]):
        yield from _iter_frames_from_images(files)
    else:
        for file in files:
            yield from _iter_frames_from_video(file)


def _iter_frames_from_images(files: Sequence[Path]) -> Iterator[_Frame]:
    import cv2
    from PIL import Image

    def read_image(file: Path) -> "Pixels | None":
        pixels = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_COLOR)
        return None if pixels is None else np.asarray(pixels, np.uint8)

    first = None
    for file in files:
        try:
            with Image.open(file) as image:  # reads only the header
                size = image.size
        except (OSError, Image.DecompressionBombError):
            yield _Frame(0.0, None)
            continue
        first = first or (file, size)
        _check_same_resolution(file, size, *first)
        yield _Frame(0.0, partial(read_image, file))


def _read_verified_packet_index(path: Path) -> PacketIndex | None:
    """Returns a video's packet index if the decoder reproduces its first two timestamps and its last one.

    They differ if the container has no presentation timestamps, or if the decoder discards packets at either end.
    """
    with _open_capture(path) as capture:
        if not (packet_index := read_packet_index(capture)):
            return None
    with _open_capture(path) as capture:
        seeker = FrameSeeker(capture, packet_index)
        return packet_index if all(map(seeker.grab_frame, (0, 1, len(packet_index.timestamps) - 1))) else None


def _iter_frames_by_seeking(path: Path, packet_index: PacketIndex) -> Generator[_Frame, None, None]:
    """Yields each frame, and decodes only what its `retrieve` needs."""
    with _open_capture(path) as capture:
        seeker = FrameSeeker(capture, packet_index)

        def seek_and_retrieve_pixels(index: int) -> "Pixels | None":
            return _retrieve_pixels(capture) if seeker.grab_frame(index) else None

        for index, timestamp in enumerate(packet_index.timestamps.tolist()):
            yield _Frame(timestamp, partial(seek_and_retrieve_pixels, index))


def _align_frames_to_packets(frames: Iterable[_Frame], timestamps: Array) -> Iterator[_Frame]:
    """Yields each decoded frame at the index of its packet, with placeholders for the packets that gave none."""
    boundaries, next_index = (timestamps[:-1] + timestamps[1:]) / 2, 0
    for frame in frames:
        if frame.retrieve and (index := int(boundaries.searchsorted(frame.timestamp))) >= next_index:
            yield from [*[_MISSING_FRAME] * (index - next_index), frame]
            next_index = index + 1


def _iter_frames_from_video(path: Path) -> Iterator[_Frame]:
    """Yields each frame, and a placeholder for each corrupt one, so that later frames keep their indices."""
    import cv2

    with _open_capture(path) as capture:
        header_fps = capture.get(cv2.CAP_PROP_FPS)
        intervals = deque([1 / (header_fps if 0 < header_fps <= MAX_FPS else _DEFAULT_FPS)], maxlen=25)
        previous, frames_since_failure = -intervals[0], _REORDER_DEPTH
        while (failure_count := grab_next_frame(capture)) is not None:
            frames_since_failure = 0 if failure_count else frames_since_failure + 1
            timestamp = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            gap = timestamp - previous
            if timestamp == previous == 0:
                yield from [_MISSING_FRAME] * failure_count
            elif frames_since_failure < _REORDER_DEPTH and 0 < gap < _MAX_CORRUPT_GAP_S:
                interval_count = round(gap / statistics.median(intervals))
                for step in range(1, interval_count):
                    yield _Frame(previous + gap * step / interval_count, None)
            elif frames_since_failure < _REORDER_DEPTH and timestamp > 0 and -_MAX_CORRUPT_GAP_S < gap < 0:
                continue  # a late frame, whose placeholder has been yielded
            elif gap > 0:
                intervals.append(gap)
            previous = timestamp
            yield _Frame(timestamp, partial(_retrieve_pixels, capture))


def _retrieve_pixels(capture: "cv2.VideoCapture") -> "Pixels | None":
    is_read, pixels = capture.retrieve()
    return np.asarray(pixels, np.uint8) if is_read else None


@contextmanager
def _open_capture(path: Path) -> Iterator["cv2.VideoCapture"]:
    import cv2

    capture = cv2.VideoCapture(format_opencv_path(path), cv2.CAP_FFMPEG)
    try:
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 ignores the rotation tag by default
        yield capture
    finally:
        capture.release()
