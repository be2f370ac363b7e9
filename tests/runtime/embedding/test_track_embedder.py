import gc
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgereid import EdgeReidError, Embedder
from edgereid_runtime.arrays import compute_row_cosines

INVALID_BOXES = [[50, 0, 10, 90], [5, 5, 5, 90], [900, 0, 990, 90], [np.nan, 0, 50, 90], [0, 0, np.inf, 90]]


@pytest.fixture(scope="module")
def embedder(stored_model):
    """The tiny stored model, since these tests do not depend on accuracy."""
    return Embedder(stored_model, threads=1)


def test_embed_boxes_matches_embed_on_crops(sequence_or_image_embedder, frame_and_boxes):
    frame, boxes = frame_and_boxes
    crops = [[frame[:, int(x1) : int(x2)]] for x1, _, x2, _ in boxes]
    result = sequence_or_image_embedder.embed_boxes(frame[..., ::-1], np.tile(boxes, (3, 1)), color="bgr")
    np.testing.assert_allclose(result.vectors, sequence_or_image_embedder.embed(crops * 3, color="rgb"), atol=1e-5)
    assert result.valid.all()


def test_invalid_box_gets_zero_row_and_partly_outside_box_is_clipped(embedder, frame_and_boxes):
    frame, boxes = frame_and_boxes
    result = embedder.embed_boxes(frame, [*INVALID_BOXES, [-30, -1e30, 64, 500], boxes[0]], color="rgb")
    assert result.valid.tolist() == [False] * 5 + [True] * 2
    assert not result.vectors[:5].any()
    np.testing.assert_allclose(result.vectors[5], result.vectors[6], atol=1e-6)


@pytest.mark.parametrize("boxes", [[], np.empty((0, 4)), np.empty((0, 6))])
def test_frame_without_boxes_gives_empty_result(embedder, frame_and_boxes, boxes):
    shape = (0, embedder.manifest.embedding_width)
    assert embedder.embed_boxes(frame_and_boxes[0], boxes, color="rgb").vectors.shape == shape
    assert embedder.tracks().update(frame_and_boxes[0], boxes, [], color="rgb").vectors.shape == shape


@pytest.mark.parametrize(
    ("boxes", "ids", "message"),
    [
        ([[0, 0, 9, 9, 0.9]], [1], r"\[N, 4\]"),
        ([0, 0, 9, 9], [1], r"\[N, 4\]"),
        ([[0, 0, 9, 9], [1]], [1, 2], r"\[N, 4\]"),
        (np.zeros((3000, 4)), range(3000), "2048"),
        ([[0, 0, 9, 9]] * 2, [7], "each box needs one"),
        ([[0, 0, 9, 9]], np.array([[7]]), "flat list"),
        ([[0, 0, 9, 9]], [np.array([7, 8])], "flat list"),
    ],
)
def test_invalid_boxes_or_ids_raise_descriptive_error(embedder, frame_and_boxes, boxes, ids, message):
    with pytest.raises(EdgeReidError, match=message):
        embedder.tracks().update(frame_and_boxes[0], boxes, ids, color="rgb")


@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), every=st.integers(1, 3), max_age=st.integers(0, 3))
def test_track_embedding_matches_embed_on_latest_frames(
    sequence_or_image_embedder, frame_and_boxes, seed, every, max_age
):
    frame, boxes = frame_and_boxes
    rng, tracks = np.random.default_rng(seed), sequence_or_image_embedder.tracks(every=every, max_age=max_age)
    crops_by_track, missed_updates = defaultdict(list), defaultdict(int)
    for _ in range(20):
        ids = [track for track in rng.permutation(4).tolist() if rng.random() < (0.95, 0.8, 0.5, 0.2)[track]]
        crop_indices = rng.integers(-1, 8, len(ids))  # -1 selects an invalid box
        given_boxes = [
            boxes[t] if i >= 0 else INVALID_BOXES[rng.integers(5)] for t, i in zip(ids, crop_indices, strict=True)
        ]
        current_frame = frame.copy()
        for track, box in zip(ids, crop_indices, strict=True):
            current_frame[:, 64 * track : 64 * track + 64] = frame[:, 64 * (box % 8) : 64 * (box % 8) + 64]
        result = tracks.update(current_frame, given_boxes, ids, color="rgb")

        for track in range(4):
            missed_updates[track] = 0 if track in ids else missed_updates[track] + 1
            if missed_updates[track] > max_age:
                crops_by_track[track].clear()
        for row, (track, box) in enumerate(zip(ids, crop_indices, strict=True)):
            if box < 0:
                assert not result.valid[row]
                assert not result.vectors[row].any()
                continue
            crops_by_track[track].append(frame[:, 64 * box : 64 * box + 64])
            latest = crops_by_track[track][::every][-8:]
            assert result.frames[row] == len(latest)
            assert (
                compute_row_cosines(result.vectors[row], sequence_or_image_embedder.embed([latest], color="rgb")[0])
                > 0.9999
            )


@pytest.mark.parametrize(("name", "value"), [("every", 0), ("max_age", -1)])
def test_invalid_track_option_error_includes_name_and_value(embedder, name, value):
    with pytest.raises(EdgeReidError, match=f"`{name}` must be .*, got {value}"):
        embedder.tracks(**{name: value})


def test_track_count_can_exceed_max_batch(embedder, frame_and_boxes):
    frame, boxes = frame_and_boxes
    tracks, many_boxes = embedder.tracks(), np.tile(boxes, (3, 1))
    tracks.update(frame, many_boxes, range(24), color="rgb")
    vectors = tracks.update(np.roll(frame, 64, axis=1), many_boxes, range(24), color="rgb").vectors
    np.testing.assert_allclose(vectors[16:], vectors[:8], atol=1e-5)


def test_frames_are_encoded_once_at_given_stride(stored_model, frame_and_boxes):
    embedder, batch_sizes = Embedder(stored_model), []
    run = embedder.backend.run
    embedder.backend.run = lambda inputs: batch_sizes.append(len(inputs["frames"])) or run(inputs)
    tracks = embedder.tracks(every=2)
    for _ in range(12):
        tracks.update(frame_and_boxes[0], frame_and_boxes[1][:3], "abc", color="rgb")
    assert batch_sizes == [3] * 6


def test_memory_is_constant_with_unbounded_track_ids(embedder, frame_and_boxes):
    tracks, (frame, boxes) = embedder.tracks(), frame_and_boxes
    tracemalloc.start()
    for step in range(700):
        tracks.update(frame, boxes[:1], [step // 3], color="rgb")
        if step == 100:
            gc.collect()  # empties the interpreter's free lists, which count as traced memory
            warm_bytes = tracemalloc.get_traced_memory()[0]
    gc.collect()
    growth_bytes = tracemalloc.get_traced_memory()[0] - warm_bytes
    tracemalloc.stop()
    assert len(tracks) <= 12
    assert growth_bytes < 40_000  # 600 leaked tokens would hold 57,600 bytes of data alone
