"""Replays recordings through a `Recognizer`, and assigns an identity to each box."""

import heapq
import math
import time
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from edgereid.progress import track_progress
from edgereid.recordings.detection import DetectionPass
from edgereid.recordings.final_ids import UNDECIDED, EventLog
from edgereid.recordings.recording import Recording, TrackedVideoFrame
from edgereid_runtime.arrays import Array
from edgereid_runtime.recognition.config import RecognizerConfig
from edgereid_runtime.recognition.recognizer import Recognizer

RECORDING_CONFIG = RecognizerConfig(clustering_window=math.inf)
MAX_CONCURRENT_VIDEOS = 16  # each holds a decoder and prefetched frames
_BLANK_FRAME = np.zeros((1, 1, 3), np.uint8)
_NO_BOXES = np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0)  # corners, track ids and scores


@dataclass(frozen=True)
class BoxAssignments:
    """Holds the identity ids of a recording's N boxes. A box without an identity has `UNDECIDED`.

    Attributes:
        recording: The recording, whose boxes are in the same order.
        live: The id that `update` returned for each box, without later merges, [N].
        final: The id of each box after global clustering, [N].
        is_consistent: Whether the track ended without a later ID switch, and the live id is the final id or none, [N].
    """

    recording: Recording
    live: Array
    final: Array
    is_consistent: Array


class _Frame(NamedTuple):
    time: float
    camera: str
    tracked: TrackedVideoFrame
    is_last: bool  # of its camera


class Replay:
    """Replays recordings concurrently from a common start time. The recognizer's `on_event` must feed `event_log`.

    Videos run in batches of `MAX_CONCURRENT_VIDEOS`, and a batch starts when the previous one has ended. `start_time`
    is the Unix time of the first frame. By default, the end of the recordings is dated at the current time.
    """

    def __init__(self, recordings: Sequence[Recording], start_time: float | None = None) -> None:
        self._recordings = {recording.camera: recording for recording in recordings}
        self._batches = [
            recordings[first : first + MAX_CONCURRENT_VIDEOS]
            for first in range(0, len(recordings), MAX_CONCURRENT_VIDEOS)
        ]
        durations = [max(recording.duration_seconds for recording in batch) for batch in self._batches]
        self.start_time = start = time.time() - sum(durations) if start_time is None else start_time
        self.frame_times: dict[str, Array] = {}
        for batch, duration in zip(self._batches, durations, strict=True):
            # Rounded, so that simultaneous frames of different cameras compare equal and share an update.
            self.frame_times |= {recording.camera: start + recording.video.times.round(4) for recording in batch}
            start += duration
        self._live_ids = {recording.camera: array("q") for recording in recordings}
        self.event_log = EventLog()

    def run(
        self, recognizer: Recognizer, detections: Mapping[str, DetectionPass] | None = None
    ) -> list[BoxAssignments]:
        """Replays each recording up to its last box, and returns the assignments in the order of the recordings.

        A camera in `detections` takes its frames and boxes from that pass.
        """
        detections = detections or {}
        for batch in self._batches:
            self._replay_concurrent_recordings(recognizer, batch, detections)
        recognizer.recluster()
        return [
            self._build_assignments(detections[camera].build_recording() if camera in detections else recording)
            for camera, recording in self._recordings.items()
        ]

    def _replay_concurrent_recordings(
        self, recognizer: Recognizer, recordings: Sequence[Recording], detections: Mapping[str, DetectionPass]
    ) -> None:
        with ExitStack() as stack:
            streams, frame_count = [], 0
            for recording in recordings:
                source = detections.get(recording.camera, recording)
                tracked_frames = stack.enter_context(closing(source.iter_tracked_frames()))
                streams.append(self._iter_frames(recording.camera, tracked_frames, source.frame_step))
                frame_count += recording.frame_count // source.frame_step
            get_time = attrgetter("time")
            frames = track_progress(heapq.merge(*streams, key=get_time), "Recognizing", frame_count)
            for timestamp, group in groupby(stack.enter_context(closing(frames)), get_time):
                simultaneous_frames = list(group)
                self._update_recognizer(recognizer, simultaneous_frames, timestamp)
                for frame in simultaneous_frames:
                    if frame.is_last:
                        recognizer.camera(frame.camera).close()

    def _iter_frames(
        self, camera: str, tracked_frames: Iterator[TrackedVideoFrame], frame_step: int
    ) -> Iterator[_Frame]:
        """Yields `tracked_frames`, and between them every `frame_step`th frame without boxes, to age the tracks."""
        times, next_index = self.frame_times[camera], 0
        for tracked, next_tracked in pairwise(chain(tracked_frames, [None])):
            assert tracked
            for index in range(next_index, tracked.frame_index, frame_step):
                yield _Frame(float(times[index]), camera, TrackedVideoFrame(index, None, *_NO_BOXES), is_last=False)
            yield _Frame(float(times[tracked.frame_index]), camera, tracked, is_last=next_tracked is None)
            next_index = tracked.frame_index + frame_step

    def _update_recognizer(self, recognizer: Recognizer, frames: Sequence[_Frame], timestamp: float) -> None:
        inputs = {
            camera: (_BLANK_FRAME, *_NO_BOXES) if pixels is None else (pixels, corners, tracks, scores)
            for _, camera, (_, pixels, corners, tracks, scores), _ in frames
        }
        people = recognizer.update(inputs, color="bgr", time=timestamp)
        for frame in frames:
            frame_people = people[frame.camera] or [None] * len(frame.tracked.tracks)  # a corrupt frame has no results
            self._live_ids[frame.camera].extend(person.id if person else UNDECIDED for person in frame_people)

    def _build_assignments(self, recording: Recording) -> BoxAssignments:
        camera, boxes, live = recording.camera, recording.boxes, np.array(self._live_ids[recording.camera], np.int64)
        if not len(live):
            return BoxAssignments(recording, live, live, live > 0)
        final, precedes_id_switch = self.event_log.compute_final_ids(
            camera, boxes.tracks, self.frame_times[camera][boxes.frames], live
        )
        live_ids, inverse_indices = np.unique(live, return_inverse=True)
        resolved = np.array([self.event_log.resolve_id(value) for value in live_ids.tolist()])[inverse_indices]
        is_consistent = (final != UNDECIDED) & ~precedes_id_switch & ((resolved == final) | (live == UNDECIDED))
        return BoxAssignments(recording, live, final, is_consistent)
