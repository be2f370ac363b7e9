"""Defines `edgereid.adapt`, which fits a model to a site's cameras without labels."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from edgereid.adaptation.config import AdaptationConfig
from edgereid.adaptation.footage import (
    Track,
    check_footage_duration,
    is_saved_crops_directory,
    read_recording_tracks,
    read_saved_tracks,
)
from edgereid.api.arguments import StrPath, create_output_directory, validate_argument, validate_output_path
from edgereid.api.recording_inputs import RecordingPaths, open_detectors, parse_recording_arguments
from edgereid.backup import move_file_to_backup
from edgereid.deploy.cached_exports import DEFAULT_DETECTOR, DEFAULT_MODEL
from edgereid.recordings.detection import detect_and_track_people
from edgereid.recordings.recording import Recording, open_recordings
from edgereid.results import AdaptationResult
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.extras import require_modules


def adapt(
    recordings: RecordingPaths,
    output: StrPath = "site.pt",
    *,
    start_from: StrPath = DEFAULT_MODEL,
    detector: StrPath | None = None,
    fps: float | None = None,
    frame_step: int | None = None,
    track_size: tuple[int, int] | str | None = None,
    steps: int = AdaptationConfig.step_count,
    seed: int = 0,
    overwrite: bool = False,
) -> AdaptationResult:
    """Fine-tunes a model on a site's own footage, without labels, and saves it as an HCSTNET checkpoint.

    It clusters the tracks into people, trains on the clusters, and compares the result with `start_from` on tracks
    that it held out. It uses a GPU if there is one. Requires the `train` extra.

    Args:
        recordings: Simultaneous recordings, one for each camera, as for `recognize`. Or a list of one directory that
            `recognize` wrote for `save_crops`.
        output: The checkpoint to write.
        start_from: The source model: "intel-0287", or an edgereid, torchreid, BoxMOT or fast-reid checkpoint.
        detector: As for `recognize`.
        fps: As for `recognize`.
        frame_step: As for `recognize`.
        track_size: As for `recognize`.
        steps: The number of training steps.
        seed: The seed of the held-out set and the batches.
        overwrite: Whether to replace an existing checkpoint. By default it is kept as a numbered backup.

    Returns:
        The checkpoint's path, and the scores of the self-check.

    Raises:
        EdgeReidError: A file cannot be read or written, or tracks do not fit their video.
        CheckError: There is too little footage, or the adapted model is no better. Nothing is written.
    """
    validate_argument("steps", steps, int, ge=1)
    validate_argument("seed", seed, int, ge=0, lt=2**32)
    pairs, size = parse_recording_arguments(recordings, detector, fps, frame_step, track_size)
    crop_directories = [video for video, _ in pairs if is_saved_crops_directory(video)]
    if crop_directories and (pairs != [(crop_directories[0], None)] or detector or fps or frame_step):
        raise EdgeReidError(f"{crop_directories[0]} holds saved crops. Pass it without other inputs or video options.")
    validate_output_path(output := Path(output), ".pt", Path(start_from))
    require_modules("torch")
    from edgereid.adaptation.run import run_adaptation
    from edgereid.models.checkpoint import write_checkpoint
    from edgereid.training.pretrained_init import load_pretrained_init

    pretrained = load_pretrained_init(os.fspath(start_from))
    create_output_directory(output.parent)
    if crop_directories:
        tracks = read_saved_tracks(crop_directories[0])
    else:
        opened_recordings = open_recordings(pairs, fps=fps, frame_step=frame_step, track_size=size)
        check_footage_duration(opened_recordings)
        tracks = _detect_and_read_tracks(opened_recordings, detector or DEFAULT_DETECTOR, frame_step)
    config = AdaptationConfig(step_count=int(steps), seed=int(seed))
    checkpoint, identity_count, check = run_adaptation(tracks, pretrained, config)
    write_checkpoint(output, checkpoint, lambda: None if overwrite else move_file_to_backup(output), private=True)
    return AdaptationResult(output, len(tracks), identity_count, check.source_map, check.adapted_map)


def _detect_and_read_tracks(recordings: Sequence[Recording], detector: StrPath, frame_step: int | None) -> list[Track]:
    with ExitStack() as stack:
        detectors = open_detectors(recordings, detector, frame_step, {"backend": None}, stack)
        tracked_recordings = [
            recording
            if recording.has_track_file
            else detect_and_track_people(recording, detectors[recording.camera], frame_step)
            for recording in recordings
        ]
    return read_recording_tracks(tracked_recordings)
