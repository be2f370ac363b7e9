"""Invariants of the recognizer under arbitrary crops, boxes and timestamps."""

import json
import math
import sqlite3
from contextlib import closing

import msgspec
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.recognizer_harness import HEIGHT, RecognizerHarness

from edgereid_runtime.matching.statistics import DomainStatistics

TTL_S = 20
PLAIN_CLIP = {
    "camera": "door",
    "tracks": {},
    "frame_filter": "none",
    "box_filter": "none",
    "interval": 1,
    "timestamp_error": 0,
    "closes_camera": False,
}
FRAME_FILTERS = {
    "none": lambda frame, rng: frame,
    "dim": lambda frame, rng: frame // 4,
    "dark": lambda frame, rng: (frame * 0.06 + rng.normal(0, 2, frame.shape)).clip(0, 255).astype(np.uint8),
    "inverted": lambda frame, rng: 255 - frame,
    "noise": lambda frame, rng: rng.integers(0, 256, frame.shape, np.uint8),
    "flat": lambda frame, rng: np.full_like(frame, 200),
    "gray": lambda frame, rng: frame[..., 0],
}
BOX_FILTERS = {
    "none": lambda boxes, rng: boxes,
    "jitter": lambda boxes, rng: boxes + rng.normal(0, 3, boxes.shape),
    "small": lambda boxes, rng: boxes - [0, 0, 0, HEIGHT - 16],
    "clipped": lambda boxes, rng: boxes - [0, 14, 0, 14],
    "nan": lambda boxes, rng: boxes * np.nan,
}
clips = st.fixed_dictionaries(
    {
        "camera": st.sampled_from(["door", "hall"]),
        "tracks": st.dictionaries(
            st.integers(0, 3), st.tuples(st.integers(0, 6), st.sampled_from([0, 0.1, 1, 2, 3])), max_size=4
        ),
        "frame_count": st.integers(1, 24),
        "frame_filter": st.sampled_from(["none"] * 4 + [*FRAME_FILTERS]),
        "box_filter": st.sampled_from(["none"] * 4 + [*BOX_FILTERS]),
        "interval": st.sampled_from([0, 0.04, 0.1, 1, 7]),
        "timestamp_error": st.sampled_from([0, 0, 15, -15, 1e5, -1e5, 1e9]),  # of the clip's middle frame
        "closes_camera": st.booleans(),
    }
)


def assert_statistics_in_range(recognizer):
    model = recognizer._pipeline.cache.score_model
    for key, domain in model._domains.items():
        normalization = domain.get_normalization()
        assert 0 < normalization.impostor_distance <= 1
        assert -0.1 <= normalization.impostor_mean < 1
        assert 0 < normalization.impostor_std <= 1.5
        assert 0 <= normalization.separability <= 1
        assert np.linalg.norm(normalization.center) <= 1.001
        assert 0.3 <= model.estimate_genuine_mean(key, key) <= 0.75
        # Decoding checks the range of every stored value.
        msgspec.json.decode(msgspec.json.encode(domain.statistics), type=DomainStatistics)


@pytest.mark.slow
@settings(max_examples=120)
@example(  # an id that is still returned during a verification, and whose track then ends
    [
        PLAIN_CLIP | {"tracks": {0: (0, 0.1), 1: (0, 0), 2: (0, 0)}, "frame_count": 18, "box_filter": "clipped"},
        PLAIN_CLIP | {"tracks": {0: (0, 0), 1: (0, 0), 2: (0, 0)}, "frame_count": 12, "interval": 7},
        PLAIN_CLIP | {"frame_count": 13},
    ],
    0,
    None,
)
@given(st.lists(clips, min_size=3, max_size=14), st.sampled_from([0, 1.5, 10]), st.sampled_from([None, 2]))
def test_statistics_stay_in_range_ids_are_unique_and_none_expires_early_for_any_input(clips, shift, budget):
    last_seen, expired_ids = {}, set()  # by the true time, without `timestamp_error`
    with RecognizerHarness(shift=shift, budget=budget, forget_after=TTL_S) as harness:
        recognizer, rng, now = harness.recognizer, harness.rng, 0.0
        for clip in clips:
            camera = recognizer.camera(clip["camera"])
            for index in range(clip["frame_count"]):
                now += clip["interval"]
                frame, boxes, track_ids = harness.render_frame(clip["tracks"])
                frame = FRAME_FILTERS[clip["frame_filter"]](frame, rng)
                boxes = BOX_FILTERS[clip["box_filter"]](np.reshape(boxes, (-1, 4)), rng)
                error = clip["timestamp_error"] * (0 < index == clip["frame_count"] // 2 < clip["frame_count"] - 1)
                event_count = len(harness.events)
                people = camera.update(frame, boxes, track_ids, color="rgb", time=now + error)
                ids = [person.id for person in people if person]
                assert len(ids) == len(set(ids))
                assert expired_ids.isdisjoint(ids)
                if clip["box_filter"] != "nan":
                    last_seen |= dict.fromkeys(ids, now)
                for event in harness.events[event_count:]:
                    if event.kind == "merge":
                        expired_ids.add(event.previous_id)
                assert_statistics_in_range(recognizer)
            if clip["closes_camera"]:
                camera.close()
            for identity_id in last_seen.keys() - expired_ids:
                if recognizer.gallery.resolve(identity_id) is None:
                    assert now - last_seen[identity_id] >= TTL_S - 1e-6
                    expired_ids.add(identity_id)
    arrival_ids = [event.person.id for event in harness.events if event.kind == "arrival"]
    assert len(arrival_ids) == len(set(arrival_ids))


@pytest.mark.parametrize(
    "statistics",
    [
        {"strangers": [0, 0, 0], "same_track": [60, 0.85, 0.01]},
        {"strangers": [400, 2.12, 0.01]},
        {"strangers": [-1, 0.5, -3]},
        {"strangers": [9, math.nan, 0]},
    ],
)
def test_out_of_range_stored_statistics_are_discarded(tmp_path, statistics):
    with RecognizerHarness(path := tmp_path / "people.db"):
        pass
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("INSERT INTO cameras VALUES ('door', ?)", [json.dumps({"day": statistics}).encode()])
    with RecognizerHarness(path) as harness:
        assert [harness.identify_tracks_and_close_camera({0: label})[0] for label in range(6)] == [1, 2, 3, 4, 5, 6]
