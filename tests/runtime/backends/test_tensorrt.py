"""The TensorRT backend: on the GPU test double, and on real hardware with `pytest -m gpu`."""

import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.engines import MAX_BATCH, install_fake_gpu, needs_gpu, write_fake_plan
from support.fake_gpu import Status
from support.fork import run_forking_script

from edgereid import CheckError, EdgeReidError, Embedder, build, verify
from edgereid_runtime.arrays import compute_row_cosines
from edgereid_runtime.backends.cuda import Gpu, load_driver
from edgereid_runtime.backends.tensorrt.backend import list_padded_batch_sizes
from edgereid_runtime.formats.onnx_structure import read_manifest
from edgereid_runtime.formats.plan import get_plan_record_path

STORED_MODEL_NAMES = {"hcstnet": "sequence.onnx", "cet": "projected-int8.onnx"}  # tiny, with the same graph inputs
REAL = pytest.param("real", marks=[pytest.mark.gpu, needs_gpu])


@pytest.fixture
def fake(monkeypatch):
    return install_fake_gpu(monkeypatch)


@pytest.fixture
def plan_path(fake, stored_model, tmp_path):
    return write_fake_plan(stored_model, tmp_path)


@pytest.fixture(scope="module")
def real_plans(get_export, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plans")

    def get_plan(precision="fp32", model="hcstnet"):
        if not (path := directory / f"{model}-{precision}.plan").exists():
            build(get_export(precision, "tensorrt", model), path, max_batch=MAX_BATCH)
        return path

    return get_plan


@pytest.fixture(params=["tensorrt", "tensorrt_rtx", "no capture", REAL])
def engine_and_reference(request, model, stored_model, tmp_path):
    """An engine, and its source model on ONNX Runtime. The test double runs a tiny stored model."""
    if request.param == "real":
        source, path = (
            request.getfixturevalue("get_export")(model=model),
            request.getfixturevalue("real_plans")(model=model),
        )
    else:
        request.getfixturevalue("fake").fails_capture = request.param == "no capture"
        source = stored_model.with_name(STORED_MODEL_NAMES[model])
        path = write_fake_plan(
            source, tmp_path, library="tensorrt_rtx" if request.param == "tensorrt_rtx" else "tensorrt"
        )
    with Embedder(path) as engine, Embedder(source) as reference:
        yield engine, reference


def assert_embeddings_match(actual, expected):
    assert actual.shape == expected.shape
    assert (compute_row_cosines(actual, expected) > 0.9999).all()


@pytest.mark.parametrize("model", ["hcstnet", "cet"])
class TestParityWithOnnxRuntime:
    def test_embeddings_match_onnx_runtime_for_any_sequence_count(self, engine_and_reference, crops):
        engine, reference = engine_and_reference
        for count in (0, 1, 5, MAX_BATCH, MAX_BATCH + 1, 3 * MAX_BATCH + 1, 5):
            sequences = [crops[i : i + (3 if i % 4 == 3 else 1)] for i in range(count)]
            assert_embeddings_match(engine.embed(sequences, color="rgb"), reference.embed(sequences, color="rgb"))

    def test_past_tokens_are_correct_in_padded_batches(self, engine_and_reference, frame_and_boxes):
        tracks, reference_tracks = (embedder.tracks() for embedder in engine_and_reference)
        frame, boxes = frame_and_boxes
        for step, count in enumerate([5, 7, 1, 8, 5, 5, 7, 3, 5, 5]):
            arguments = np.roll(frame, 64 * step, axis=1), boxes[:count], range(count)
            assert_embeddings_match(
                tracks.update(*arguments, color="rgb").vectors, reference_tracks.update(*arguments, color="rgb").vectors
            )

    def test_boxes_match_onnx_runtime_across_batches_and_threads(self, engine_and_reference, frame_and_boxes):
        engine, reference = engine_and_reference
        frame, boxes = frame_and_boxes
        jobs = [np.roll(np.tile(boxes, (4, 1)), count, axis=0)[:count] for count in (2 * MAX_BATCH + 1, 1, 5, 13, 12)]
        expected = np.vstack([reference.embed_boxes(frame, job, color="bgr").vectors for job in jobs])
        with ThreadPoolExecutor(4) as pool:
            for map_jobs in (map, pool.map):
                vectors = map_jobs(lambda job: engine.embed_boxes(frame, job, color="bgr").vectors, jobs)
                assert_embeddings_match(np.vstack(list(vectors)), expected)

    def test_concurrent_results_match_serial_results(self, engine_and_reference, crops):
        engine, _ = engine_and_reference
        jobs = [[crops[i : i + 1 + i % 7]] for i in range(16)]
        with ThreadPoolExecutor(4) as pool:
            parallel = list(pool.map(lambda job: engine.embed(job, color="rgb"), jobs))
        assert_embeddings_match(np.vstack(parallel), np.vstack([engine.embed(job, color="rgb") for job in jobs]))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("model", ["hcstnet", "cet"])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_real_fp16_and_int8_engines_pass_parity_check(real_plans, get_export, dataset_directory, model, precision):
    parity = verify(real_plans(precision, model), get_export(model=model), dataset_directory)
    assert parity.verdict != "failed", parity.reason
    assert not parity.simulated


@pytest.mark.gpu
@needs_gpu
def test_real_engine_memory_is_constant_and_freed_on_close(real_plans, crops):
    def get_used_bytes():
        with Gpu(0).make_current():
            _, free, total = load_driver().cuMemGetInfo()
        return np.array([total - free, psutil.Process().memory_info().rss])

    def measure_memory_growth(call_count):
        with Embedder(real_plans("fp16")) as engine:
            for index in range(call_count):
                engine.embed([crops[: 1 + index % 20]], color="rgb")
                if index == 100:
                    warm_bytes = get_used_bytes()
            return get_used_bytes() - warm_bytes

    measure_memory_growth(200)
    baseline_bytes = get_used_bytes()
    assert (measure_memory_growth(5000) < 32e6).all()
    assert (get_used_bytes() - baseline_bytes < 32e6).all()


@pytest.mark.gpu
@needs_gpu
def test_real_onnx_runtime_on_cuda_matches_cpu(get_export, embedder, crops):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    on_gpu = Embedder(get_export(), device="cuda")
    assert on_gpu.backend.device != "cpu"
    assert_embeddings_match(on_gpu.embed([crops[:11]], color="rgb"), embedder.embed([crops[:11]], color="rgb"))


@pytest.mark.parametrize("model", ["hcstnet", "cet"])
def test_onnx_runtime_on_cuda_pads_to_one_batch_size(fake, stored_model, frame_and_boxes, monkeypatch, model):
    """The session here is a test double that records how it was opened, and computes on the CPU."""
    onnxruntime, events = pytest.importorskip("onnxruntime"), []

    class FakeSession(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **settings):
            events.append(providers[0])
            super().__init__(model, options, providers[-1:], **settings)

        def get_providers(self):
            return ["CUDAExecutionProvider"]

        def run(self, names, inputs):
            events.append(len(inputs["frames"]))
            return super().run(names, inputs)

    path = stored_model.with_name(STORED_MODEL_NAMES[model])
    reference_tracks, (frame, boxes) = Embedder(path).tracks(), frame_and_boxes
    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: events.append("preload"))
    tracks = Embedder(path, device="cuda").tracks()
    for step, count in enumerate([5, 1, 16, 3, 9]):
        arguments = np.roll(frame, 64 * step, axis=1), np.tile(boxes, (2, 1))[:count], range(count)
        assert_embeddings_match(
            tracks.update(*arguments, color="rgb").vectors, reference_tracks.update(*arguments, color="rgb").vectors
        )
    preload, (_, options), *sizes = events
    assert (preload, options["cudnn_conv_algo_search"], set(sizes)) == ("preload", "HEURISTIC", {8})


