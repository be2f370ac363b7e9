"""Defines `edgereid.recognize`, which runs multi-camera re-ID on recorded videos."""

import os
import re
from contextlib import AbstractContextManager, ExitStack
from datetime import date, datetime
from pathlib import Path
from typing import Literal

from edgereid.api.arguments import StrPath, create_output_directory, validate_argument, validate_output_path
from edgereid.api.recording_inputs import (
    RecordingPaths,
    open_detectors,
    parse_recording_arguments,
    select_backend_for_job,
)
from edgereid.backup import move_file_to_backup
from edgereid.deploy.cached_exports import (
    DEFAULT_DETECTOR,
    DEFAULT_MODEL,
    get_or_export_cached_model,
)
from edgereid.recordings.annotation import get_annotated_video_path, write_annotated_video
from edgereid.recordings.crops import reject_nonempty_crops_directory, write_crop_dataset
from edgereid.recordings.detection import DetectionPass, detect_and_track_people
from edgereid.recordings.ground_truth import read_ground_truth
from edgereid.recordings.interpolation import interpolate_missing_boxes
from edgereid.recordings.people_csv import write_people_csv
from edgereid.recordings.recording import open_recordings
from edgereid.recordings.registration import create_registered_replay, has_earlier_run
from edgereid.recordings.replay import RECORDING_CONFIG
from edgereid.recordings.summary import (
    RecognitionResult,
    log_undecided_small_box_counts,
    score_assignments,
    summarize_identities,
)
from edgereid.reports.visit_report import write_visit_report
from edgereid_runtime.embedding.backend_selection import BackendName
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.gallery import Gallery
from edgereid_runtime.recognition.recognizer import Recognizer
from edgereid_runtime.system.extras import require_modules
from edgereid_runtime.system.files import atomic_write
from edgereid_runtime.system.termination import unwind_on_termination
from edgereid_runtime.video.files import format_opencv_path

_START_YEARS = range(1971, 2150)
_SHORT_JOB_BOX_COUNT = 10_000  # about 800 embedded crops, too few to amortize OpenVINO's compilation


