"""Misinterpreted and correct track files, on real video."""

import functools
from pathlib import Path

import numpy as np
import pytest
from support.videos import read_people_csv, write_video

from edgereid import EdgeReidError
from edgereid.api import recognize
from edgereid.recordings.recording import open_recordings
from edgereid_runtime.video.files import scan_video

PETS_VIDEO = Path("/usr/share/doc/opencv-doc/examples/data/vtest.avi")


@pytest.fixture(scope="module", params=["pets", "one-by-one"])
def video_size_and_track_rows(request, get_real_data):
    """Returns a video, its size and its rows of frame, id, left, top, width, height."""
    if request.param == "one-by-one":
        video, size = get_real_data("videos") / "one-by-one.mp4", (768, 432)
        return video, size, np.loadtxt(video.with_suffix(".txt"), delimiter=",")[:, :6]
    if not PETS_VIDEO.is_file():
        pytest.skip("needs Debian's opencv-doc")
    return PETS_VIDEO, (768, 576), np.loadtxt(get_real_data("pets") / "bytetrack.txt", delimiter=",")[:, :6]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module", autouse=True)
def cached_video_scans():
    """Decodes each video once, and serves every later scan from that result."""
    scan_all_frames = functools.lru_cache(1)(lambda path, fps: scan_video(path, fps, range(10**6)))

    def scan_from_cache(path, fps, sample_indices, *_, **__):
        video, thumbnails = scan_all_frames(path, fps)
        return video, {index: thumbnails[index] for index in sample_indices if index in thumbnails}

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("edgereid.recordings.recording.scan_video", scan_from_cache)
        yield


def scale_boxes(rows, x, y):
    return rows * [1, 1, x, y, x, y]


def subsample_and_renumber_frames(rows, step, offset=0):
    kept = rows[(rows[:, 0] - 1) % step == offset]
    return np.column_stack([(kept[:, 0] - 1) // step + 1, kept[:, 1:]])


def convert_top_left_to_center(rows):
    return np.column_stack([rows[:, :2], rows[:, 2:4] + rows[:, 4:] / 2, rows[:, 4:]])


def halve_box_scale_in_second_half(rows):
    return np.where(rows[:, :1] > rows[-1, 0] / 2, scale_boxes(rows, 0.5, 0.5), rows)


MISMATCHES = {
    "416 x 416": (lambda rows, size: scale_boxes(rows, 416 / size[0], 416 / size[1]), 'track_size="416x416"'),
    "640 wide": (lambda rows, size: scale_boxes(rows, 640 / size[0], 640 / size[0]), 'track_size="640x(360|480)"'),
    "step 2": (lambda rows, _: subsample_and_renumber_frames(rows, 2), "frame_step=2"),
    "step 3": (lambda rows, _: subsample_and_renumber_frames(rows, 3, offset=2), "frame_step=3"),
    "centers": (lambda rows, _: convert_top_left_to_center(rows), "seem to use centers"),
    "resolution change": (lambda rows, _: halve_box_scale_in_second_half(rows), "resolution seems to change"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_track_and_video_mismatch_is_rejected_with_cause_before_any_write(
    name, video_size_and_track_rows, stored_model
):
    (video, size, rows), (transform, message) = video_size_and_track_rows, MISMATCHES[name]
    np.savetxt("tracks.txt", transform(rows, size))
    with pytest.raises(EdgeReidError, match=message):
        recognize(stored_model, [(video, "tracks.txt")], gallery="site.db")
    assert list(Path().iterdir()) == [Path("tracks.txt")]


@pytest.mark.parametrize("subset", ["all", "sparse", "left part", "one track"])
def test_correct_boxes_are_accepted(subset, video_size_and_track_rows):
    video, size, rows = video_size_and_track_rows
    masks = {
        "all": rows[:, 0] > 0,
        "sparse": rows[:, 0] % 15 == 0,
        "left part": rows[:, 2] + rows[:, 4] < 0.7 * size[0],
        "one track": rows[:, 1] == 1,
    }
    np.savetxt("tracks.txt", rows[masks[subset]])
    assert len(open_recordings([(video, Path("tracks.txt"))])[0].boxes.frames) == masks[subset].sum()


def test_track_size_and_frame_step_options_restore_original_boxes_and_timestamps(
    video_size_and_track_rows, stored_model
):
    video, size, rows = video_size_and_track_rows
    np.savetxt(
        "tracks.txt", scale_boxes(subsample_and_renumber_frames(rows, 3, offset=2), 416 / size[0], 416 / size[1])
    )
    recognize(stored_model, [(video, "tracks.txt")], track_size="416x416", frame_step=3, budget=1)
    columns = ("seconds", "track", "left", "top", "width", "height")
    actual = [[float(row[name]) for name in columns] for row in read_people_csv()]
    expected = sorted([(frame - 1) / 10, *box] for frame, *box in rows[rows[:, 0] % 3 == 0].tolist())
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_intermittent_box_of_stationary_person_is_not_matched_to_flickering_screen():
    frames = np.full((64, 240, 320, 3), 128, np.uint8)
    frames[:, 20:80, 200:240] = frames[:, 60:120, 50:80] = 30  # two stationary people
    frames[:, 120:240, 100:160] = np.random.default_rng(0).integers(256, size=(64, 1, 1, 3))  # the second, at scale 2
    rows = [[frame, 1, 200, 20, 40, 60] for frame in range(1, 65, 2)]
    np.savetxt("tracks.txt", rows + [[frame, 2, 50, 60, 30, 60] for frame in range(2, 65, 2)])
    assert open_recordings([(write_video("room.avi", frames), Path("tracks.txt"))])[0].frame_count == 64