@pytest.mark.parametrize("max_batch", [1, 2, 8, 13, 32, 1024])
def test_at_most_20_batch_sizes_keep_padding_under_one_third(max_batch):
    sizes = list_padded_batch_sizes(max_batch)
    assert sizes[-1] == max_batch
    assert len(sizes) <= 20
    assert all(frames > 2 / 3 * min(s for s in sizes if s >= frames) for frames in range(1, max_batch + 1))


def test_buffers_and_graphs_are_allocated_at_load(fake, plan_path, crops):
    engine = Embedder(plan_path)
    assert fake.cuda.count_calls("cuGraphInstantiate") == len(list_padded_batch_sizes(MAX_BATCH))
    fake.cuda.calls.clear()
    for count in range(1, MAX_BATCH + 1):
        engine.embed([[crop] for crop in crops[:count]], color="rgb")
    assert fake.cuda.count_calls("cuGraphLaunch") == MAX_BATCH
    assert not any(map(fake.cuda.count_calls, ["cuMemAlloc", "cuMemAllocHost", "cuStreamBeginCapture"]))


def test_steady_state_update_launches_one_graph_and_copies_no_padding(fake, plan_path, frame_and_boxes):
    engine = Embedder(plan_path)
    tracks, (frame, boxes) = engine.tracks(), frame_and_boxes
    for _ in range(9):
        fake.cuda.calls.clear()
        tracks.update(frame, boxes[:5], range(5), color="rgb")
    names = [name for name, _ in fake.cuda.calls]
    assert names == [
        "cuCtxPushCurrent",
        *["cuMemcpyHtoDAsync"] * 3,
        "cuGraphLaunch",
        *["cuMemcpyDtoHAsync"] * 2,
        "cuStreamSynchronize",
        "cuCtxPopCurrent",
    ]
    token_bytes = 4 * engine.manifest.token_width
    sizes = [arguments[2] for name, arguments in fake.cuda.calls if name.startswith("cuMemcpy")]
    assert sizes == [5 * 48 * 32 * 3, 5 * 7 * token_bytes, 6 * 8 * 4, 5 * token_bytes, 5 * token_bytes]


