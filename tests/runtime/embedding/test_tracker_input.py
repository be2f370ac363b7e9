"""Ids, boxes and frames as real trackers and detectors give them."""

import cv2
import numpy as np
import pytest
from PIL import Image

from edgereid import EdgeReidError, Embedder
from edgereid_runtime.arrays import compute_row_cosines


@pytest.fixture(scope="module")
def embedder(stored_model):
    """The tiny stored model, since these tests do not depend on accuracy."""
    return Embedder(stored_model, threads=1)


@pytest.mark.parametrize("untracked", [-1, -1.0, None, float("nan"), np.float32("nan")])
@pytest.mark.parametrize("count", [1, 2])
def test_untracked_box_gets_single_frame_embedding(embedder, frame_and_boxes, untracked, count):
    tracks, (frame, boxes) = embedder.tracks(), frame_and_boxes
    for step in range(9):
        current_frame = np.roll(frame, 64 * step, axis=1)
        result = tracks.update(current_frame, boxes[: count + 1], [7] + [untracked] * count, color="rgb")
    assert (result.frames.tolist(), len(tracks)) == ([8] + [1] * count, 1)
    single_frame = embedder.embed_boxes(current_frame, boxes[1 : count + 1], color="rgb")
    np.testing.assert_allclose(result.vectors[1:], single_frame.vectors, atol=1e-5)


def test_second_box_with_duplicate_track_id_is_treated_as_untracked(embedder, frame_and_boxes):
    tracks, (frame, boxes) = embedder.tracks(), frame_and_boxes
    for _ in range(3):
        result = tracks.update(frame, boxes[:3], np.array([7, 7, 8]), color="rgb")
    assert result.frames.tolist() == [3, 1, 3]


def test_all_boxes_are_untracked_without_track_ids(embedder, frame_and_boxes):
    tracks, (frame, boxes) = embedder.tracks(), frame_and_boxes
    for count in (0, 3, 3):
        assert tracks.update(frame, boxes[:count], None, color="rgb").frames.tolist() == [1] * count


@pytest.mark.parametrize("missed", [0, 5, 29])
def test_track_id_reused_at_distant_box_resets_window(embedder, frame_and_boxes, missed):
    tracks, (frame, boxes) = embedder.tracks(), frame_and_boxes
    for count in [1] * 8 + [0] * missed:
        tracks.update(frame, boxes[:count], [5] * count, color="rgb")
    result = tracks.update(frame, boxes[7:], [5], color="rgb")
    assert result.frames == [1]
    np.testing.assert_allclose(result.vectors, embedder.embed_boxes(frame, boxes[7:], color="rgb").vectors, atol=1e-5)


@pytest.mark.parametrize(("speed", "occluded_steps"), [(0, range(9, 30)), (20, range(9, 30)), (150, [])])
def test_static_occluded_or_fast_track_keeps_its_window(embedder, frame_and_boxes, speed, occluded_steps):
    tracks, wide_frame = embedder.tracks(), np.tile(frame_and_boxes[0], (1, 10, 1))
    for step in range(31):
        boxes = [] if step in occluded_steps else [[speed * step, 0, speed * step + 64, 128]]
        result = tracks.update(wide_frame, boxes, [1] * len(boxes), color="rgb")
    assert result.frames == [8]


@pytest.mark.parametrize(("height", "missed"), [(700, 0), (400, 25)])
def test_tall_box_jumping_500_pixels_resets_track(embedder, height, missed):
    tracks, frame, box = embedder.tracks(), np.full((720, 900), 99, np.uint8), np.array([[0, 0, 0.4 * height, height]])
    for count in [1] * 2 + [0] * missed:
        tracks.update(frame, box[:count], [5] * count)
    assert tracks.update(frame, box + np.array([500, 0, 500, 0]), [5]).frames == [1]


