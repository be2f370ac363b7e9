"""Downloading catalog models. Every catalog URL is replaced by that of a loopback server."""

import dataclasses
import hashlib
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from support.detectors import write_reid_model, write_ultralytics, write_yolox

from edgereid import Detector, EdgeReidError, Embedder
from edgereid.deploy.cached_exports import get_or_export_cached_detector, get_or_export_cached_model
from edgereid.models import catalog
from edgereid.models.catalog import CATALOG, DETECTOR_CATALOG, get_cache_path, identify_published_model
from edgereid.models.download import resolve_or_download_model_path

MODEL_NAME = "intel-0287"
FAKE_MODEL_BYTES = np.random.default_rng(0).bytes(300_000)


class FakeModelHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        self.wfile.write(self.server.body[: self.server.truncate_at])

    def log_message(self, *_):
        pass


def patch_catalog_entry(monkeypatch, name=MODEL_NAME, **changes):
    entries = CATALOG if name in CATALOG else DETECTOR_CATALOG
    monkeypatch.setitem(entries, name, dataclasses.replace(entries[name], **changes))


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """A test double for the publisher's server. Also redirects the cache to an empty directory."""
    with HTTPServer(("127.0.0.1", 0), FakeModelHandler) as server:
        server.body, server.status, server.truncate_at, server.request_count = FAKE_MODEL_BYTES, 200, None, 0
        for name, model in (CATALOG | DETECTOR_CATALOG).items():
            patch_catalog_entry(monkeypatch, name, url=f"http://127.0.0.1:{server.server_port}/{model.file_name}")
        monkeypatch.setattr(catalog, "user_cache_path", lambda *_, **__: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fake_catalog_entry(monkeypatch):
    """The catalog entry, patched to the size and hash of FAKE_MODEL_BYTES."""
    patch_catalog_entry(monkeypatch, size=len(FAKE_MODEL_BYTES), sha384=hashlib.sha384(FAKE_MODEL_BYTES).hexdigest())
    return CATALOG[MODEL_NAME]


def test_export_by_name_prints_license_and_caches_download(cli, server, get_real_data):
    server.body = (get_real_data("models") / "person-reidentification-retail-0267.onnx").read_bytes()
    result = cli("export", MODEL_NAME, "--target", "cpu")
    for fact in ("3.6 MB", "Apache-2.0", "does not disclose its training data", "Downloading"):
        assert fact in result.stderr
    assert "256 dimensions" in result.stdout
    assert "convention" not in result.stdout
    assert resolve_or_download_model_path(MODEL_NAME).read_bytes() == server.body
    assert server.request_count == 1


def test_cached_file_is_reused_unless_corrupt(server, fake_catalog_entry):
    path = resolve_or_download_model_path(MODEL_NAME)
    assert (resolve_or_download_model_path(MODEL_NAME), path.read_bytes(), server.request_count) == (
        path,
        FAKE_MODEL_BYTES,
        1,
    )
    path.write_bytes(FAKE_MODEL_BYTES[::-1])
    assert (resolve_or_download_model_path(MODEL_NAME).read_bytes(), server.request_count) == (FAKE_MODEL_BYTES, 2)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"body": FAKE_MODEL_BYTES[::-1]}, "does not match the pinned hash"),
        ({"truncate_at": 100_000}, "truncated"),
        ({"status": 404}, "404 Not Found"),
    ],
)
def test_failed_download_reports_cause_and_leaves_no_file(cli, server, fake_catalog_entry, fault, cause):
    vars(server).update(fault)
    assert cause in cli("export", MODEL_NAME, expect=2).stderr
    assert not list(get_cache_path(fake_catalog_entry).parent.iterdir())