def test_boxes_are_uploaded_from_staging_frames_unless_those_are_reserved(fake, plan_path, frame_and_boxes):
    def embed_and_get_upload_address():
        fake.cuda.calls.clear()
        engine.embed_boxes(*frame_and_boxes, color="rgb")
        return next(arguments[1] for name, arguments in fake.cuda.calls if name == "cuMemcpyHtoDAsync")

    with Embedder(plan_path) as engine:
        with engine.backend.reserve_staging_frames() as staging_frames:
            assert embed_and_get_upload_address() != staging_frames.ctypes.data
        assert embed_and_get_upload_address() == staging_frames.ctypes.data
    with pytest.raises(EdgeReidError, match="closed"):
        engine.embed_boxes(*frame_and_boxes, color="rgb")


def test_close_frees_all_resources_and_later_calls_raise(fake, plan_path, crops):
    with Embedder(plan_path) as engine:
        engine.embed([crops[:5]], color="rgb")
        assert fake.cuda.live_resources
    engine.close()
    assert not fake.cuda.live_resources
    assert not fake.objects
    with pytest.raises(EdgeReidError, match="closed"):
        engine.embed([crops[:5]], color="rgb")


def test_garbage_collection_frees_all_resources(fake, plan_path):
    Embedder(plan_path)
    gc.collect()
    assert not fake.cuda.live_resources


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_garbage_collection_in_forked_child_makes_no_cuda_call(plan_path):
    script = """
        import pytest
        sys.path.insert(0, sys.argv[2])
        from support.engines import install_fake_gpu

        fake = install_fake_gpu(pytest.MonkeyPatch())
        engine = Embedder(sys.argv[1])
        fake.cuda.calls.clear()

        def collect_engine():
            del globals()["engine"]
            gc.collect()
            assert not fake.cuda.calls

        run_in_child(collect_engine)
    """
    run_forking_script(script, plan_path, Path(__file__).parents[2])


def test_device_index_selects_gpu_without_changing_thread_context(fake, plan_path, crops):
    engine = Embedder(plan_path, device="cuda:1")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.embed, [crops[:2]], color="rgb").result()
        assert pool.submit(lambda: fake.cuda.current_device).result() is fake.cuda.current_device is None
    assert engine.backend.device == "Test double 1"
    assert {device for device, _ in fake.cuda.live_resources.values()} == {1}
    with pytest.raises(EdgeReidError, match="no GPU 2"):
        Embedder(plan_path, device="cuda:2")


def test_querying_gpu_name_and_capability_creates_no_cuda_context(fake):
    assert (Gpu(1).name, Gpu(1).compute_capability) == ("Test double 1", "8.7")
    assert not fake.cuda.count_calls("cuDevicePrimaryCtxRetain")


def test_driver_of_older_cuda_major_version_is_rejected(fake, plan_path):
    fake.cuda.driver_version = 11080
    with pytest.raises(EdgeReidError, match="supports CUDA 11, and cuda-bindings is for 12"):
        Embedder(plan_path)


def test_rtx_runs_and_caches_only_specialized_kernels(fake, stored_model, tmp_path):
    with Embedder(write_fake_plan(stored_model, tmp_path, library="tensorrt_rtx")):
        assert fake.fallback_runs == 0
        assert (tmp_path / "model.kernels").read_bytes() == b"kernels" + bytes(list_padded_batch_sizes(MAX_BATCH))


