"""Real models, trained and exported once per session.

If $EDGEREID_TEST_FILES is set, they are cached there, so that an environment without torch can test them. The cache is
keyed by a digest of the source, so no test loads what older code exported.
"""

import filecmp
import functools
import hashlib
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from filelock import FileLock
from hypothesis import settings
from support.models import TINY_CET, TINY_HCSTNET
from support.postgres import LocalServer, find_postgres_bin_directory
from support.real_data import REAL_DATA_DIRECTORY

from edgereid import Embedder
from edgereid.cli import main
from edgereid.data.synthetic import write_synthetic_dataset
from edgereid.evaluation.split import read_calibration_evaluation_split

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Tests compare vectors to five decimals, and must not wait for auto-tuning. The backend selection tests unset this.
os.environ["EDGEREID_BACKEND"] = "onnxruntime"

if IS_WORKER := "PYTEST_XDIST_WORKER" in os.environ:
    # Workers whose PyTorch or ONNX Runtime shared the cores would all be several times slower.
    os.environ["OMP_NUM_THREADS"] = "1"
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % len(cores)]})


def pytest_collection_modifyitems(items):
    """A test is quick if it needs no trained model, unless it is marked slow."""
    for item in items:
        if "get_checkpoint" not in item.fixturenames and not item.get_closest_marker("slow"):
            item.add_marker("quick")


def compute_source_digest():
    root = Path(__file__).parents[1]
    directories = "edgereid", "runtime", "export", "calibration", "tests/support"
    paths = [
        path
        for directory in directories
        for kind in ("*.py", "*.toml")
        for path in sorted((root / directory).rglob(kind))
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in [Path(__file__), *paths])).hexdigest()[:12]


def get_or_create(path, create):
    """Returns the path, after the first process that needs it has called `create`."""
    with FileLock(f"{path}.lock"):
        if not path.exists():
            create(path)
    return path


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    shared_directory = tmp_path_factory.getbasetemp().parent if IS_WORKER else tmp_path_factory.getbasetemp()
    directory = Path(os.environ.get("EDGEREID_TEST_FILES") or shared_directory / "files") / compute_source_digest()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@pytest.fixture(scope="session")
def dataset_directory(cache_directory):
    return get_or_create(
        cache_directory / "people", lambda directory: write_synthetic_dataset(directory, train=64, test=20, frames=8)
    )


@pytest.fixture(scope="session")
def split(dataset_directory):
    return read_calibration_evaluation_split(dataset_directory)


