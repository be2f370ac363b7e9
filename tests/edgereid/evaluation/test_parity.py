"""The parity verdict, on synthetic embeddings with known drift."""

import numpy as np
import pytest

from edgereid.evaluation.comparison import Comparison
from edgereid.evaluation.metrics import EvaluationProtocol, Trial
from edgereid.evaluation.parity import evaluate_parity
from edgereid_runtime.arrays import l2_normalize


def generate_embeddings(identity_count, rng=None, items_per_identity=4):
    """Returns unit vectors clustered by identity, and each one's identity id."""
    rng = rng or np.random.default_rng(0)
    identity_ids = np.repeat(np.arange(identity_count), items_per_identity)
    vectors = rng.standard_normal((identity_count, 32))[identity_ids] + rng.standard_normal((len(identity_ids), 32))
    return l2_normalize(vectors).astype(np.float32), identity_ids


def build_all_vs_all_protocols(identity_ids, cameras=None):
    """Returns an all-vs-all protocol. By default, each item has its own camera."""
    indices = np.arange(len(identity_ids))
    cameras = indices if cameras is None else cameras
    return {"all": EvaluationProtocol("", identity_ids, cameras, [Trial(indices, indices)])}


def evaluate_visible_light_parity(vectors, reference, precision, protocols=None, max_drop=None):
    """Returns the parity of visible-light vectors. Narrower vectors count as an exact projection of `reference`."""
    aligned = reference if vectors.shape == reference.shape else vectors
    is_infrared = np.zeros(len(vectors), bool)
    return evaluate_parity(Comparison(vectors, reference, aligned, is_infrared, precision, protocols or {}), max_drop)


def evaluate_int8_parity_with_noise(identity_count, noise_std, max_drop=None, is_labeled=True):
    """Returns the INT8 parity of embeddings that differ from their reference by Gaussian noise."""
    rng = np.random.default_rng(0)
    reference, identity_ids = generate_embeddings(identity_count, rng)
    vectors = l2_normalize(reference + noise_std * rng.standard_normal(reference.shape))
    return evaluate_visible_light_parity(
        vectors, reference, "int8", build_all_vs_all_protocols(identity_ids) if is_labeled else None, max_drop
    )


def test_parity_with_small_drift_is_proved_only_with_many_identities():
    assert evaluate_int8_parity_with_noise(400, noise_std=0.004).verdict == "proved"
    assert "too few" in evaluate_int8_parity_with_noise(25, noise_std=0.02).reason
    assert evaluate_int8_parity_with_noise(5, noise_std=0).verdict == "unproved"


def test_map_drop_above_max_drop_fails_despite_passing_cosine():
    parity = evaluate_int8_parity_with_noise(400, noise_std=0.033)
    assert parity.mean_cosine > 0.98
    assert parity.verdict == "failed"
    assert parity.accuracy["all"].map.interval[1] < -0.5
    assert evaluate_int8_parity_with_noise(400, noise_std=0.033, max_drop=10).verdict == "proved"


def test_parity_on_one_scored_identity_is_unproved_with_or_without_map_drop():
    reference, identity_ids = generate_embeddings(25)
    protocols = build_all_vs_all_protocols(
        identity_ids, cameras=np.minimum(np.arange(100), 1)
    )  # only identity 0 has two cameras
    vectors = reference.copy()
    assert evaluate_visible_light_parity(vectors, reference, "int8", protocols).verdict == "unproved"
    vectors[0] = vectors[50]
    parity = evaluate_visible_light_parity(vectors, reference, "int8", protocols)
    assert (parity.verdict, parity.accuracy["all"].people) == ("unproved", 1)
    assert parity.accuracy["all"].map.model < parity.accuracy["all"].map.reference - 0.5


def test_significant_map_drop_fails_with_few_identities():
    reference, identity_ids = generate_embeddings(9, items_per_identity=6)
    parity = evaluate_visible_light_parity(
        l2_normalize(reference[:, :3]), reference, "fp32", build_all_vs_all_protocols(identity_ids)
    )
    assert parity.verdict == "failed"
    assert parity.reason.startswith("mAP (all) drops by")


@pytest.mark.parametrize(("width", "expected"), [(8, "failed"), (31, "unproved")])
def test_unlabeled_projection_verdict_depends_on_neighbor_recall(width, expected):
    reference = l2_normalize(generate_embeddings(50)[0] * 0.95 ** np.arange(32))
    assert evaluate_visible_light_parity(l2_normalize(reference[:, :width]), reference, "fp32").verdict == expected


def test_unlabeled_data_can_fail_but_never_prove_parity():
    identical = evaluate_int8_parity_with_noise(50, noise_std=0, is_labeled=False)
    assert (identical.verdict, identical.neighbour_agreement) == ("unproved", 1)
    noisy = evaluate_int8_parity_with_noise(50, noise_std=0.2, is_labeled=False)
    assert noisy.verdict == "failed"
    assert noisy.neighbour_agreement < 0.6


def test_collapsed_embeddings_fail_even_if_equal_to_reference():
    constant = np.tile(np.float32([0.6, 0.8]), (10, 1))
    assert "barely differ" in evaluate_visible_light_parity(constant, constant, "fp32").reason


def test_infrared_drift_is_not_masked_by_visible_light_majority():
    reference, _ = generate_embeddings(100)
    vectors, is_infrared = reference.copy(), np.arange(400) < 4
    vectors[is_infrared] *= -1
    assert "on infrared" in evaluate_parity(Comparison(vectors, reference, reference, is_infrared, "int8")).reason
