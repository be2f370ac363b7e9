"""Constrained average linkage, against scikit-learn, and its effect on a recognizer's ended tracks."""

import numpy as np
import pytest
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score
from support.recognizer_harness import RecognizerHarness

from edgereid_runtime.recognition.clustering import cluster_by_average_linkage


def generate_distances(seed, count=60):
    points = np.random.default_rng(seed).normal(size=(count, 2))
    return np.linalg.norm(points[:, None] - points, axis=2)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("cannot_link_share", [0, 0.05])
def test_clusters_equal_those_of_scikit_learn(seed, cannot_link_share):
    distances = generate_distances(seed)
    is_forbidden = np.triu(np.random.default_rng(seed).random(distances.shape) < cannot_link_share, 1)
    is_forbidden |= is_forbidden.T
    reference = AgglomerativeClustering(None, metric="precomputed", linkage="average", distance_threshold=1)
    expected = reference.fit_predict(np.where(is_forbidden, 1e9, distances))
    labels = cluster_by_average_linkage(np.where(is_forbidden, -np.inf, 1 - distances), np.ones((len(distances), 1)))
    assert adjusted_rand_score(expected, labels) == 1
    assert not (is_forbidden & (labels[:, None] == labels)).any()


def test_ended_undecided_track_is_reassigned_once_its_person_is_known():
    with RecognizerHarness() as harness:
        harness.identify_tracks_and_close_camera({"brief": 1}, frame_count=1)
        harness.identify_tracks_and_close_camera({n: n for n in range(1, 5)})
    (event,) = [event for event in harness.events if event.kind == "reassignment"]
    assert (event.track, event.person.id, event.previous_id) == ("brief", 1, None)
    assert (event.start_time, event.time, event.box) == (0.1, 0.1, (10, 10, 34, 58))


def test_clustering_keeps_users_merge_of_different_appearances():
    with RecognizerHarness() as harness:
        for label in 1, 2, 3:
            harness.identify_tracks_and_close_camera({0: label})
        harness.recognizer.gallery.merge(2, 1)
        harness.identify_tracks_and_close_camera({0: 3})
        harness.recognizer.recluster()
        assert [(person.id, person.vectors) for person in harness.recognizer.gallery.people()] == [(1, 2), (3, 2)]


def test_each_appearance_of_users_merge_matches_on_return():
    with RecognizerHarness() as harness:
        harness.identify_tracks_and_close_camera({n: n for n in range(1, 7)})
        for _ in range(3):
            harness.identify_tracks_and_close_camera({0: 1})
        harness.recognizer.gallery.merge(harness.identify_tracks_and_close_camera({0: 20}, camera="hall")[0], 1)
        assert harness.identify_tracks_and_close_camera({0: 20}, camera="hall") == {0: 1}
