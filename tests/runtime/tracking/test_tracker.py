"""Association and track lifecycle, on simulated detections, and the Kalman filter against its matrix form."""

import numpy as np
import pytest

from edgereid_runtime.tracking import kalman_filter
from edgereid_runtime.tracking.tracker import Tracker

WALKING_SPEED = 85  # pixels per second: 1.45 m/s for a person 100 pixels high


def create_box(left, top=50.0):
    return [left, top, left + 35, top + 100]


def update_tracker(tracker, time, boxes, scores=None):
    """Returns each box's confirmed track id, or None."""
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    tracked = tracker.update(boxes, np.array(scores or [0.9] * len(boxes)), time).select_confirmed()
    ids_by_box = dict(zip(map(tuple, tracked.boxes.tolist()), tracked.track_ids.tolist(), strict=True))
    return [ids_by_box.get(tuple(box)) for box in boxes.tolist()]


@pytest.mark.parametrize("rate", [2, 3, 5, 30])
@pytest.mark.parametrize("scale", [0.3, 8])
def test_crossing_people_keep_their_ids_at_any_rate_and_resolution(rate, scale):
    tracker, rng = Tracker(), np.random.default_rng(0)
    for time in np.arange(0, 6, 1 / rate):
        boxes = np.array([create_box(WALKING_SPEED * time), create_box(530 - WALKING_SPEED * time, top=60)])
        assert update_tracker(tracker, time, scale * (boxes + rng.normal(0, 1.5, (2, 4)))) == [1, 2]


def test_irregular_intervals_do_not_break_track():
    tracker = Tracker()
    for time in np.cumsum([0, 0.2, 0.04, 0.9, 0.04, 0.04, 1.3, 0.2]):
        assert update_tracker(tracker, time, [create_box(WALKING_SPEED * time)]) == [1]


@pytest.mark.parametrize("rate", [2, 30])
@pytest.mark.parametrize(("occlusion_seconds", "keeps_id"), [(1, True), (2.5, False)])
def test_lost_track_timeout_is_in_seconds(rate, occlusion_seconds, keeps_id):
    tracker = Tracker()
    for time in np.arange(0, 6, 1 / rate):
        is_occluded = 2 < time <= 2 + occlusion_seconds
        track_ids = update_tracker(tracker, time, [] if is_occluded else [create_box(WALKING_SPEED * time)])
    assert track_ids == [1 if keeps_id else 2]


def test_low_score_continues_track_but_starts_none():
    tracker = Tracker()
    update_tracker(tracker, 0, [create_box(0)])
    for time in np.arange(0.2, 5, 0.2):
        assert update_tracker(tracker, time, [create_box(300), create_box(0)], [0.4, 0.2]) == [None, 1]


def test_single_false_detection_is_never_confirmed():
    tracker = Tracker()
    update_tracker(tracker, 0, [])
    assert update_tracker(tracker, 0.2, [create_box(0)]) == [None]
    update_tracker(tracker, 0.4, [])
    assert not tracker.has_tracks


@pytest.mark.parametrize("pause_seconds", [600, -600])
def test_pause_or_clock_reset_starts_new_track_without_confirmation(pause_seconds):
    tracker = Tracker()
    assert update_tracker(tracker, 1000, [create_box(0)]) == [1]
    assert update_tracker(tracker, 1000 + pause_seconds, [create_box(0)]) == [2]


def test_predicted_box_follows_velocity():
    tracker = Tracker()
    for time in (0, 0.5, 1, 1.5):
        update_tracker(tracker, time, [create_box(WALKING_SPEED * time)])
    np.testing.assert_allclose(tracker.predict_boxes(1.9).boxes, [create_box(WALKING_SPEED * 1.9)], atol=1)


def test_kalman_filter_agrees_with_matrix_form():
    rng, identity = np.random.default_rng(0), np.eye(4)
    measurement_noise, observation = np.diag(kalman_filter._MEASUREMENT_VARIANCE), np.eye(4, 8)
    state = np.array([17.5, 100, 35, 100, 0, 0, 0, 0])
    covariance = np.diag([*kalman_filter._MEASUREMENT_VARIANCE, *kalman_filter._INITIAL_VELOCITY_VARIANCE])
    box_filter = kalman_filter.BoxKalmanFilter(np.array(create_box(0.0)))
    for step in rng.uniform(0.05, 1, 10):
        transition = np.kron([[1, step], [0, 1]], identity)
        noise = np.kron([[step**3 / 3, step**2 / 2], [step**2 / 2, step]], np.diag(kalman_filter._ACCELERATION_DENSITY))
        state, covariance = transition @ state, transition @ covariance @ transition.T + noise
        left, top = rng.uniform(0, 50, 2)
        innovation = np.array([left + 17.5, top + 50, 35, 100]) - observation @ state
        variance = observation @ covariance @ observation.T + measurement_noise
        expected_cost = (
            innovation @ np.linalg.solve(variance, innovation) / 100**2 + np.linalg.slogdet(variance)[1]
        ) / 2
        box_filter.predict(step)
        assert box_filter.compute_costs(np.array([create_box(left, top)])) == pytest.approx([expected_cost])
        box_filter.update(np.array(create_box(left, top)))
        gain = covariance @ observation.T @ np.linalg.inv(variance)
        state, covariance = state + gain @ innovation, (np.eye(8) - gain @ observation) @ covariance
