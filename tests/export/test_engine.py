import hashlib
import json
import signal
from types import SimpleNamespace

import onnx
import pytest
from support.engines import needs_no_gpu, needs_rtx

from edgereid import EdgeReidError
from edgereid_export.tensorrt import engine
from edgereid_runtime.formats.plan import read_plan


@needs_rtx
@needs_no_gpu
@pytest.mark.usefixtures("cached_trace")
def test_export_builds_engine_and_renames_stale_engine_file(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "has not been run" in cli("export", checkpoint, "--fp16").stderr
    info = json.loads(cli("info", "model.plan", "--json").stdout)
    assert info["precision"] == "fp16"
    assert info["engine"]["sha256"] == hashlib.sha256((tmp_path / "model.plan").read_bytes()).hexdigest()

    monkeypatch.setattr(engine, "list_installed_libraries", list)
    assert "edgereid build model.onnx" in cli("export", checkpoint).stderr
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "model.onnx",
        "model.stale.plan",
        "model.stale.plan.json",
    ]
    assert read_plan(tmp_path / "model.stale.plan").record.manifest.precision == "fp16"
    assert "No TensorRT is installed" in cli("build", "model.onnx", expect=2).stderr


def test_build_rejects_cpu_int8_export_and_suggests_tensorrt_target(cli, get_export):
    assert "--int8 --data DIR --target tensorrt" in cli("build", get_export("int8"), expect=2).stderr


def test_build_rejects_max_batch_below_window_length(cli, get_export):
    assert (
        "--max-batch 4 is out of range. Pass 8 (one window)"
        in cli("build", get_export(), "--max-batch", 4, expect=2).stderr
    )


@needs_rtx
def test_parse_error_includes_tensorrt_message(get_export, tmp_path):
    model = onnx.load(get_export("int8"))
    model.metadata_props[0].value = model.metadata_props[0].value.replace('"target":"cpu"', '"target":"tensorrt"')
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(EdgeReidError, match=r"(?i)cannot parse.*node.*(zero.?point|int32)"):
        engine.build_engine(path, tmp_path / "model.plan")


@needs_rtx
def test_build_reports_progress_and_stops_on_sigint(get_export, tmp_path):
    def interrupt(phase, completed_steps, total_steps):
        assert phase
        assert 0 <= completed_steps <= total_steps
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        engine.build_engine(get_export(), tmp_path / "model.plan", on_progress=interrupt)


@needs_rtx
def test_rtx_build_on_turing_recommends_standard_tensorrt(cli, get_export, monkeypatch):
    monkeypatch.setattr(engine, "Gpu", lambda index: SimpleNamespace(name="Test double", compute_capability="7.5"))
    assert "edgereid[gpu]" in cli("build", get_export(), expect=2).stderr


@pytest.mark.parametrize(("stored", "expected"), [(b"this device", b"this device"), (b"another", b""), (None, b"")])
def test_timing_cache_is_reused_only_on_same_device(tmp_path, stored, expected):
    fake_config = SimpleNamespace(
        create_timing_cache=lambda serialized: serialized,
        set_timing_cache=lambda cache, ignore_mismatch: ignore_mismatch or cache != b"another",
    )
    if stored:
        (tmp_path / "model.timing").write_bytes(stored)
    assert engine._attach_timing_cache(fake_config, tmp_path / "model.timing") == expected