def test_offline_error_gives_url_and_cache_path_for_manual_download(cli, fake_catalog_entry, monkeypatch, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # bound, so that no other process listens on the port
        patch_catalog_entry(monkeypatch, url=(url := f"http://127.0.0.1:{closed.getsockname()[1]}/model.onnx"))
        error = cli("export", MODEL_NAME, expect=2).stderr.splitlines()[-1]
        assert f"connection failed or timed out. Retry, or download {url} " in error
        cache_path = tmp_path / error.rpartition(" copy it to ")[2]
        cache_path.write_bytes(FAKE_MODEL_BYTES)
        assert resolve_or_download_model_path(MODEL_NAME) == cache_path


def test_unwritable_cache_error_names_path(fake_catalog_entry, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(EdgeReidError, match=r"Cannot write .*cache.* pass its path"):
        resolve_or_download_model_path(MODEL_NAME)


def test_published_model_is_identified_by_content_not_file_name(fake_catalog_entry, tmp_path):
    (renamed := tmp_path / "renamed.onnx").write_bytes(FAKE_MODEL_BYTES)
    (same_name := tmp_path / fake_catalog_entry.file_name).write_bytes(FAKE_MODEL_BYTES[::-1])
    assert [identify_published_model(path) for path in (renamed, same_name, tmp_path / "missing.onnx")] == [
        fake_catalog_entry,
        None,
        None,
    ]


def test_unknown_name_lists_catalog_but_missing_path_does_not(cli):
    assert "intel-0287, intel-0286, intel-0277" in cli("export", "intel-287", expect=2).stderr
    for path in ("intel-0287.onnx", f"directory{os.sep}{MODEL_NAME}"):
        assert f"no model file at {path}" in cli("export", path, expect=2).stderr


def test_invalid_argument_is_rejected_before_download(cli, server):
    assert "must be a .onnx file" in cli("export", MODEL_NAME, "-o", "model.bin", expect=2).stderr
    assert server.request_count == 0


@pytest.mark.parametrize("command", ["build", "bench --engine", "info"])
def test_non_export_command_given_catalog_name_suggests_export(cli, server, command):
    assert f"Export it first: edgereid export {MODEL_NAME}" in cli(*command.split(), MODEL_NAME, expect=2).stderr
    assert server.request_count == 0


def test_models_command_lists_names_and_download_status(cli, server, fake_catalog_entry):
    resolve_or_download_model_path(MODEL_NAME)
    listed = json.loads(cli("models", "--json").stdout)
    assert {entry["name"]: entry["downloaded"] for entry in listed} == {
        MODEL_NAME: True,
        "intel-0286": False,
        "intel-0277": False,
        "yolox-nano": False,
        "yolox-tiny": False,
        "yolox-s": False,
    }
    table = cli("models").stdout
    assert ["intel-0277", "reid", "9.6", "MB", "Apache-2.0", "87.7", "no"] in [
        row.split() for row in table.splitlines()
    ]
    assert "does not disclose" in table
    assert server.request_count == 1


@pytest.fixture
def fake_detector_entry(server, monkeypatch, tmp_path):
    """Serves a small graph as yolox-nano."""
    server.body = write_yolox(tmp_path / "served.onnx").read_bytes()
    patch_catalog_entry(
        monkeypatch, "yolox-nano", size=len(server.body), sha256=hashlib.sha256(server.body).hexdigest()
    )


@pytest.mark.usefixtures("fake_detector_entry")
def test_detector_exports_by_name_only_with_pinned_hash(cli, server):
    assert "does not match the pinned hash" in cli("export", "yolox-tiny", expect=2).stderr
    result = cli("export", "yolox-nano", "--target", "cpu")
    assert "Apache-2.0" in result.stderr
    assert Detector("detector.onnx").manifest.model == "YOLOX, yolox-nano"


@pytest.mark.usefixtures("fake_detector_entry")
def test_cached_detector_is_exported_once_per_aspect_ratio(server, caplog):
    with caplog.at_level(logging.INFO, "edgereid"):
        paths = [get_or_export_cached_detector(frame_size=size) for size in [(720, 1280), (1080, 1920), (1280, 720)]]
    assert paths[0] == paths[1]
    assert [(Detector(path).manifest.height, Detector(path).manifest.width) for path in paths[1:]] == [
        (96, 128),
        (128, 96),
    ]
    assert (caplog.text.count("Exporting yolox-nano"), caplog.text.count("Downloading"), server.request_count) == (
        2,
        1,
        1,
    )


def test_cached_detector_follows_source_file_and_replaces_damaged_entry(tmp_path):
    path = get_or_export_cached_detector(write_yolox(tmp_path / "theirs.onnx"))
    assert get_or_export_cached_detector(path, (720, 1280)) == path
    path.write_bytes(path.read_bytes()[:1000])
    assert Detector(get_or_export_cached_detector("theirs.onnx")).manifest.model == "YOLOX, theirs.onnx"
    replaced_path = get_or_export_cached_detector(write_ultralytics(tmp_path / "theirs.onnx"))
    assert Detector(replaced_path).manifest.model == "Ultralytics, theirs.onnx"


@pytest.mark.slow
def test_cached_exports_need_no_torch_and_then_no_onnx(server, get_real_data, tmp_path):
    server.body = (get_real_data("models") / CATALOG[MODEL_NAME].file_name).read_bytes()
    resolve_or_download_model_path(MODEL_NAME)
    script = f"""
import dataclasses, pathlib, sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # which makes their import fail
from edgereid.models import catalog
catalog.user_cache_path = lambda *_, **__: pathlib.Path("cache").absolute()
catalog.CATALOG["{MODEL_NAME}"] = dataclasses.replace(catalog.CATALOG["{MODEL_NAME}"], url="{CATALOG[MODEL_NAME].url}")
from edgereid.deploy.cached_exports import get_or_export_cached_detector, get_or_export_cached_model
print(get_or_export_cached_model(), get_or_export_cached_detector("theirs.onnx", (720, 1280)))
"""
    write_yolox(tmp_path / "theirs.onnx")
    first_output, second_output = (
        subprocess.check_output([sys.executable, "-c", script, *modules]) for modules in (["torch"], ["torch", "onnx"])
    )
    assert first_output == second_output
    assert Embedder(get_or_export_cached_model()).manifest.embedding_width == 256


def test_cached_export_refuses_model_of_other_task(server, tmp_path):
    with pytest.raises(EdgeReidError, match="yolox-s is a person detector"):
        get_or_export_cached_model("yolox-s")
    with pytest.raises(EdgeReidError, match="intel-0287 is a re-ID model"):
        get_or_export_cached_detector(MODEL_NAME)
    with pytest.raises(EdgeReidError, match="one vector per image"):
        get_or_export_cached_detector(write_reid_model(tmp_path / "theirs.onnx"))
    assert server.request_count == 0
