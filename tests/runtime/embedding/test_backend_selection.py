"""Backend selection for an .onnx file. Auto-tuning runs on test doubles with a fake clock, so nothing is timed."""

import importlib.util
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from edgereid import EdgeReidError, Embedder
from edgereid_runtime.backends import openvino as openvino_backend
from edgereid_runtime.backends.onnx_runtime import OnnxBackend
from edgereid_runtime.embedding import loaded_model
from edgereid_runtime.embedding.backend_selection import LONG_JOB_CROPS
from edgereid_runtime.formats.onnx_structure import read_manifest
from edgereid_runtime.system import timing

RELEASED = Path(__file__).parents[2] / "released" / "423d8b4"
MODEL = RELEASED / "sequence.onnx"
CROP = np.random.RandomState(0).randint(0, 256, (64, 32), np.uint8)
CLIP = [CROP] * 8
LONG_JOB = [CLIP] * (LONG_JOB_CROPS // len(CLIP))
needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs the openvino extra")


class FakeBackend(OnnxBackend):
    """A test double that adds `get_error(frames)` to the embeddings, and advances a fake clock on each call."""

    def __init__(self, name, clock, latency_s, get_error=lambda frames: 0, bf16=False):
        super().__init__(MODEL, threads=1)
        self.name, self.bf16, self.call_count = name, bf16, 0
        self._clock, self._latency_s, self._get_error = clock, latency_s, get_error

    def run(self, inputs):
        self._clock.now += self._latency_s
        self.call_count += 1
        outputs = super().run(inputs)
        return outputs | {"embedding": outputs["embedding"] + np.float32(self._get_error(inputs["frames"]))}


@pytest.fixture(autouse=True)
def isolate_backend_selection_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("EDGEREID_BACKEND", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def open_embedder_with_fake_backends(monkeypatch):
    """Opens an Embedder on test doubles, and returns it with the list of OpenVINO doubles that it has compiled.

    The ONNX Runtime double has a latency of 1 s.
    """
    clock, find_spec = SimpleNamespace(now=0.0), importlib.util.find_spec
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: find_spec("numpy" if name == "openvino" else name))
    monkeypatch.setattr(loaded_model, "open_backend", lambda *_: FakeBackend("ONNX Runtime", clock, 1))

    def open_with_doubles(openvino_latency_s, fp32_error=1e-4, get_bf16_error=None):
        compiled_backends = []

        def compile_backend(path, threads, bf16=False):
            bf16 = bf16 and get_bf16_error is not None
            get_error = get_bf16_error if bf16 else lambda frames: fp32_error
            compiled_backends.append(FakeBackend("OpenVINO", clock, openvino_latency_s, get_error, bf16))
            return compiled_backends[-1]

        monkeypatch.setattr(openvino_backend, "OpenVinoBackend", compile_backend)
        return Embedder(MODEL, threads=1), compiled_backends

    return open_with_doubles


def compute_embedding_offset_for_cosine(cosine):
    return np.tan(np.arccos(cosine)) / read_manifest(MODEL).embedding_width ** 0.5


@pytest.mark.parametrize(
    "start_job",
    [
        Embedder.warm_up,
        Embedder.tracks,
        lambda embedder: embedder.embed(LONG_JOB),
    ],
    ids=["warm_up", "tracks", "embed"],
)
def test_long_job_selects_faster_backend_once_before_first_inference(open_embedder_with_fake_backends, start_job):
    embedder, compiled_backends = open_embedder_with_fake_backends(openvino_latency_s=0.5)
    reference, run_reference, reference_frames = embedder.backend, embedder.backend.run, []
    reference.run = lambda inputs: reference_frames.extend(inputs["frames"]) or run_reference(inputs)
    for _ in range(2):
        start_job(embedder)
        assert (embedder.backend.name, len(compiled_backends)) == ("OpenVINO", 1)
    assert reference_frames
    assert not any((frame[..., 0] == frame[..., 1]).all() for frame in reference_frames), "it embedded the gray crop"


def test_embed_boxes_selects_backend_at_second_call(open_embedder_with_fake_backends):
    embedder, compiled_backends = open_embedder_with_fake_backends(openvino_latency_s=0.5)
    compile_counts = []
    for _ in range(3):
        embedder.embed_boxes(CROP, [[0, 0, 32, 64]])
        compile_counts.append(len(compiled_backends))
    assert (compile_counts, embedder.backend.name) == ([0, 1, 1], "OpenVINO")


def test_small_embed_calls_never_compile_openvino_or_write_cache(open_embedder_with_fake_backends, tmp_path):
    embedder, compiled_backends = open_embedder_with_fake_backends(openvino_latency_s=0.5)
    for _ in range(3):
        embedder.embed(LONG_JOB[1:])
    embedder.close()
    assert (compiled_backends, list(tmp_path.iterdir())) == ([], [])


def test_backend_does_not_change_during_embed_call(open_embedder_with_fake_backends):
    embedder, _ = open_embedder_with_fake_backends(openvino_latency_s=0.5)

    def generate_clips():
        yield from [CLIP] * 6
        embedder.warm_up()  # as another thread might
        yield from [CLIP] * 6

    vectors = embedder.embed(generate_clips())
    assert (vectors == vectors[0]).all()
    assert (embedder.embed([CLIP]) != vectors[0]).any()


def test_cached_selection_is_reused_without_timing(open_embedder_with_fake_backends):
    expected = open_embedder_with_fake_backends(openvino_latency_s=0.5)[0].embed(LONG_JOB)
    embedder, _ = open_embedder_with_fake_backends(openvino_latency_s=1.1)  # timing would now select ONNX Runtime
    np.testing.assert_array_equal(embedder.embed(LONG_JOB), expected)
    assert embedder.backend.name == "OpenVINO"


def test_slower_backend_is_compiled_only_in_first_run(open_embedder_with_fake_backends):
    for expected_count in (1, 0):
        embedder, compiled_backends = open_embedder_with_fake_backends(openvino_latency_s=1.5)
        embedder.warm_up()
        assert (embedder.backend.name, len(compiled_backends)) == ("ONNX Runtime", expected_count)


@pytest.mark.parametrize("cosine", [0.995, 0.9, np.nan])
def test_faster_backend_below_min_cosine_is_rejected(open_embedder_with_fake_backends, cosine):
    embedder, _ = open_embedder_with_fake_backends(
        openvino_latency_s=0.1, fp32_error=compute_embedding_offset_for_cosine(cosine)
    )
    expected = embedder.embed([CLIP])
    embedder.warm_up()
    assert embedder.backend.name == "ONNX Runtime"
    np.testing.assert_array_equal(embedder.embed([CLIP]), expected)


@pytest.mark.parametrize(
    ("day_cosine", "night_cosine", "expected_bf16"), [(0.9995, 0.9995, True), (0.9995, 0.995, False), (0.995, 1, False)]
)
def test_bf16_below_min_cosine_falls_back_to_fp32(
    open_embedder_with_fake_backends, day_cosine, night_cosine, expected_bf16
):
    day_error, night_error = map(compute_embedding_offset_for_cosine, (day_cosine, night_cosine))
    embedder, _ = open_embedder_with_fake_backends(
        0.5, get_bf16_error=lambda frames: night_error if frames.max() < 32 else day_error
    )
    embedder.warm_up()
    assert (embedder.backend.name, embedder.backend.bf16) == ("OpenVINO", expected_bf16)


def test_faster_backend_is_selected_when_cache_is_unwritable(open_embedder_with_fake_backends, tmp_path):
    (tmp_path / "cache").write_text("a file, so that even root cannot create the directory")
    embedder, _ = open_embedder_with_fake_backends(openvino_latency_s=0.5)
    embedder.warm_up()
    assert embedder.backend.name == "OpenVINO"


def test_warm_up_after_close_compiles_no_backend(open_embedder_with_fake_backends):
    embedder, compiled_backends = open_embedder_with_fake_backends(openvino_latency_s=0.5)
    embedder.close()
    embedder.warm_up()
    assert not compiled_backends


@needs_openvino
@pytest.mark.parametrize("replace", [Path.unlink, lambda path: shutil.copy(RELEASED / "projected-int8.onnx", path)])
def test_file_replaced_after_load_does_not_change_embeddings(tmp_path, replace):
    embedder = Embedder(path := Path(shutil.copy(MODEL, tmp_path)), threads=1)
    expected = embedder.embed([CLIP])
    replace(path)
    embedder.warm_up()
    np.testing.assert_array_equal(embedder.embed([CLIP]), expected)
    assert embedder.backend.name == "ONNX Runtime"


@needs_openvino
def test_backend_argument_overrides_environment(monkeypatch):
    monkeypatch.setenv("EDGEREID_BACKEND", "openvino")
    assert Embedder(MODEL, threads=1).backend.name == "OpenVINO"
    assert isinstance(Embedder(MODEL, backend="onnxruntime").backend, OnnxBackend)


def test_requested_backend_is_not_auto_tuned(open_embedder_with_fake_backends, monkeypatch):
    monkeypatch.setenv("EDGEREID_BACKEND", "onnxruntime")
    embedder, compiled_backends = open_embedder_with_fake_backends(openvino_latency_s=0.5)
    embedder.warm_up()
    assert (embedder.backend.name, compiled_backends) == ("ONNX Runtime", [])


def test_unknown_incompatible_or_uninstalled_backend_is_rejected(monkeypatch, tmp_path):
    (plan := tmp_path / "model.plan").touch()
    for model, arguments, message in [
        (MODEL, {"backend": "vino"}, 'must be "onnxruntime" or "openvino"'),
        (MODEL, {"backend": "openvino", "device": "cuda"}, "runs on the CPU"),
        (plan, {"backend": "onnxruntime"}, "Leave it out"),
    ]:
        with pytest.raises(EdgeReidError, match=message):
            Embedder(model, **arguments)
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "openvino" else find_spec(name))
    (embedder := Embedder(MODEL)).warm_up()
    assert isinstance(embedder.backend, OnnxBackend)
    with pytest.raises(EdgeReidError, match=r"edgereid\[openvino\]"):
        Embedder(MODEL, backend="openvino")
