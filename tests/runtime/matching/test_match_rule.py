"""The default rule of `Gallery.search`, on vectors with a known geometry."""

import logging

import msgspec
import numpy as np
import pytest

from edgereid import Embedder, Gallery
from edgereid_runtime.arrays import l2_normalize
from edgereid_runtime.formats.manifest import Lighting

pytestmark = pytest.mark.filterwarnings("ignore:The gallery has outgrown")
WIDTH = 1024
IDENTITIES, NOISE, (SHIFT, *_) = l2_normalize(np.random.default_rng(0).standard_normal((3, 60, WIDTH), np.float32))


@pytest.fixture
def create_fake_embedder(stored_model):
    """Creates closed test doubles, whose manifest has no threshold, or one of 0.4 with a stored background cohort."""

    def create(cohort=None, **fields):
        with Embedder(stored_model) as embedder:
            threshold = None
            if cohort is not None:
                lighting = Lighting(b"", [[0]], [[0.4]], cohort.astype("<f2").tobytes())
                threshold = msgspec.structs.replace(embedder.manifest.threshold, curve=[(0.01, 0.4)], lighting=lighting)
            fields |= {"embedding_width": WIDTH, "threshold": threshold}
            embedder.backend.manifest = msgspec.structs.replace(embedder.manifest, **fields)
        return embedder

    return create


def search_names(embedder, templates, queries):
    with Gallery(None, embedder) as gallery:
        for name, template in enumerate(templates):
            gallery.add(str(name), template)
        return [int(matches[0].name) if matches else None for matches in gallery.search(queries)]


@pytest.mark.parametrize("shift", [0, 1, 1.5])
def test_gallery_cohort_rejects_impostors_without_fitted_threshold(create_fake_embedder, shift):
    templates, queries = IDENTITIES[:5] + shift * SHIFT, IDENTITIES + 0.5 * NOISE + shift * SHIFT
    assert search_names(create_fake_embedder(), templates, queries) == [*range(5), *[None] * 55]


@pytest.mark.parametrize("name_count", [1, 2, 3])
@pytest.mark.parametrize("shift", [0, 1.5])
def test_background_cohort_rejects_impostors_among_few_names(create_fake_embedder, name_count, shift):
    embedder = create_fake_embedder(l2_normalize(NOISE[30:] + 0.6 * SHIFT))
    templates, queries = IDENTITIES[:name_count] + shift * SHIFT, IDENTITIES[:30] + 0.3 * NOISE[:30] + shift * SHIFT
    assert search_names(embedder, templates, queries) == [*range(name_count), *[None] * (30 - name_count)]


@pytest.mark.parametrize("cohort", [None, NOISE[30:]], ids=["default", "fitted"])
def test_larger_gallery_requires_higher_score(create_fake_embedder, cohort):
    queries = [cosine * IDENTITIES[0] + (1 - cosine**2) ** 0.5 * NOISE[0] for cosine in np.linspace(0.3, 0.8, 50)]
    small, large = (search_names(create_fake_embedder(cohort), IDENTITIES[:size], queries).count(0) for size in (5, 60))
    assert 50 > small > large > 0


def test_published_impostor_distance_bounds_low_cohort_estimate(create_fake_embedder):
    query = 0.6 * IDENTITIES[0] + 0.8 * NOISE[0]
    assert search_names(create_fake_embedder(), IDENTITIES[:5], query) == [0]
    assert search_names(create_fake_embedder(stranger_distance=0.5), IDENTITIES[:5], query) == [None]


def test_closed_embedder_limits_small_gallery_to_near_copies(create_fake_embedder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("edgereid"), "propagate", True)
    assert search_names(create_fake_embedder(), IDENTITIES[:1], [IDENTITIES[0], IDENTITIES[0] + NOISE[0]]) == [0, None]
    assert "only near copies match" in caplog.text