def test_ground_truth_pets_tracks_are_never_reset(embedder, get_real_data):
    rows = np.loadtxt(get_real_data("pets") / "tracks.txt", delimiter=",", usecols=range(6))
    tracks, frame, max_window = embedder.tracks(every=50), np.full((576, 768), 128, np.uint8), {}
    for number in range(1, 796):
        frame_rows = rows[rows[:, 0] == number]
        result = tracks.update(
            frame, np.hstack([frame_rows[:, 2:4], frame_rows[:, 2:4] + frame_rows[:, 4:]]), frame_rows[:, 1]
        )
        for track, frames in zip(frame_rows[result.valid, 1], result.frames[result.valid], strict=True):
            assert frames >= max_window.get(track, 0)
            max_window[track] = frames
    assert len(max_window) == 19


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda boxes: boxes / [512, 128, 512, 128], "from 0 to 1"),
        (lambda boxes: np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), "x, y, width, height"),
    ],
)
def test_normalized_and_xywh_boxes_are_rejected(embedder, frame_and_boxes, convert, message, count):
    frame, boxes = frame_and_boxes[0], convert(frame_and_boxes[1][-count:])
    with pytest.raises(EdgeReidError, match=message):
        embedder.embed_boxes(frame, boxes, color="rgb")
    with pytest.raises(EdgeReidError, match=message):
        embedder.tracks().update(frame, boxes, range(count), color="rgb")


@pytest.mark.parametrize(
    "box",
    [
        [0, 0, 2, 2],
        [90, 40, 92, 42],
        [-990, 0, 10, 128],
        [500, 110, 600, 330],
        [0, 0, 0, 0],
        [60, 9, 58, 120],
        [0, 0, 1, 1],
        [300, 60, 90, 100],
    ],
)
def test_tiny_inverted_or_mostly_outside_box_is_invalid(embedder, frame_and_boxes, box):
    assert not embedder.embed_boxes(frame_and_boxes[0], [box], color="rgb").valid.any()


@pytest.mark.parametrize("color", ["rgb", "bgr"])
def test_alpha_channel_is_ignored(embedder, frame_and_boxes, color):
    frame, boxes = frame_and_boxes
    actual, expected = (
        embedder.embed_boxes(image, boxes, color=color) for image in (np.dstack([frame, frame[..., 0]]), frame)
    )
    np.testing.assert_array_equal(actual.vectors, expected.vectors)


def test_torch_boxes_with_gradients_are_accepted(embedder, frame_and_boxes):
    torch, (frame, boxes) = pytest.importorskip("torch"), frame_and_boxes
    tensor = torch.tensor(boxes, requires_grad=True)
    for torch_boxes in (tensor, list(tensor)):
        actual = embedder.tracks().update(frame, torch_boxes, torch.arange(8), color="rgb")
        np.testing.assert_allclose(actual.vectors, embedder.embed_boxes(frame, boxes, color="rgb").vectors, atol=1e-5)


def test_color_pil_image_with_bgr_is_rejected(embedder, frame_and_boxes):
    image = Image.fromarray(frame_and_boxes[0])
    with pytest.raises(EdgeReidError, match="PIL image is RGB"):
        embedder.embed([[image]], color="bgr")
    with pytest.raises(EdgeReidError, match="PIL image is RGB"):
        embedder.embed_boxes(image, frame_and_boxes[1], color="bgr")
    assert len(embedder.embed([[image.convert("L")]], color="bgr")) == 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("level", [0, 65535])
@pytest.mark.parametrize(("side", "cosine"), [(1, 0.9999), (3, 0.98)])  # a cluster destroys information
def test_embedding_of_16_bit_crop_is_robust_to_stuck_pixels(embedder, crops, tmp_path, level, channels, side, cosine):
    intensities = crops[0][..., :channels].astype(np.uint16) * 4 + 7000
    cv2.imwrite(str(tmp_path / "clean.png"), intensities)
    intensities[40 : 40 + side, 30 : 30 + side] = level
    cv2.imwrite(str(tmp_path / "stuck.png"), intensities)
    assert compute_row_cosines(*embedder.embed([[tmp_path / "clean.png"], [tmp_path / "stuck.png"]])) > cosine
