"""k-reciprocal re-ranking, against a dense implementation of the paper's equations."""

import dataclasses
import json
import tracemalloc

import msgspec
import numpy as np
import pytest

import edgereid
from edgereid.data.synthetic import write_synthetic_dataset
from edgereid.evaluation.metrics import EvaluationProtocol, Trial, compute_retrieval_scores
from edgereid.evaluation.reranking import iter_reranked_similarity_rows
from edgereid_runtime import arrays


def compute_dense_reranked_distances(vectors, k1=20, k2=6, original_weight=0.3):
    """Returns the paper's final distance from dense matrices, with the three deviations of its authors' code."""
    count = len(vectors)
    original = ((vectors[:, None].astype(float) - vectors[None]) ** 2).sum(axis=2)
    original /= original.max(axis=1, keepdims=True)
    ranks = original.argsort(axis=1).argsort(axis=1)
    reciprocal, half_k_reciprocal = ((ranks <= k) & (k >= ranks.T) for k in (k1, k1 // 2))
    expanded = reciprocal.copy()
    for p in range(count):
        for q in np.flatnonzero(reciprocal[p]):
            if (reciprocal[p] & half_k_reciprocal[q]).sum() > 2 / 3 * half_k_reciprocal[q].sum():
                expanded[p] |= half_k_reciprocal[q]
    encoded = expanded * np.exp(-original)
    encoded /= encoded.sum(axis=1, keepdims=True)
    encoded = np.array([encoded[ranks[p] < k2].mean(axis=0) for p in range(count)])
    jaccard = [1 - np.minimum(row, encoded).sum(axis=1) / np.maximum(row, encoded).sum(axis=1) for row in encoded]
    return (1 - original_weight) * np.array(jaccard) + original_weight * original


def generate_embeddings(count, seed=0):
    """Returns unit vectors in clusters of 12, and each one's identity id."""
    rng = np.random.default_rng(seed)
    identity_ids = np.arange(count) // 12
    vectors = rng.standard_normal((count, 16))[identity_ids] + 0.8 * rng.standard_normal((count, 16))
    return arrays.l2_normalize(vectors).astype(np.float32), identity_ids


@pytest.mark.parametrize("count", [2, 5, 11, 20, 21, 22, 60, 300])
@pytest.mark.parametrize("queries_in_gallery", [False, True])
def test_reranked_distances_equal_dense_implementation(count, queries_in_gallery, monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 4 * count * 7)
    vectors, _ = generate_embeddings(count, seed=count)
    queries = gallery = np.arange(count)
    if not queries_in_gallery:
        queries, gallery = queries[::4], gallery[gallery % 4 > 0]
    similarities = np.array(list(iter_reranked_similarity_rows(vectors[queries], vectors[gallery])))
    np.testing.assert_allclose(
        1 - similarities, compute_dense_reranked_distances(vectors)[np.ix_(queries, gallery)], atol=1e-5
    )


def test_reranking_uses_only_items_of_same_trial():
    from sklearn.metrics import average_precision_score

    vectors, identity_ids = generate_embeddings(240)
    items = np.arange(240)
    trials = [Trial(items[::4], items[1::4]), Trial(items[::4], items[2::4])]
    precisions = []
    for trial in trials:
        distances = compute_dense_reranked_distances(vectors[np.concatenate([trial.queries, trial.gallery])])[:60, 60:]
        for query, row in zip(trial.queries, distances, strict=True):
            precisions.append(average_precision_score(identity_ids[trial.gallery] == identity_ids[query], -row))
    protocol = EvaluationProtocol("", identity_ids, items, trials)
    assert compute_retrieval_scores(protocol, vectors, rerank=True).map == pytest.approx(100 * np.mean(precisions))
    assert compute_retrieval_scores(protocol, vectors).map != pytest.approx(100 * np.mean(precisions), abs=0.1)


@pytest.mark.parametrize("distinct_count", [1, 3, 40])
def test_scores_with_ties_are_independent_of_item_order(distinct_count):
    rng = np.random.default_rng(0)
    vectors = np.eye(distinct_count, dtype=np.float32)[rng.integers(distinct_count, size=120)]
    items, order = np.arange(120), rng.permutation(120)
    sorted_by_identity = EvaluationProtocol("", items // 12, items, [Trial(items, items)])
    shuffled = dataclasses.replace(sorted_by_identity, identity_ids=sorted_by_identity.identity_ids[order])
    expected = compute_retrieval_scores(shuffled, vectors[order], rerank=True)
    assert compute_retrieval_scores(sorted_by_identity, vectors, rerank=True).map == pytest.approx(expected.map)
    assert distinct_count > 1 or expected == compute_retrieval_scores(shuffled, vectors)


def test_peak_memory_is_below_half_of_dense_matrix(monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 2**20)
    vectors, _ = generate_embeddings(4000)
    tracemalloc.start()
    row_count = sum(1 for _ in iter_reranked_similarity_rows(vectors[:2000], vectors))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 2000
    assert peak_bytes < 32e6  # a dense matrix would take 64 MB


def test_api_and_cli_mark_scores_as_reranked(stored_model, tmp_path, cli):
    write_synthetic_dataset(tmp_path, train=2, test=12, frames=1)
    plain, reranked = edgereid.evaluate(stored_model, tmp_path), edgereid.evaluate(stored_model, tmp_path, rerank=True)
    assert (plain.reranked, reranked.reranked) == (False, True)
    assert reranked.protocol == f"{plain.protocol}, re-ranked (k-reciprocal, k1=20, k2=6, lambda=0.3)"
    assert reranked.map != plain.map
    assert reranked.modalities["cross"].map != plain.modalities["cross"].map
    assert json.loads(cli("eval", stored_model, tmp_path, "--rerank", "--json").stdout) == msgspec.to_builtins(reranked)
    assert "re-ranked" in cli("eval", stored_model, tmp_path, "--rerank").stdout.splitlines()[0]
    assert "re-ranked" not in cli("eval", stored_model, tmp_path).stdout
    with pytest.raises(edgereid.EdgeReidError, match="rerank"):
        edgereid.evaluate(stored_model, tmp_path, rerank="no")
