"""Sampling of tracks and crops from videos and from saved crops."""

import numpy as np
import pytest
from PIL import Image
from support.videos import write_video_and_mot_tracks

from edgereid import EdgeReidError
from edgereid.adaptation import footage
from edgereid.data.lighting import simulate_infrared
from edgereid.data.synthetic import render_synthetic_tracklet
from edgereid.recordings.recording import open_recordings

(CROP,) = render_synthetic_tracklet(0, 1, np.random.default_rng(0))


def write_saved_track(directory, track_id, frame_numbers):
    (track_directory := directory / "person-1" / "camera-door" / f"track-{track_id}").mkdir(parents=True)
    for number in frame_numbers:
        Image.fromarray(CROP).save(track_directory / f"{number}.jpg")


def test_video_track_has_rgb_crops_times_and_lighting_of_each_crop(tmp_path):
    visits = [(1, CROP, 10, range(1, 21)), (1, simulate_infrared(CROP), 10, range(21, 41)), (2, CROP, 200, [30])]
    (track,) = footage.read_recording_tracks(open_recordings([write_video_and_mot_tracks(tmp_path / "a.avi", visits)]))
    assert (track.camera, track.start_time, track.end_time) == ("a", 0, pytest.approx(3.9))
    assert track.lightings == ["day"] * 8 + ["infrared"] * 8
    assert (
        np.abs(track.crops[0].astype(int) - CROP).mean()
        < 8
        < np.abs(track.crops[0].astype(int) - CROP[..., ::-1]).mean()
    )


def test_track_id_reused_after_long_gap_gives_two_tracks(tmp_path):
    visits = [(1, CROP, 10, range(1, 6)), (1, CROP, 200, range(21, 26))]
    recordings = open_recordings([write_video_and_mot_tracks(tmp_path / "a.avi", visits, fps=1)])
    assert [(track.start_time, track.end_time) for track in footage.read_recording_tracks(recordings)] == [
        (0, 4),
        (20, 24),
    ]


def test_long_footage_is_sampled_in_evenly_spaced_periods_including_quiet_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "MAX_TRACK_COUNT", 8)
    for second in [*range(20), 100, 101, 200, 201, 299, 300]:
        write_saved_track(tmp_path, 1000 - second, [25 * second, 25 * second + 5])
    assert [track.start_time for track in footage.read_saved_tracks(tmp_path)] == [0, 1, 100, 101, 200, 201, 299, 300]


def test_saved_crop_without_frame_number_is_refused(tmp_path):
    write_saved_track(tmp_path, 1, [1, "copy"])
    with pytest.raises(EdgeReidError, match=r"copy\.jpg must be named after its frame number"):
        footage.read_saved_tracks(tmp_path)
