"""Runtime tests for the emulated Orin with all cores online, in addition to those of released files."""

import numpy as np
import pytest

from edgereid import Embedder
from edgereid_runtime.arrays import compute_row_cosines


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_int8_export_from_another_machine_passes_self_test_and_embeds_tracks(get_export, frame_and_boxes, target):
    embedder, (frame, boxes) = Embedder(get_export("int8", target), threads=2), frame_and_boxes
    tracks = embedder.tracks()
    for step in range(2):
        tracked = tracks.update(np.roll(frame, -64 * step, axis=1), boxes[:1], [1], color="rgb").vectors
    assert compute_row_cosines(tracked, embedder.embed([[frame[:, :64], frame[:, 64:128]]], color="rgb")) > 0.9999
