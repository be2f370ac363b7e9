"""Frame access in video files. Containers and timestamps are tested in tests/edgereid/recordings/test_inputs.py."""

import json
import subprocess
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.videos import run_ffmpeg, write_video

from edgereid_runtime.video import files, packet_index
from edgereid_runtime.video.files import scan_video


@pytest.fixture(scope="module")
def brightness_ramp_video_path(tmp_path_factory):
    """Twenty frames of 320 x 160, each 10 levels brighter than the one before."""
    frames = [np.full((160, 320, 3), 10 * index, np.uint8) for index in range(20)]
    return write_video(tmp_path_factory.mktemp("videos") / "09:30.avi", frames)


def test_read_frames_yields_requested_frames_and_none_for_skipped_indices(brightness_ramp_video_path, monkeypatch):
    monkeypatch.chdir(brightness_ramp_video_path.parent)
    frames = scan_video(Path(brightness_ramp_video_path.name))[0].read_frames(lambda index: index % 3 == 0)
    levels = [None if frame is None else round(frame.mean() / 10) for frame in frames]
    assert levels == [None if index % 3 else index for index in range(20)]


def test_closing_frame_iterator_stops_decoder_thread(brightness_ramp_video_path):
    frames = scan_video(brightness_ramp_video_path)[0].read_frames(lambda _: True)
    next(frames)
    assert any("decode" in thread.name for thread in threading.enumerate())
    frames.close()
    assert not any("decode" in thread.name for thread in threading.enumerate())


def decode_all_frames(path):
    """Returns the timestamps in seconds and the pixels that a plain OpenCV loop gives."""
    capture, timestamps, frames = cv2.VideoCapture(str(path)), [], []
    while (result := capture.read())[0]:
        timestamps.append(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
        frames.append(result[1])
    return np.array(timestamps), frames


@pytest.mark.parametrize(
    ("name", "copy_options"),
    [("copy.mp4", ()), ("copy.mkv", ()), ("copy.ts", ()), ("edit_list.mp4", ("-ss", 0.5))],
)
def test_scan_gives_same_times_and_samples_as_full_decoding(name, copy_options, tmp_path):
    source, path = tmp_path / "source.mp4", tmp_path / name
    run_ffmpeg("-f", "lavfi", "-i", "testsrc=s=96x64:r=25:d=8", "-c:v", "libx264", "-g", 30, "-bf", 3, source)
    run_ffmpeg(*copy_options, "-i", source, "-c", "copy", path)
    timestamps, frames = decode_all_frames(path)
    sample_indices = {0, 3, 4, 77, 90, 150, len(frames) - 1}
    video, thumbnails = scan_video(path, sample_indices=sample_indices)
    np.testing.assert_allclose(video.times, timestamps - timestamps[0], atol=1e-6)
    assert thumbnails.keys() == sample_indices
    for index, thumbnail in thumbnails.items():
        np.testing.assert_array_equal(thumbnail, frames[index])


def test_scan_of_constant_rate_video_decodes_few_frames(tmp_path, monkeypatch):
    run_ffmpeg("-f", "lavfi", "-i", "testsrc=s=96x64:r=25:d=20", "-c:v", "mpeg4", "-g", 10, path := tmp_path / "a.mp4")
    decoded_timestamps, grab_next_frame = [], packet_index.grab_next_frame

    def record_and_grab(capture):
        if capture.get(cv2.CAP_PROP_FORMAT) != -1:
            decoded_timestamps.append(capture.get(cv2.CAP_PROP_POS_MSEC))
        return grab_next_frame(capture)

    for module in (files, packet_index):
        monkeypatch.setattr(module, "grab_next_frame", record_and_grab)
    video, thumbnails = scan_video(path, sample_indices={200, 400})
    assert (len(video.times), list(thumbnails)) == (500, [200, 400])
    assert 0 < len(decoded_timestamps) < 50


@pytest.mark.parametrize(("codec", "packet_offset"), [("libx265", 5), ("libx264", 0)])
def test_damaged_packet_shifts_no_later_frame_or_file(tmp_path, codec, packet_offset):
    """The decoders drop or reorder frames without an error. The offset is from the third keyframe."""
    intact = tmp_path / "2.mp4"
    run_ffmpeg(
        "-f", "lavfi", "-i", "testsrc=s=160x120:r=25:d=6", "-c:v", codec, "-pix_fmt", "yuv420p", "-g", 25, intact
    )
    probe = ["ffprobe", "-v", "error", "-show_entries", "packet=pos,size,flags", "-of", "json", intact]
    packets = json.loads(subprocess.check_output(probe))["packets"]
    packet = packets[[index for index, packet in enumerate(packets) if "K" in packet["flags"]][2] + packet_offset]
    content, start, size = bytearray(intact.read_bytes()), int(packet["pos"]), int(packet["size"])
    content[start + 5 : start + size] = bytes(size - 5)
    (tmp_path / "1.mp4").write_bytes(content)
    expected = list(scan_video(intact)[0].read_frames(lambda _: True))
    video, _ = scan_video(tmp_path)
    frames = list(video.read_frames(lambda _: True))
    # Counted from the end: without a packet index, as on OpenCV 4.9, a dropped frame has no placeholder.
    np.testing.assert_allclose(video.times[-190:], np.arange(110, 300) / 25, atol=1e-6)
    np.testing.assert_array_equal(frames[-190:], expected[110:] + expected)
