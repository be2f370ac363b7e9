"""Implements the loss of adaptation: a softmax over each domain's proxies, so that the domain is no cue."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgereid.adaptation.config import AdaptationConfig
from edgereid.adaptation.proxy_batches import Proxy
from edgereid.models.base import ReidModel
from edgereid.training.losses import compute_tri_directional_loss
from edgereid.training.objective import Objective

_RANKING_MARGIN = 0.3


def compute_proxy_loss(logits: Tensor, is_positive: Tensor, domain_indices: Tensor) -> Tensor:
    """Returns the mean cross-entropy of each row in each domain that has a proxy of its identity.

    `logits` and `is_positive` are [B, P], and `domain_indices` [P] holds the domain of each proxy.
    """
    in_domain = functional.one_hot(domain_indices).T.bool()
    log_sums = logits[:, None].masked_fill(~in_domain, -torch.inf).logsumexp(2)
    return ((log_sums[:, domain_indices] - logits) * is_positive).sum(1).div(is_positive.sum(1)).mean()


class ProxyObjective(Objective):
    """Computes the losses of a `ProxyBatch`, and moves each proxy toward its latest embeddings."""

    def __init__(self, model: ReidModel, config: AdaptationConfig) -> None:
        super().__init__(model, autocast=None, freeze_statistics=True)
        self._config = config

    def set_proxies(self, proxies: Sequence[Proxy]) -> None:
        """Replaces the proxies, to which the indices of later batches refer."""
        domains = list(dict.fromkeys(proxy.domain for proxy in proxies))
        columns = zip(*((proxy.vector, proxy.label, domains.index(proxy.domain)) for proxy in proxies), strict=True)
        self._vectors, self._labels, self._domain_indices = (
            torch.tensor(np.array(column), device=self.model.pixel_mean.device) for column in columns
        )

    def forward(self, clips: Tensor, proxy_indices: Tensor, is_simulated: Tensor) -> dict[str, Tensor]:
        """Returns the scalar losses "proxy" and, if the batch has triplets, "ranking"."""
        config, labels = self._config, self._labels[proxy_indices]
        embeddings = functional.normalize(self.extract_features(self.model, clips).embedding.float())
        logits = embeddings @ self._vectors.T / config.temperature
        losses = {"proxy": compute_proxy_loss(logits, labels[:, None] == self._labels, self._domain_indices)}
        if row_count := 3 * config.triplet_count:
            ranking_loss = compute_tri_directional_loss(embeddings[:row_count], labels[:row_count], _RANKING_MARGIN)
            losses["ranking"] = config.ranking_weight * ranking_loss
        # A simulated crop is pulled toward the proxies of its source, but does not move them.
        steps = (1 - config.momentum) * (embeddings.detach() - self._vectors[proxy_indices]) * ~is_simulated[:, None]
        self._vectors = functional.normalize(self._vectors.index_add(0, proxy_indices, steps))
        return losses
