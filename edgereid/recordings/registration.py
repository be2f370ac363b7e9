"""Identifies video files by their content, so that a gallery holds the visits of each only once."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import numpy as np

from edgereid.recordings.recording import Recording
from edgereid.recordings.replay import Replay
from edgereid_runtime.arrays import Array
from edgereid_runtime.gallery.gallery import Gallery, lock_repository
from edgereid_runtime.gallery.storage.recordings import RecordingRow
from edgereid_runtime.video.files import Video

_SAMPLE_COUNT, _SAMPLE_BYTES = 32, 2**15
_TIME_MARGIN_S = 1e-4  # less than any frame interval, and more than any rounding error
log = logging.getLogger(__name__)


def create_registered_replay(recordings: Sequence[Recording], start_time: float | None, gallery: Gallery) -> Replay:
    """Returns a replay whose visits replace those of any earlier run of the same videos in `gallery`.

    If `start_time` is None, a video that was processed before keeps its date.
    """
    rows = list(_iter_rows(recordings, Replay(recordings, 0).frame_times))  # relative to the start
    with lock_repository(gallery) as repository:
        previous_starts = repository.load_recording_start_times([row.id for row in rows])
        if repeated_rows := [row for row in rows if row.id in previous_starts]:
            previous_start_time = round(previous_starts[repeated_rows[0].id] - repeated_rows[0].start_time, 6)
            start_time = previous_start_time if start_time is None else start_time
            cameras = ", ".join(dict.fromkeys(row.camera for row in repeated_rows))
            log.info(
                f"The gallery already has this footage of {cameras}, dated "
                f"{datetime.fromtimestamp(previous_start_time):%Y-%m-%d %H:%M:%S}. It is counted only once."
            )
        replay = Replay(recordings, start_time)
        shift = replay.start_time
        repository.register_recordings(
            row._replace(start_time=row.start_time + shift, end_time=row.end_time + shift) for row in rows
        )
    return replay


def has_earlier_run(recordings: Sequence[Recording], gallery: Gallery) -> bool:
    """Returns whether `gallery` has visits of these videos, which `create_registered_replay` would delete."""
    ids = [row.id for row in _iter_rows(recordings, Replay(recordings, 0).frame_times)]
    with lock_repository(gallery) as repository:
        return bool(repository.load_recording_start_times(ids))


def _iter_rows(recordings: Sequence[Recording], frame_times: Mapping[str, Array]) -> Iterator[RecordingRow]:
    """Yields a row for each video file or directory of images. Copies within one run get distinct ids."""
    copy_counts: Counter[bytes] = Counter()
    for recording in recordings:
        times = frame_times[recording.camera]
        for segment in recording.video.segments or [recording.video]:
            fingerprint = _compute_fingerprint(segment)
            copy_counts[fingerprint] += 1
            recording_id = (int.from_bytes(fingerprint[:8], "big") + copy_counts[fingerprint]) % 2**63
            start, end = float(times[0]), float(times[len(segment.times) - 1])
            yield RecordingRow(recording_id, recording.camera, start - _TIME_MARGIN_S, end + _TIME_MARGIN_S)
            times = times[len(segment.times) :]


def _compute_fingerprint(video: Video) -> bytes:
    """Returns a hash of the file sizes and of evenly spaced samples of the content, which is fast for any size."""
    sizes = np.array([file.stat().st_size for file in video.files], "<i8")
    digest, ends = hashlib.sha256(sizes.tobytes()), np.cumsum(sizes)
    for position in (int(ends[-1]) * index // _SAMPLE_COUNT for index in range(_SAMPLE_COUNT)):
        file_index = int(ends.searchsorted(position, side="right"))
        with video.files[file_index].open("rb") as file:
            file.seek(position - int(ends[file_index] - sizes[file_index]))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