@pytest.fixture(scope="session")
def cli():
    def run_command(*arguments, expect=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == expect, result.output
        return result

    return run_command


@pytest.fixture(scope="session")
def get_checkpoint(cache_directory, dataset_directory, cli):
    def get_path(name):
        recipe, overrides = {"hcstnet": ("hcstnet-small", TINY_HCSTNET), "cet": ("cet-small", TINY_CET)}[name]
        arguments = "train", dataset_directory, "--recipe", recipe, *(f"--set={override}" for override in overrides)
        return get_or_create(cache_directory / f"{name}.pt", lambda path: cli(*arguments, "-o", path))

    if os.environ.get("PYTEST_XDIST_WORKER") == "gw1":  # it would only wait while the first worker trains the other
        get_path("cet")
    return get_path


@pytest.fixture(scope="session")
def checkpoint(get_checkpoint):
    return get_checkpoint("hcstnet")


@pytest.fixture(scope="session")
def get_source(get_checkpoint):
    @functools.cache
    def open_traced_source(name="hcstnet"):
        from edgereid.deploy.sources import open_source

        return open_source(get_checkpoint(name))

    return open_traced_source


@pytest.fixture
def cached_trace(get_source, checkpoint, monkeypatch):
    """Makes exports of `checkpoint`, or of a copy, reuse one trace."""
    from edgereid.deploy.sources import open_source

    traced = get_source()

    def open_cached_source(path, *arguments):
        is_checkpoint = path.is_file() and filecmp.cmp(path, checkpoint, shallow=False)
        return traced if is_checkpoint else open_source(path, *arguments)

    monkeypatch.setattr("edgereid.deploy.sources.open_source", open_cached_source)


@pytest.fixture
def no_threshold_fit(monkeypatch):
    """Makes exports skip the threshold fit, which is slow and has its own tests."""
    monkeypatch.setattr("edgereid.deploy.export.fit_match_threshold", lambda *_: None)


@pytest.fixture(scope="session")
def get_export(cache_directory, get_source, split):
    def get_path(precision="fp32", target="cpu", model="hcstnet"):
        def write_export(path):
            from edgereid.deploy.export import export_source
            from edgereid.deploy.options import ExportOptions

            # A wide budget, since on 60 queries these toy models' mAP varies by points. Tests check a cosine instead.
            options = ExportOptions(precision, target, max_drop=10)
            if (precision, target) == ("fp32", "cpu"):
                export_source(get_source(model), path, options, split)
            else:  # fitting a threshold takes most of an export's time, so the other precisions reuse this one's
                like = get_path(model=model)
                export_source(
                    get_source(model), path, replace(options, like=like), replace(split, labeled_tracklets=[])
                )

        return get_or_create(cache_directory / f"{model}-{precision}-{target}.onnx", write_export)

    return get_path


@pytest.fixture(scope="session")
def stored_model():
    """The path of a 904-parameter ONNX sequence model with a threshold, for tests that need no accuracy."""
    return Path(__file__).parent / "released" / "423d8b4" / "sequence.onnx"


@pytest.fixture(scope="session")
def small_export_paths_by_kind(cache_directory, stored_model):
    """The stored model as a "sequence" and a "single" image export, with the expected outputs that it predates."""

    def write_export(path):
        from edgereid.deploy.export import export_source
        from edgereid.deploy.options import ExportOptions
        from edgereid.deploy.single_frames import create_single_frame_source
        from edgereid.deploy.sources import open_source

        source = open_source(stored_model)
        export_source(create_single_frame_source(source) if path.stem == "single" else source, path, ExportOptions())

    return {kind: get_or_create(cache_directory / f"{kind}.onnx", write_export) for kind in ("sequence", "single")}


@pytest.fixture(scope="session")
def embedder(get_export):
    return Embedder(get_export())


@pytest.fixture(scope="module", params=["sequence.onnx", "projected-int8.onnx"])
def sequence_or_image_embedder(request, stored_model):
    """A tiny sequence model, then a tiny single-image model."""
    return Embedder(stored_model.with_name(request.param), threads=1)


@pytest.fixture(scope="session")
def crops(split):
    """RGB arrays of different people."""
    return [item.read_crop(index) for index in (0, 4) for item in split.evaluation_set.items]


@pytest.fixture(scope="session")
def frame_and_boxes(crops):
    """A frame with eight people side by side, and their boxes."""
    return np.hstack(crops[:24:3]), np.array([[64 * i, 0, 64 * i + 64, 128] for i in range(8)], float)


@pytest.fixture(scope="session")
def get_real_data():
    def get_directory(name):
        path = REAL_DATA_DIRECTORY / name
        if not path.is_dir():
            pytest.skip(f"needs the {name} data in $EDGEREID_DATA")
        return path

    return get_directory


@pytest.fixture(scope="session")
def server():
    pytest.importorskip("psycopg", reason="needs the postgres extra")
    if not find_postgres_bin_directory():
        pytest.skip("needs PostgreSQL's server programs")
    with closing(LocalServer()) as started:
        started.database = started.create_database()
        yield started


@pytest.fixture
def url(server):
    """A database without a gallery."""
    server.execute("DROP SCHEMA IF EXISTS edgereid CASCADE", server.database)
    return server.url(server.database)