def recognize(
    model: StrPath = DEFAULT_MODEL,
    recordings: RecordingPaths = (),
    output: StrPath = "people.csv",
    *,
    detector: StrPath | None = None,
    gallery: StrPath | None = None,
    annotate: StrPath | None = None,
    save_crops: StrPath | None = None,
    report: StrPath | None = None,
    truth: StrPath | None = None,
    start: datetime | str | None = None,
    fps: float | None = None,
    frame_step: int | None = None,
    track_size: tuple[int, int] | str | None = None,
    budget: int | None = None,
    forget_after: float | Literal["auto"] | None = "auto",
    keep_crops: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    backend: BackendName | None = None,
    threads: int | None = None,
    self_test: bool = True,
) -> RecognitionResult:
    """Assigns each person in recorded videos one id across tracks and cameras, using a `Recognizer`.

    Each video or directory is a camera, named after it. The cameras are processed concurrently from a common start
    time, 16 at a time. In a video without tracks, people are detected 5 times per second and tracked, and the boxes in
    between are interpolated. A model or detector that is given by name is downloaded and exported into the cache once.

    Args:
        model: A published model's name, an .onnx export, a .plan engine or a checkpoint. Only a checkpoint needs torch.
        recordings: Videos, or pairs of a video and its track file, whose lines are frame, id, left, top, width, height.
            The video may be a directory of consecutive videos or of images. The tracks may be a directory with a track
            file for each video, or with Ultralytics' label files.
        output: The .csv file to write, with a row for each box.
        detector: For videos without tracks: a published detector's name, a YOLOX or Ultralytics ONNX file, an export or
            an engine. By default, "yolox-nano".
        gallery: A gallery's file or `postgresql://` URL, whose people are matched and which stores new identities and
            visits. A video's visits replace those of its earlier runs. By default, nothing is stored.
        annotate: A directory in which to write a copy of each video with the boxes and ids drawn in.
        save_crops: A new or empty directory in which to write the crops as a pseudo-labeled dataset, with contact
            sheets for review.
        report: An .html file in which to write visitor counts, dwell times, flows and timelines. With `gallery`, it
            covers all of the gallery's visits on the dates of the recordings.
        truth: A ground-truth CSV file with the columns track and person, and camera if there are several.
        start: The date of the first frame, as a datetime or ISO 8601 text, in local time unless it has an offset. By
            default, the last frame (or a track file's last box) is dated at the time of the call, unless `gallery` has
            a date for the video.
        fps: The frame rate, which replaces the videos' timestamps. By default, 25 for a video without timestamps.
        frame_step: N, if the tracker processed every Nth frame and numbered those consecutively. In a video without
            tracks, people are detected in every Nth frame.
        track_size: The frame size that the track files refer to, as (width, height) or "WxH". By default, the video's.
        budget: The maximum number of crops to embed per update of all cameras. By default, no limit.
        forget_after: The TTL of unnamed identities, in seconds since they were last seen. None disables expiry.
            "auto" is 24 hours, or an identity's stored TTL if that is longer.
        keep_crops: Whether `gallery` also stores crops of its people.
        overwrite: Whether to replace an existing output file instead of keeping a numbered backup.
        device: "cpu", "cuda" or "cuda:N". By default an engine runs on the first GPU, and other models on the CPU.
        backend: The CPU backend for an .onnx file, "onnxruntime" or "openvino". By default, the faster for the job.
        threads: The number of CPU threads for inference. By default, one per core.
        self_test: Whether to verify at load time that the model reproduces the outputs that were stored at export.

    Returns:
        The identities, the output files and, with `truth`, the metrics.

    Raises:
        EdgeReidError: A file or the gallery cannot be read or written, or tracks do not fit their video.
        CheckError: The model fails its self-test, or outputs a NaN or infinite value.
    """
    validate_argument("budget", budget, int, ge=1)
    validate_argument("forget_after", None if forget_after == "auto" else forget_after, float, gt=0)
    start_time = None if start is None else _parse_start_to_unix_time(start)
    if keep_crops and gallery is None:
        raise EdgeReidError("`keep_crops=True` needs `gallery=...`. For a directory of crops, pass `save_crops=...`.")
    require_modules()
    pairs, size = parse_recording_arguments(recordings, detector, fps, frame_step, track_size)
    inputs = [*(path for pair in pairs for path in pair), None if truth is None else Path(truth)]
    output_paths = {".csv": Path(output)} | ({} if report is None else {".html": Path(report)})
    for suffix, path in output_paths.items():
        # The gallery need not exist yet. The strings are compared, since an OSError would show a URL's password.
        if gallery is not None and os.path.realpath(gallery) == os.path.realpath(path):
            raise EdgeReidError(f"{path} is also the gallery. Choose a different output path.")
        validate_output_path(path, suffix, *inputs)
    if save_crops is not None:
        reject_nonempty_crops_directory(Path(save_crops))
    opened_recordings = open_recordings(pairs, fps=fps, frame_step=frame_step, track_size=size)
    annotated_paths = (
        []
        if annotate is None
        else [get_annotated_video_path(Path(annotate), recording.camera) for recording in opened_recordings]
    )
    for video in annotated_paths:
        validate_output_path(video, ".mp4", *inputs)
        format_opencv_path(video)  # rejects a non-UTF-8 path before any work

    model_path = get_or_export_cached_model(model)
    # A video without tracks is assumed to have one box per frame.
    estimated_box_count = sum(len(recording.boxes.frames) or recording.frame_count for recording in opened_recordings)
    model_backend = backend or select_backend_for_job(model_path, estimated_box_count < _SHORT_JOB_BOX_COUNT)
    with ExitStack() as stack:
        embedder = stack.enter_context(
            Embedder(model_path, device=device, backend=model_backend, threads=threads, self_test=self_test)
        )
        # An unwritable directory is rejected before recognition runs and modifies the gallery.
        for path in output_paths.values():
            create_output_directory(path.parent)
        for directory in (annotate, save_crops):
            if directory is not None:
                create_output_directory(Path(directory), 0o700)
        keep_crops |= gallery is None and report is not None  # in memory, for the timelines
        opened_gallery = stack.enter_context(Gallery(gallery, embedder, keep_crops=keep_crops))
        detector_options = {"device": device, "backend": backend, "threads": threads, "self_test": self_test}
        detectors = open_detectors(opened_recordings, detector or DEFAULT_DETECTOR, frame_step, detector_options, stack)
        # Detection runs first if its failure must leave the gallery unchanged, or if `truth` needs all tracks.
        if detectors and (truth is not None or has_earlier_run(opened_recordings, opened_gallery)):
            opened_recordings = [
                detect_and_track_people(recording, detectors.pop(recording.camera), frame_step)
                if recording.camera in detectors
                else recording
                for recording in opened_recordings
            ]
        ground_truth = None if truth is None else read_ground_truth(Path(truth), opened_recordings)
        detections = {
            recording.camera: DetectionPass(recording, detectors[recording.camera], frame_step)
            for recording in opened_recordings
            if recording.camera in detectors
        }
        replay = create_registered_replay(opened_recordings, start_time, opened_gallery)
        with Recognizer(
            embedder,
            opened_gallery,
            on_event=replay.event_log.handle_event,
            budget=budget,
            forget_after=forget_after,
            keep_crops=keep_crops,
            config=RECORDING_CONFIG,
        ) as recognizer:
            assignments = [
                item if item.recording.has_track_file else interpolate_missing_boxes(item)
                for item in replay.run(recognizer, detections)
            ]
            names = replay.event_log.get_names()
        if report is not None:
            end_time = max((times[-1] for times in replay.frame_times.values()), default=replay.start_time)
            since, until = date.fromtimestamp(replay.start_time), date.fromtimestamp(end_time)
            with _open_atomic_write_with_backup(Path(report), overwrite) as temporary_path:
                write_visit_report(temporary_path, opened_gallery, since, until)

    with _open_atomic_write_with_backup(Path(output), overwrite) as temporary_path:
        write_people_csv(temporary_path, assignments, names)
    for video, camera_assignments in zip(annotated_paths, assignments, strict=False):
        with _open_atomic_write_with_backup(video, overwrite) as temporary_path:
            write_annotated_video(temporary_path, camera_assignments, names)
    with unwind_on_termination():
        crop_count = 0 if save_crops is None else write_crop_dataset(Path(save_crops), assignments, names)

    log_undecided_small_box_counts(assignments)
    people = summarize_identities(assignments, names)
    box_count = sum(len(camera_assignments.final) for camera_assignments in assignments)
    final, live = score_assignments(assignments, ground_truth) if ground_truth else (None, None)
    return RecognitionResult(
        path=Path(output),
        people=people,
        boxes=box_count,
        undecided_boxes=box_count - sum(person.boxes for person in people),
        annotated=annotated_paths,
        crops=crop_count,
        final=final,
        live=live,
    )


def _parse_start_to_unix_time(start: datetime | str) -> float:
    """Returns `start` as a Unix time."""
    try:
        # Python 3.10 does not parse the suffix Z.
        date = start if isinstance(start, datetime) else datetime.fromisoformat(re.sub("Z$", "+00:00", start))
    except (TypeError, ValueError):
        date = None
    if date is None or date.year not in _START_YEARS:
        raise EdgeReidError(
            f"`start=...` cannot be {start!r}. Expected an ISO 8601 date from {_START_YEARS[0]} to {_START_YEARS[-1]}, "
            "such as 2026-05-17T09:30:00."
        )
    return date.timestamp()


def _open_atomic_write_with_backup(path: Path, overwrite: bool) -> AbstractContextManager[Path]:
    """Returns an atomic write of `path` that backs up an existing file, unless `overwrite` is set."""
    return atomic_write(path, private=True, before_replace=lambda: None if overwrite else move_file_to_backup(path))
