"""The OpenVINO backend, compared with ONNX Runtime."""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from edgereid import EdgeReidError, Embedder
from edgereid_runtime.arrays import compute_row_cosines
from edgereid_runtime.backends import openvino as openvino_backend
from edgereid_runtime.backends.openvino import OpenVinoBackend
from edgereid_runtime.backends.openvino_library import load_openvino
from edgereid_runtime.embedding import backend_selection

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs the openvino extra")
MODEL = Path(__file__).parents[2] / "released" / "423d8b4" / "sequence.onnx"


def run_script_without_network(script, home):
    """Runs a script that cannot reach the network, with no opt-out of telemetry."""
    guard = """
import os, sys
def exit_on_network_event(event, arguments):
    if event.startswith(("socket.getaddrinfo", "socket.connect", "socket.send", "urllib.")):
        os._exit(9)
sys.addaudithook(exit_on_network_event)
"""
    unset = "CI", "ORT_DISABLE_TELEMETRY", "EDGEREID_BACKEND", "XDG_CACHE_HOME"
    environment = {name: value for name, value in os.environ.items() if name not in unset} | {"HOME": str(home)}
    if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("needs permission to make a network namespace")
    subprocess.run(["unshare", "-rn", sys.executable, "-c", guard + script], env=environment, check=True, timeout=120)


@pytest.mark.parametrize(("model", "threads"), [("hcstnet", 2), ("cet", 3), ("stored", 1)])
def test_fp32_matches_onnx_runtime_at_any_batch_size_from_any_thread(
    get_export, stored_model, crops, frame_and_boxes, model, threads
):
    path = stored_model if model == "stored" else get_export(model=model)
    candidate, reference = Embedder(OpenVinoBackend(path, threads)), Embedder(path)
    jobs = [[crops[i : i + 1 + i % 3] for i in range(count)] for count in (1, 2, 3, 4, 5, 9, 20)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: candidate.embed(job, color="rgb"), jobs))
    for job, vectors in zip(jobs, results, strict=True):
        np.testing.assert_allclose(vectors, reference.embed(job, color="rgb"), atol=2e-5)
    (frame, boxes), pair = frame_and_boxes, (candidate.tracks(), reference.tracks())
    for count in (8, 3, 5):
        actual, expected = (tracks.update(frame, boxes[:count] + count, range(count), color="rgb") for tracks in pair)
        np.testing.assert_allclose(actual.vectors, expected.vectors, atol=2e-5)
    candidate.close()
    with pytest.raises(EdgeReidError, match="closed"):
        candidate.embed(jobs[0], color="rgb")


@pytest.mark.parametrize("export_options", [("fp16", "tensorrt"), ("int8", "cpu")])
def test_fp16_and_int8_match_onnx_runtime(get_export, split, export_options):
    pair = Embedder(get_export(*export_options), backend="openvino", threads=1), Embedder(get_export(*export_options))
    assert (
        compute_row_cosines(*(runner.embed(split.evaluation_set.items[:12], color="rgb") for runner in pair)).mean()
        > 0.995
    )


def test_older_int8_export_is_rejected_on_cpu_without_vnni(stored_model, monkeypatch):
    monkeypatch.setattr(openvino_backend, "has_int8_saturation", lambda: True)
    with pytest.raises(EdgeReidError, match="without VNNI"):
        Embedder(stored_model.with_name("projected-int8.onnx"), backend="openvino")