def test_miscompiled_engine_fails_self_test(fake, plan_path):
    fake.corrupt_outputs = lambda _, outputs: outputs.update(embedding=np.roll(outputs["embedding"], 1, axis=1))
    with pytest.raises(CheckError, match=r"cosine -?0\.\d+.*self_test=False"):
        Embedder(plan_path)
    assert not fake.cuda.live_resources
    Embedder(plan_path, self_test=False).close()


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        ("cuInit", Status.CUDA_ERROR_NO_DEVICE, "Install a driver"),
        ("cuMemAlloc", Status.CUDA_ERROR_OUT_OF_MEMORY, "out of memory.*max_batch"),
        ("cuMemAllocHost", Status.CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
        ("cuStreamCreate", Status.CUDA_ERROR_LAUNCH_FAILED, "CUDA_ERROR_LAUNCH_FAILED"),
        ("cuMemcpyHtoDAsync", Status.CUDA_ERROR_LAUNCH_FAILED, "CUDA_ERROR_LAUNCH_FAILED"),
        ("cuGraphLaunch", Status.CUDA_ERROR_LAUNCH_FAILED, "CUDA_ERROR_LAUNCH_FAILED"),
    ],
)
def test_cuda_error_is_reported_and_leaks_nothing(fake, plan_path, function, status, message):
    fake.cuda.injected_errors[function] = status
    with pytest.raises(EdgeReidError, match=message):
        Embedder(plan_path)
    assert not fake.cuda.live_resources


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"library_version": "10.16.1"}, r"10\.16\.1.*10\.3\.0.*edgereid build"),
        ({"gpu": "Thor", "compute_capability": "11.0"}, "Thor.*Test double 0.*edgereid build"),
        ({"library": "tensorrt_rtx", "gpu": "Turing", "compute_capability": "7.5"}, "Turing.*Test double 0"),
        ({"version": 2}, "Upgrade edgereid"),
    ],
)
def test_incompatible_plan_error_names_both_environments(cli, fake, stored_model, tmp_path, overrides, message):
    with pytest.raises(EdgeReidError, match=message):
        Embedder(plan_path := write_fake_plan(stored_model, tmp_path, **overrides))
    assert re.search(message, cli("bench", "--engine", plan_path, expect=2).stderr)


def test_plan_record_with_manifest_of_another_model_is_rejected(fake, stored_model, tmp_path):
    other_model = stored_model.with_name(STORED_MODEL_NAMES["cet"])
    with pytest.raises(EdgeReidError, match="other inputs or outputs"):
        Embedder(write_fake_plan(other_model, tmp_path, manifest=read_manifest(stored_model)))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda plan_path: plan_path.write_bytes(plan_path.read_bytes()[:1000]), "cut off"),
        (lambda plan_path: plan_path.write_text("<html>"), "another build"),
        (lambda plan_path: get_plan_record_path(plan_path).unlink(), r"model\.plan\.json is missing"),
        (lambda plan_path: get_plan_record_path(plan_path).write_text("{"), "damaged"),
    ],
)
def test_corrupt_plan_is_rejected_before_any_cuda_call(fake, plan_path, corrupt, message):
    corrupt(plan_path)
    with pytest.raises(EdgeReidError, match=message):
        Embedder(plan_path)
    assert not fake.cuda.calls


@pytest.mark.parametrize(
    ("log_message", "message"),
    [("Serialization assertion failed", "assertion failed.*edgereid build"), ("OutOfMemory (2)", "max_batch")],
)
def test_tensorrt_log_message_is_included_in_error(fake, plan_path, log_message, message):
    fake.load_error = log_message
    with pytest.raises(EdgeReidError, match=message):
        Embedder(plan_path)


def test_unsupported_tensorrt_version_is_rejected(fake, plan_path):
    fake.tensorrt.__version__ = "8.6.2"
    with pytest.raises(EdgeReidError, match=r"8\.6\.2 is too old"):
        Embedder(plan_path)


def test_bench_vary_option_runs_multiple_batch_sizes(fake, plan_path, cli):
    sizes = set()
    fake.corrupt_outputs = lambda inputs, _: sizes.add(len(inputs["frames"])) if inputs["frames"].any() else None
    arguments = "--sequences", 6, "--frames", 1, "--vary", "--seconds", 0, "--no-self-test"
    assert "1 to 6 x 1 frames" in cli("bench", "--engine", plan_path, *arguments).stdout
    assert sizes == {1, 2, 3, 4, 6}


def test_bench_reports_gpu_and_jetson_power_mode(plan_path, cli, tmp_path, monkeypatch):
    (fake_nvpmodel := tmp_path / "nvpmodel").write_text("#!/bin/sh\necho 'NV Power Mode: 15W'\necho 0\n")
    fake_nvpmodel.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Test double 0, power mode 15W" in cli("bench", "--engine", plan_path, "--seconds", 0).stdout
