"""Gallery fixtures. A test that takes `gallery` or `location` runs on a SQLite file and on a real PostgreSQL server."""

import time
from contextlib import ExitStack

import msgspec
import numpy as np
import pytest

from edgereid import Embedder, Gallery
from edgereid_runtime.arrays import l2_normalize


@pytest.fixture
def path(tmp_path):
    return tmp_path / "people.db"


@pytest.fixture(params=["path", "url"])
def location(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def create_fake_embedder(stored_model):
    """Creates test doubles that cannot embed, and whose manifest has a realistic width and a given threshold curve."""

    def create(curve=((0.01, 0.5), (0.00001, 0.8)), threads=None):
        embedder = Embedder(stored_model, threads=threads)
        threshold = curve and msgspec.structs.replace(embedder.manifest.threshold, curve=list(curve))
        manifest = msgspec.structs.replace(embedder.manifest, embedding_width=1024, threshold=threshold)
        embedder.backend.manifest = manifest
        return embedder

    return create


@pytest.fixture(scope="session")
def embedder(create_fake_embedder):
    """A test double. A gallery only reads its embedder's manifest, so these tests need no trained model."""
    return create_fake_embedder()


@pytest.fixture
def open_gallery(embedder):
    """Opens galleries that are closed when the test ends."""
    with ExitStack() as stack:
        yield lambda location, **settings: stack.enter_context(Gallery(location, embedder, **settings))


@pytest.fixture
def gallery(location, open_gallery):
    return open_gallery(location)


@pytest.fixture
def vectors(embedder):
    return l2_normalize(np.random.default_rng(0).standard_normal((300, embedder.manifest.embedding_width), np.float32))


class FakeClocks:
    """A test double for a machine's date, uptime and boot id."""

    def __init__(self, monkeypatch):
        self.date, self.uptime, self.boot_number = time.time(), 100.0, 0
        monkeypatch.setattr(time, "time", lambda: self.date)
        monkeypatch.setattr(time, "clock_gettime", lambda _: self.uptime)
        self._monkeypatch = monkeypatch

    def advance_seconds(self, seconds):
        self.date += seconds
        self.uptime += seconds

    def simulate_reboot(self, date):
        self.date, self.uptime, self.boot_number = date, 30.0, self.boot_number + 1
        self._monkeypatch.setattr("edgereid_runtime.gallery.storage.clock.get_boot_id", lambda: str(self.boot_number))


@pytest.fixture
def clocks(monkeypatch):
    return FakeClocks(monkeypatch)