def test_bf16_below_min_cosine_falls_back_to_fp32(get_export, embedder, crops, monkeypatch):
    if not openvino_backend.has_bf16_instructions(load_openvino().Core()):
        pytest.skip("needs a CPU with bf16")
    bf16_embedder = Embedder(get_export(), backend="openvino", threads=1)
    if not bf16_embedder.backend.bf16:
        pytest.skip("needs a model that meets the minimum cosine in bf16")
    monkeypatch.setattr(backend_selection, "FP16_MIN_COSINE", 1 - 1e-7)
    fp32_embedder = Embedder(get_export(), backend="openvino", threads=1)
    expected = embedder.embed([crops[:8]], color="rgb")
    errors = [
        np.abs(runner.embed([crops[:8]], color="rgb") - expected).max() for runner in (fp32_embedder, bf16_embedder)
    ]
    assert not fp32_embedder.backend.bf16
    assert errors[0] < 2e-5 < errors[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_norm_first", [True, False])
def test_openvino_uses_bf16_only_if_instance_norm_is_accurate_on_dark_crops(cli, tmp_path, is_norm_first):
    """An instance norm amplifies the rounding error of bf16 in a dim crop, whether before or after the first layer."""
    if not openvino_backend.has_bf16_instructions(load_openvino().Core()):
        pytest.skip("needs a CPU with bf16")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    norm, convolution = torch.nn.InstanceNorm2d(3), torch.nn.Conv2d(3, 3, 1)
    network = torch.nn.Sequential(
        *((norm, convolution) if is_norm_first else (convolution, norm)), torch.nn.Conv2d(3, 8, 8, 8)
    )
    external_path, exported_path = tmp_path / "external.onnx", tmp_path / "exported.onnx"
    torch.onnx.export(
        network.append(torch.nn.Flatten()).eval(), (torch.zeros(1, 3, 32, 16),), external_path, dynamo=False
    )
    cli("export", external_path, "--normalize", "imagenet", "--target", "cpu", "-o", exported_path)
    dim_crops = [[crop] for crop in np.random.RandomState(0).randint(0, 12, (8, 32, 16), np.uint8)]
    candidate, reference = Embedder(exported_path, backend="openvino", threads=1), Embedder(exported_path)
    assert compute_row_cosines(candidate.embed(dim_crops), reference.embed(dim_crops)).mean() > 0.999
    assert candidate.backend.bf16 == is_norm_first


def test_verify_runs_openvino_only_with_backend_option_and_keeps_fp32_reference(
    cli, stored_model, dataset_directory, monkeypatch
):
    monkeypatch.setenv("EDGEREID_BACKEND", "openvino")
    command = (
        "verify",
        stored_model,
        "--against",
        stored_model,
        "--data",
        dataset_directory / "test" / "person64",
        "--json",
    )
    assert json.loads(cli(*command).stdout)["lowest_cosine"] > 1 - 1e-6
    parity = json.loads(cli(*command, "--backend", "openvino", "--threads", 1).stdout)
    assert parity["verdict"] != "failed"
    assert (parity["lowest_cosine"] < 1 - 1e-6) == Embedder(stored_model, threads=1).backend.bf16


@pytest.mark.slow
def test_import_has_no_telemetry_or_side_effects_and_keeps_converter_usable(tmp_path):
    script = f"""
import cv2, numpy
from edgereid import Embedder
before = dict(os.environ)
embedder = Embedder({str(MODEL)!r}, backend="openvino")
embedder.embed([[numpy.zeros((64, 32), numpy.uint8)]])
assert "openvino" in sys.modules and "openvino_telemetry" not in sys.modules
assert dict(os.environ) == before and not os.listdir(os.environ["HOME"])

os.environ["CI"] = "true"  # the application's own opt-out
import openvino
from openvino import convert_model
assert convert_model({str(MODEL)!r}).outputs and openvino.tools.ovc.convert_model is convert_model
assert not hasattr(openvino, "nonsense")
"""
    run_script_without_network(script, tmp_path)


@pytest.mark.slow
def test_forked_child_falls_back_to_onnx_runtime_but_raises_if_openvino_was_requested(tmp_path):
    script = f"""
import edgereid, numpy
from edgereid_runtime.embedding import backend_selection
backend_selection._MAX_LATENCY_RATIO = float("inf")  # selects OpenVINO regardless of timing
job = [[numpy.zeros((64, 32), numpy.uint8)]] * 4
forced, automatic = (edgereid.Embedder({str(MODEL)!r}, backend=name) for name in ("openvino", None))
expected = automatic.embed(job)
automatic.warm_up()
assert automatic.backend.name == "OpenVINO"
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
opened_in_child = edgereid.Embedder({str(MODEL)!r})
opened_in_child.warm_up()
assert all(numpy.array_equal(embedder.embed(job), expected) for embedder in (automatic, opened_in_child))
try:
    forced.embed(job)
except edgereid.EdgeReidError as error:
    os._exit("spawn" not in str(error))
os._exit(1)
"""
    run_script_without_network(script, tmp_path)
