"""`build` on the GPU test double: correct engines are written, and miscompiled ones are rejected."""

import shutil

import numpy as np
import pytest
from support.engines import install_fake_gpu

from edgereid import Embedder
from edgereid_runtime.formats.plan import read_plan

BATCH_SIZES = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]


@pytest.fixture
def fake_gpu(monkeypatch):
    return install_fake_gpu(monkeypatch)


@pytest.fixture
def run_build(cli, fake_gpu, stored_model, tmp_path):
    def run(model=stored_model, *arguments, expect=0):
        return cli("build", model, "-o", tmp_path / "model.plan", *arguments, expect=expect)

    return run


def corrupt_last_output_row(outputs, name):
    outputs[name][-1] = np.roll(outputs[name][-1], 1)


@pytest.mark.parametrize("model", ["hcstnet", "cet"])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_correct_engine_is_verified_at_every_batch_size_and_written(run_build, get_export, tmp_path, model, precision):
    assert "at all 6 batch sizes" in run_build(get_export(precision, "tensorrt", model), "--max-batch", 8).stderr
    assert read_plan(tmp_path / "model.plan").record.gpu == "Test double 0"


@pytest.mark.parametrize("output", ["embedding", "tokens"])
@pytest.mark.parametrize("size", BATCH_SIZES)
def test_engine_miscompiled_at_one_batch_size_is_rejected(run_build, fake_gpu, tmp_path, size, output):
    fake_gpu.corrupt_outputs = lambda inputs, outputs: (
        len(inputs["frames"]) == size and corrupt_last_output_row(outputs, output)
    )
    assert f"wrong at batch size {size}: its {output} output" in run_build(expect=1).stderr
    assert [file.name for file in tmp_path.iterdir()] == ["model.timing"]


@pytest.mark.parametrize("size", [1, 3, 8])
def test_single_image_engine_miscompiled_at_one_batch_size_is_rejected(
    run_build, fake_gpu, small_export_paths_by_kind, size
):
    fake_gpu.corrupt_outputs = lambda inputs, outputs: (
        len(inputs["frames"]) == size and corrupt_last_output_row(outputs, "embedding")
    )
    assert (
        f"wrong at batch size {size}"
        in run_build(small_export_paths_by_kind["single"], "--max-batch", 8, expect=1).stderr
    )


@pytest.mark.parametrize(
    "corrupt_inputs",
    [
        lambda inputs: inputs | {"past": np.zeros_like(inputs["past"])},
        lambda inputs: inputs | {"windows": np.maximum(inputs["windows"], 0)},
    ],
    ids=["past ignored", "padding counted"],
)
def test_engine_with_incorrect_windows_at_one_batch_size_is_rejected(run_build, fake_gpu, corrupt_inputs):
    fake_gpu.corrupt_inputs = lambda inputs: corrupt_inputs(inputs) if len(inputs["frames"]) == 12 else inputs
    assert "wrong at batch size 12" in run_build(expect=1).stderr


def test_engine_that_truncates_full_windows_is_rejected(run_build, fake_gpu, small_export_paths_by_kind):
    fake_gpu.corrupt_inputs = lambda inputs: (
        inputs | {"windows": np.where(np.arange(8) < 7, inputs["windows"], -1).astype("i4")}
    )
    assert (
        "wrong at batch size 1" in run_build(small_export_paths_by_kind["sequence"], "--max-batch", 8, expect=1).stderr
    )


def test_build_rejects_fp32_engine_drift_even_within_self_test_tolerance(run_build, fake_gpu):
    fake_gpu.corrupt_outputs = lambda _, outputs: np.add(outputs["embedding"], 0.01, out=outputs["embedding"])
    assert "fp32 needs 0.9999" in run_build(expect=1).stderr


def test_rtx_build_enables_graph_capture_and_caches_kernels_across_loads(cli, stored_model, monkeypatch, tmp_path):
    fake_gpu = install_fake_gpu(monkeypatch, "tensorrt_rtx")
    cli("build", shutil.copy(stored_model, tmp_path / "model.onnx"))
    assert (fake_gpu.builder_flags, fake_gpu.compiled) == ({"user allocation"}, BATCH_SIZES)
    Embedder(tmp_path / "model.plan").close()
    assert fake_gpu.compiled == BATCH_SIZES

    (tmp_path / "model.kernels").write_bytes(b"from another GPU")
    for _ in range(2):
        Embedder(tmp_path / "model.plan").close()
    assert fake_gpu.compiled == BATCH_SIZES * 2

    (tmp_path / "model.kernels").unlink()
    (tmp_path / "model.kernels").mkdir()  # neither readable nor writable as a file
    Embedder(tmp_path / "model.plan").close()
    assert fake_gpu.compiled == BATCH_SIZES * 3


def test_single_image_engine_builds_with_max_batch_of_one(run_build, small_export_paths_by_kind, tmp_path):
    run_build(small_export_paths_by_kind["single"], "--max-batch", 1)
    with Embedder(tmp_path / "model.plan") as embedder:
        assert embedder.backend.max_batch == 1
