"""Runs the manual's `sh` and `python` blocks, in order, on the test model. The GPU and the published models are
test doubles.
"""

import dataclasses
import hashlib
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from support.detectors import get_or_export_small_detector, write_yolox
from support.engines import install_fake_gpu
from support.models import TINY_HCSTNET, create_external_network, write_fake_intel_model
from support.real_data import REAL_DATA_DIRECTORY
from support.videos import write_two_camera_recordings

from edgereid import build
from edgereid.models import catalog
from edgereid.training.recipes.loading import get_setting_types

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The gallery has outgrown")

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^ *```(sh|python)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
PAGES_WITH_BLOCKS = [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text("utf-8"))]
# Flags that keep commands fast, and tolerate the test model's noisy mAP.
EXTRA_FLAGS = {
    "train": [*(f"--set={setting}" for setting in TINY_HCSTNET), "--max-steps=1"],
    "export": ["--max-drop=50", "--calibration-crops=64"],
    "verify": ["--max-drop=50"],
    "bench": ["--seconds=0"],
}
EDGE_RECIPE_FLAGS = ["--set=data.people=2", "--set=run.evaluations=0", "--max-steps=1"]


@pytest.fixture(scope="module")
def sample_files_directory(tmp_path_factory, cache_directory, dataset_directory, checkpoint, get_export, crops):
    """Returns a directory with the files that the manual refers to."""
    directory = tmp_path_factory.mktemp("user")
    for split_name, numbers in (("train", range(32)), ("test", range(64, 79))):
        for number in numbers:
            shutil.copytree(
                dataset_directory / split_name / f"person{number}",
                directory / "people" / split_name / f"person{number}",
                ignore=shutil.ignore_patterns("[3-9].jpg"),
            )
    shutil.copytree(dataset_directory / "test" / "person64" / "day1", directory / "walk")
    write_two_camera_recordings(directory, crops[:36:3])
    shutil.copy(checkpoint, directory / "ckpt.pt")
    shutil.copy(get_export(), directory / "model.onnx")
    shutil.copy(get_or_export_small_detector(cache_directory), directory / "detector.onnx")
    torch.onnx.export(
        create_external_network(checkpoint), torch.zeros(1, 3, 48, 32), directory / "theirs.onnx", dynamo=False
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_fake_gpu(monkeypatch)
        build(directory / "model.onnx", max_batch=8)
    return directory


@pytest.fixture
def working_directory(sample_files_directory, cached_trace, no_threshold_fit, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sample_files_directory, tmp_path / "user"))
    install_fake_gpu(monkeypatch)
    # The test double runs the check of every batch size on the CPU, at a cost that is quadratic in the maximum.
    monkeypatch.setattr("edgereid_export.tensorrt.engine.get_default_batch_size", lambda manifest, **_: manifest.window)


@pytest.fixture(scope="module")
def fake_intel_path(tmp_path_factory, crops):
    path = tmp_path_factory.mktemp("cache") / catalog.CATALOG["intel-0287"].file_name
    write_fake_intel_model(path, crops[:60:4])
    return path


def install_fake_intel_model(path, monkeypatch):
    """Makes the catalog take the test double at `path` for a cached download of intel-0287."""
    content = path.read_bytes()
    changes = {"size": len(content), "sha384": hashlib.sha384(content).hexdigest(), "stranger_distance": None}
    monkeypatch.setitem(catalog.CATALOG, "intel-0287", dataclasses.replace(catalog.CATALOG["intel-0287"], **changes))
    monkeypatch.setattr(catalog, "user_cache_path", lambda *_, **__: path.parent)


def install_fake_yolox(monkeypatch):
    """Makes the catalog take a test double for a cached download of yolox-nano."""
    published = catalog.DETECTOR_CATALOG["yolox-nano"]
    content = write_yolox(catalog.get_cache_path(published)).read_bytes()
    changes = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    monkeypatch.setitem(catalog.DETECTOR_CATALOG, published.name, dataclasses.replace(published, **changes))


@pytest.mark.parametrize("page", PAGES_WITH_BLOCKS, ids=lambda page: page.name)
def test_doc_commands_and_snippets_run(page, working_directory, cli, frame_and_boxes, request, monkeypatch):
    if page.name == "README.md" and (REAL_DATA_DIRECTORY / "models").is_dir():
        cache = shutil.copytree(REAL_DATA_DIRECTORY / "models", Path("cache").absolute(), copy_function=shutil.copyfile)
        cache.chmod(0o700)
        monkeypatch.setattr(catalog, "user_cache_path", lambda *_, **__: cache)
    else:
        install_fake_intel_model(request.getfixturevalue("fake_intel_path"), monkeypatch)
    install_fake_yolox(monkeypatch)
    run_code_blocks(page, cli, frame_and_boxes)


def run_code_blocks(page, cli, scene):
    blocks = CODE_BLOCK_PATTERN.findall(page.read_text("utf-8"))
    frame, boxes = scene
    # The people move down, since a static box creates no identity.
    camera = [
        (np.pad(frame, ((top, 50 - top), (0, 0), (0, 0))), boxes + [0, top] * 2, range(8)) for top in range(2, 50, 4)
    ]
    namespace = {"frame": frame, "boxes": boxes, "track_ids": range(8), "camera": camera}
    namespace["stream"] = [frame] * 9
    for language, text in blocks:
        if language == "python":
            exec(textwrap.dedent(text), namespace)
            continue
        for program, *arguments in (shlex.split(line, comments=True) for line in text.splitlines()):
            assert program == "edgereid"
            # A --dim that the small data set can fit.
            arguments = ["16" if argument == "128" else argument for argument in arguments]
            flags = EDGE_RECIPE_FLAGS if "hcstnet-edge" in arguments else EXTRA_FLAGS.get(arguments[0], [])
            cli(*arguments, *([] if "yolox-nano" in arguments else flags))  # a detector takes no re-ID options


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_doc_links_and_anchors_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_recipe_setting_is_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [key for key in get_setting_types(None) if f"`{key}`" not in manual] == []
