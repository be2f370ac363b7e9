"""Compares each loss with a reference implementation in scalar Python."""

import math

import pytest
import torch

from edgereid.training.losses import (
    compute_identity_loss,
    compute_inter_frame_loss,
    compute_tri_directional_loss,
    compute_triplet_loss,
)

LABELS = [0, 0, 1, 1, 2, 2]


def sample_seeded_normal_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def compute_reference_triplet_loss(anchors, positives, negatives):
    def compute_cosine_distance(a, b):
        return 1 - float(a @ b) / math.sqrt(float(a @ a) * float(b @ b))

    total = 0
    for anchor, true_label in zip(anchors, LABELS, strict=True):
        farthest = max(
            compute_cosine_distance(anchor, p)
            for p, other in zip(positives, LABELS, strict=True)
            if other == true_label
        )
        nearest = min(
            compute_cosine_distance(anchor, n)
            for n, other in zip(negatives, LABELS, strict=True)
            if other != true_label
        )
        total += max(0, 0.3 + farthest - nearest)
    return total / len(LABELS)


def test_triplet_loss_matches_reference():
    rows = sample_seeded_normal_tensor(6, 4)
    assert compute_triplet_loss(rows, rows, rows, torch.tensor(LABELS), 0.3).item() == pytest.approx(
        compute_reference_triplet_loss(rows, rows, rows)
    )


def test_tri_directional_loss_matches_reference():
    v, r, g = sample_seeded_normal_tensor(3, 6, 4)
    expected = (
        compute_reference_triplet_loss(v, r, g)
        + compute_reference_triplet_loss(r, g, v)
        + compute_reference_triplet_loss(g, v, r)
    )
    assert compute_tri_directional_loss(torch.cat([v, r, g]), torch.tensor(LABELS * 3), 0.3).item() == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("weights", "smoothing"), [([1], 0.1), ([0.7, 0.3], 0), ([1] * 6, 0)])
def test_identity_loss_matches_reference(weights, smoothing):
    logits, expected = sample_seeded_normal_tensor(len(weights), 6, 3), 0
    for branch, weight in zip(logits.tolist(), weights, strict=True):
        for row, true_label in zip(branch, LABELS, strict=True):
            for label, logit in enumerate(row):
                target = smoothing / 3 + (1 - smoothing) * (label == true_label)
                expected -= weight * target * math.log(math.exp(logit) / sum(map(math.exp, row))) / 6
    assert compute_identity_loss(logits, weights, torch.tensor(LABELS), smoothing).item() == pytest.approx(expected)


def test_inter_frame_loss_matches_reference():
    def compute_normalized_energy(frame):
        energy = [math.hypot(*frame[:, y, x].tolist()) for y in range(3) for x in range(2)]
        return [value / sum(energy) for value in energy]

    maps, pairs = sample_seeded_normal_tensor(2, 4, 5, 3, 2), [[0, 3], [2, 1]]
    expected = (
        sum(
            math.dist(compute_normalized_energy(clip[i]), compute_normalized_energy(clip[j]))
            for clip, (i, j) in zip(maps, pairs, strict=True)
        )
        / 2
    )
    assert compute_inter_frame_loss(maps, torch.tensor(pairs)).item() == pytest.approx(expected, rel=1e-5)


def test_inter_frame_loss_has_finite_gradient_for_identical_and_zero_frames():
    maps = torch.stack([torch.ones(2, 5, 3, 2), torch.zeros(2, 5, 3, 2)]).requires_grad_()
    compute_inter_frame_loss(maps, torch.tensor([[0, 1], [0, 1]])).backward()
    assert maps.grad.isfinite().all()
