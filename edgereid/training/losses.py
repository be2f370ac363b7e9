"""Defines the training losses, which are all computed in FP32."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def compute_identity_loss(
    logits: Sequence[Tensor], weights: Sequence[float], labels: Tensor, smoothing: float
) -> Tensor:
    """Returns the weighted sum of the branches' cross-entropies. Each has logits [B, classes] for `labels` [B]."""
    losses = [
        weight * functional.cross_entropy(branch, labels, label_smoothing=smoothing)
        for branch, weight in zip(logits, weights, strict=True)
    ]
    return torch.stack(losses).sum()


def compute_triplet_loss(
    anchors: Tensor, positives: Tensor, negatives: Tensor, labels: Tensor, margin: float
) -> Tensor:
    """Returns the batch-hard triplet loss on cosine distance. Row i of each of the three [B, E] has `labels[i]`."""
    anchors, positives, negatives = (functional.normalize(rows) for rows in (anchors, positives, negatives))
    is_same_identity = labels[:, None] == labels
    hardest_positive = (1 - anchors @ positives.T).masked_fill(~is_same_identity, -torch.inf).amax(1)
    hardest_negative = (1 - anchors @ negatives.T).masked_fill(is_same_identity, torch.inf).amin(1)
    return (margin + hardest_positive - hardest_negative).relu().mean()


def compute_tri_directional_loss(embeddings: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Returns the sum of three triplet losses, in which each modality is once the anchor, positive and negative.

    The rows of `embeddings` [B, E] and `labels` [B] are three equal blocks: visible, infrared and grayscale.
    """
    visible, infrared, gray = embeddings.chunk(3)
    triplets = [(visible, infrared, gray), (infrared, gray, visible), (gray, visible, infrared)]
    return torch.stack([compute_triplet_loss(*triplet, labels[: len(visible)], margin) for triplet in triplets]).sum()


def compute_distillation_loss(embeddings: Tensor, teacher_embeddings: Tensor) -> Tensor:
    """Returns the mean cosine distance between `embeddings` [B, E] and the frozen teacher's."""
    return (1 - functional.cosine_similarity(embeddings, teacher_embeddings)).mean()


def compute_inter_frame_loss(maps: Tensor, pairs: Tensor) -> Tensor:
    """Returns the L2 distance between the L1-normalized activation maps of two frames, averaged over the clips.

    `maps` is [B, T, C, H, W], and `pairs` [B, 2] holds the indices of each clip's two frames.
    """
    frame_pairs = maps[torch.arange(len(maps), device=maps.device)[:, None], pairs].float()
    energy = functional.normalize(torch.linalg.vector_norm(frame_pairs, dim=2).flatten(2), p=1, dim=2)
    # vector_norm has a zero gradient at zero, where a bare square root would give NaN for repeated frames.
    distances: Tensor = torch.linalg.vector_norm(energy[:, 0] - energy[:, 1], dim=1)
    return distances.mean()
