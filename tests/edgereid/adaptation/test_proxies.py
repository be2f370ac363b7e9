"""The batches and the loss of adaptation."""

import math

import numpy as np
import pytest
import torch

from edgereid.adaptation.config import AdaptationConfig
from edgereid.adaptation.footage import Track
from edgereid.adaptation.proxy_batches import ProxyBatches, create_proxies
from edgereid.adaptation.proxy_objective import compute_proxy_loss
from edgereid.adaptation.pseudo_labels import Tracklet
from edgereid.models.hcstnet import HcstnetConfig
from edgereid_runtime.matching.score_normalization import DomainKey

DAY_COLOR, NIGHT_COLOR = (200, 40, 40), (7, 7, 7)


def create_tracklet(camera, lighting):
    crop = np.full((32, 16, 3), DAY_COLOR if lighting == "day" else NIGHT_COLOR, np.uint8)
    return Tracklet(Track(camera, 0, 1, [crop], [lighting]), DomainKey(camera, lighting), np.ones((1, 4), np.float32))


def test_proxy_loss_matches_reference_and_ignores_camera_offset():
    labels, domains, queries = [0, 1, 2, 0, 1, 2], [0, 0, 0, 1, 1, 2], [0, 2]
    logits = torch.randn(2, 6, generator=torch.Generator().manual_seed(0))
    expected = np.mean(
        [
            np.mean(
                [
                    math.log(sum(math.exp(row[other]) for other in range(6) if domains[other] == domains[index]))
                    - row[index]
                    for index in range(6)
                    if labels[index] == query
                ]
            )
            for row, query in zip(logits.tolist(), queries, strict=True)
        ]
    )
    is_positive, domain_indices = torch.tensor(queries)[:, None] == torch.tensor(labels), torch.tensor(domains)
    for offset in (0, 5):
        loss = compute_proxy_loss(logits + offset * domain_indices, is_positive, domain_indices)
        assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_identity_with_one_tracklet_gets_no_proxy():
    tracklets = [create_tracklet(camera, "day") for camera in ("door", "door", "hall", "hall")]
    proxies = create_proxies(tracklets, np.array([5, 5, 5, 6]))
    assert [(proxy.label, proxy.domain.camera, len(proxy.crops)) for proxy in proxies] == [
        (5, "door", 2),
        (5, "hall", 1),
    ]


@pytest.mark.parametrize("second_lighting", ["day", "infrared"])
def test_infrared_block_is_recorded_where_identity_has_infrared_and_otherwise_simulated(second_lighting):
    batches = ProxyBatches(HcstnetConfig(height=32, width=16), AdaptationConfig(crop_padding=0, triplet_count=2))
    tracklets = [create_tracklet(*domain) for _ in range(20) for domain in (("door", "day"), ("hall", second_lighting))]
    batches.proxies = create_proxies(tracklets, np.arange(40) // 2)
    clips, indices, is_simulated = batches[0]
    labels = [batches.proxies[index].label for index in indices]
    visible, infrared, gray = clips[:6, 0, 16, 8].view(3, 2, 3).tolist()
    assert labels[:2] == labels[2:4] == labels[4:6]
    assert visible == [list(DAY_COLOR)] * 2
    assert gray == [[88] * 3] * 2  # 0.299 R + 0.587 G + 0.114 B
    is_recorded = second_lighting == "infrared"
    assert (infrared == [list(NIGHT_COLOR)] * 2) == is_recorded
    assert all(len(set(pixel)) == 1 for pixel in infrared)
    assert is_simulated.nonzero().flatten().tolist() == ([4, 5] if is_recorded else [2, 3, 4, 5])
