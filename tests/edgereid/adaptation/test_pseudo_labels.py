"""Clustering of tracks and the self-check, on generated embeddings whose identities are known."""

import msgspec
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from edgereid.adaptation.footage import Track
from edgereid.adaptation.pseudo_labels import Tracklet, cluster_tracklets
from edgereid.adaptation.self_check import compare_on_held_out_tracks, measure_impostor_distance
from edgereid_runtime.arrays import l2_normalize
from edgereid_runtime.formats.onnx_structure import read_manifest
from edgereid_runtime.matching.score_normalization import DomainKey

WIDTH = 64


@pytest.fixture
def manifest(stored_model):
    return msgspec.structs.replace(read_manifest(stored_model), embedding_width=WIDTH, threshold=None)


def generate_tracklets(visits, camera_shift=1.0, noise=0.6, seed=0):
    """`visits` are (person, camera, start time). Each camera shifts all embeddings in its own direction."""
    rng, noise_rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    people, cameras = rng.normal(size=(100, WIDTH)), camera_shift * rng.normal(size=(10, WIDTH))
    return [
        Tracklet(
            Track(str(camera), start, start + 5),
            DomainKey(str(camera), "day"),
            l2_normalize(people[person] + cameras[camera] + noise * noise_rng.normal(size=(4, WIDTH))).astype(
                np.float32
            ),
        )
        for person, camera, start in visits
    ]


def test_clusters_follow_people_although_cameras_dominate_embeddings(manifest):
    visits = [(person, camera, 3 * person + 100 * camera) for person in range(30) for camera in range(3)]
    labels = cluster_tracklets(generate_tracklets(visits, camera_shift=1.5), manifest)
    assert adjusted_rand_score([person for person, _, _ in visits], labels) > 0.95


def test_one_camera_clusters_returns_but_never_simultaneous_tracks(manifest):
    visits = [(person, 0, 3 * person + start) for person in range(20) for start in (0, 100)]
    labels = cluster_tracklets(generate_tracklets([*visits, (0, 0, 1), (0, 0, 101)]), manifest)
    assert adjusted_rand_score([person for person, _, _ in visits[2:]], labels[2:-2]) > 0.95
    assert labels[0] != labels[-2]
    assert labels[1] != labels[-1]


def test_track_across_lighting_change_keeps_one_label(manifest):
    day = generate_tracklets([(person, 0, 3 * person) for person in range(20)])
    unrelated_vectors = generate_tracklets([(99, 1, 0)])[0].vectors
    labels = cluster_tracklets([*day, Tracklet(day[-1].track, DomainKey("0", "infrared"), unrelated_vectors)], manifest)
    assert labels[-1] == labels[-2]
    assert len(set(labels)) == 20


@pytest.mark.parametrize(("adapted_noise", "min_count", "max_count"), [(1.0, 10, 10), (1.8, 0, 4), (3.0, 0, 0)])
def test_self_check_accepts_less_noisy_model_declines_noisier_one_and_usually_equal_one(
    manifest, adapted_noise, min_count, max_count
):
    visits = [(person, camera, 3 * person) for person in range(30) for camera in range(3)]
    accepted_count = 0
    for seed in range(10):
        source = generate_tracklets(visits, noise=1.8, seed=seed)
        others = generate_tracklets(visits, noise=adapted_noise, seed=seed + 10)
        adapted = [tracklet._replace(vectors=other.vectors) for tracklet, other in zip(source, others, strict=True)]
        held_out = {tracklet.track for tracklet in source[:18]}
        accepted_count += compare_on_held_out_tracks(source, adapted, held_out, manifest).is_improvement
    assert min_count <= accepted_count <= max_count


def test_self_check_is_unchanged_by_direction_that_all_source_embeddings_share(manifest):
    """Such a direction compresses a model's cosines, as the last ReLU of torchreid's networks does."""
    visits = [(person, camera, 3 * person) for person in range(30) for camera in range(3)]
    source, others = (generate_tracklets(visits, noise=noise, seed=seed) for noise, seed in ((1.8, 0), (3.0, 1)))
    adapted = [tracklet._replace(vectors=other.vectors) for tracklet, other in zip(source, others, strict=True)]
    shifted = [tracklet._replace(vectors=l2_normalize(tracklet.vectors + 1)) for tracklet in source]
    held_out = {tracklet.track for tracklet in source[:18]}
    expected, actual = (compare_on_held_out_tracks(first, adapted, held_out, manifest) for first in (source, shifted))
    assert actual[:2] == pytest.approx(expected[:2], abs=5)


def test_self_check_of_one_camera_uses_returns_beside_track_across_lighting_change(manifest):
    visits = [(person, 0, 3 * person + start) for person in range(40) for start in (0, 200)]
    source, others = (generate_tracklets(visits, noise=noise, seed=seed) for noise, seed in ((1.8, 0), (0.6, 1)))
    adapted = [tracklet._replace(vectors=other.vectors) for tracklet, other in zip(source, others, strict=True)]
    for tracklets in source, adapted:
        tracklets.insert(1, tracklets[0]._replace(domain=DomainKey("0", "infrared")))
    held_out = {tracklet.track for tracklet in source[:21]}
    assert compare_on_held_out_tracks(source, adapted, held_out, manifest).is_improvement


def test_impostor_distance_uses_only_simultaneous_tracks():
    tracklets = generate_tracklets([(0, 0, 0), (1, 0, 2), (0, 0, 50), (2, 1, 0)])
    expected = 1 - tracklets[0].vector @ tracklets[1].vector
    assert measure_impostor_distance(tracklets, {tracklets[0].track}) == pytest.approx(expected)
    assert measure_impostor_distance(tracklets, {tracklets[2].track}) is None
