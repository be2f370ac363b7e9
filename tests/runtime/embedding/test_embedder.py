import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from PIL import Image
from support.engines import needs_no_gpu

from edgereid import CheckError, EdgeReidError, Embedder
from edgereid_runtime.arrays import compute_row_cosines, l2_normalize
from edgereid_runtime.backends.onnx_runtime import OnnxBackend
from edgereid_runtime.formats.onnx_structure import read_manifest


@pytest.fixture(scope="module")
def embedder(stored_model):
    """The tiny stored model, since these tests do not depend on accuracy."""
    return Embedder(stored_model, threads=1)


def test_batched_embeddings_match_individual_embeddings(sequence_or_image_embedder, crops):
    max_batch = sequence_or_image_embedder.backend.max_batch
    sequences = [crops[i : i + (11 if i % 9 == 8 else 1)] for i in range(3 * max_batch + 1)]
    individual = np.vstack([sequence_or_image_embedder.embed([sequence], color="rgb") for sequence in sequences])
    for count in (0, 1, max_batch, max_batch + 1, 3 * max_batch + 1):
        vectors = sequence_or_image_embedder.embed(sequences[:count], color="rgb")
        assert vectors.dtype == np.float32
        np.testing.assert_allclose(vectors, individual[:count], atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(individual, axis=1), 1, atol=1e-5)


def test_long_sequence_weights_all_frames_equally(sequence_or_image_embedder, crops):
    window, sequence = sequence_or_image_embedder.manifest.window, crops[:41]
    window_vectors = sequence_or_image_embedder.embed(
        [sequence[i : i + window] for i in range(0, 41, window)], color="rgb"
    )
    expected = l2_normalize(sum(window_vectors[frame // window] for frame in range(41)))
    np.testing.assert_allclose(sequence_or_image_embedder.embed([sequence], color="rgb")[0], expected, atol=1e-5)


def test_path_array_and_pil_crops_give_same_embedding(embedder, crops, tmp_path):
    rgb, path = crops[0], tmp_path / "crop.png"
    Image.fromarray(rgb).save(path)
    expected = embedder.embed([[rgb]], color="rgb")
    for crop in (path, str(path), rgb[..., ::-1]):
        np.testing.assert_array_equal(embedder.embed([[crop]], color="bgr"), expected)
    np.testing.assert_array_equal(embedder.embed(rgb[None, None], color="rgb"), expected)
    np.testing.assert_array_equal(embedder.embed([[Image.fromarray(rgb)]]), expected)
    assert compute_row_cosines(embedder.embed([[rgb]], color="bgr"), expected) < 0.999


def test_grayscale_array_needs_no_color_argument(embedder, crops):
    gray = crops[0][..., 0]
    expected = embedder.embed([[np.dstack([gray] * 3)]], color="rgb")
    for array in (gray, gray[..., None]):
        np.testing.assert_array_equal(embedder.embed([[array]]), expected)


@pytest.mark.parametrize(
    ("sequences", "color", "message"),
    [
        ([[np.zeros((9, 9, 3), np.float32)]], "rgb", "uint8"),
        ([[np.zeros((9, 9, 3), np.uint8)]], None, 'color="bgr"'),
        ([[np.zeros((9, 9, 3), np.uint8)]], "RGBA", 'color="bgr"'),
        ([[np.zeros((3, 9, 9), np.uint8)]], "rgb", r"\[H, W, 3\]"),
        ([[np.zeros((0, 9, 3), np.uint8)]], "rgb", r"\[H, W, 3\]"),
        ([np.zeros((9, 9, 3), np.uint8)], "rgb", r"embed\(\[\[crop\]\]\)"),
        (["crop.jpg"], "rgb", r"embed\(\[\[crop\]\]\)"),
        ([[]], "rgb", "empty"),
        ([[None]], "rgb", "NoneType"),
        ([["missing.jpg"]], "rgb", r"missing\.jpg"),
    ],
)
def test_invalid_input_raises_descriptive_error(embedder, sequences, color, message):
    with pytest.raises(EdgeReidError, match=message):
        embedder.embed(sequences, color=color)


def test_concurrent_results_match_serial_results(embedder, crops):
    jobs = [[crops[i : i + 1 + i % 9]] for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        parallel = list(pool.map(lambda job: embedder.embed(job, color="rgb"), jobs))
    np.testing.assert_array_equal(parallel, [embedder.embed(job, color="rgb") for job in jobs])


@pytest.mark.parametrize("architecture", ["hcstnet", "cet"])
@pytest.mark.parametrize("export_options", [("fp16", "tensorrt"), ("int8", "tensorrt"), ("int8", "cpu")])
def test_reduced_precision_export_shares_embedding_space(get_export, split, architecture, export_options):
    full, reduced = Embedder(get_export(model=architecture)), Embedder(get_export(*export_options, architecture))
    sequences = split.evaluation_set.items[:12]
    assert reduced.manifest.space == full.manifest.space
    assert compute_row_cosines(*(model.embed(sequences, color="rgb") for model in (full, reduced))).mean() > 0.99


def test_int8_embedding_is_independent_of_batch(get_export, crops):
    int8, sequences = Embedder(get_export("int8")), [[crop] for crop in crops[:17]]
    individual = np.vstack([int8.embed([sequence], color="rgb") for sequence in sequences])
    np.testing.assert_allclose(int8.embed(sequences, color="rgb"), individual, atol=1e-4)


@pytest.mark.parametrize(
    "corrupt_inputs",
    [
        lambda inputs: inputs | {"frames": np.ascontiguousarray(inputs["frames"][..., ::-1])},
        lambda inputs: inputs | {"past": np.zeros_like(inputs["past"])},
        lambda inputs: inputs | {"windows": np.maximum(inputs["windows"], 0)},
    ],
    ids=["swapped colors", "past ignored", "padding counted"],
)
def test_self_test_detects_faulty_backend(get_export, corrupt_inputs):
    backend = OnnxBackend(get_export())
    run = backend.run
    backend.run = lambda inputs: run(corrupt_inputs(inputs))
    with pytest.raises(CheckError, match="self-test failed"):
        Embedder(backend)


def test_nan_output_raises_check_error(stored_model, crops):
    embedder = Embedder(stored_model)
    run = embedder.backend.run
    embedder.backend.run = lambda inputs: {name: array * np.nan for name, array in run(inputs).items()}
    with pytest.raises(CheckError, match="non-finite"):
        embedder.embed([crops[:1]], color="rgb")


@needs_no_gpu
def test_cuda_device_raises_without_gpu(stored_model):
    with pytest.raises(EdgeReidError, match=r"CUDA|GPU"):
        Embedder(stored_model, device="cuda")


def test_cuda_device_raises_if_onnx_runtime_falls_back_to_cpu(stored_model, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs the CPU package")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.warns(UserWarning, match="CUDA"), pytest.raises(EdgeReidError, match="could not start on GPU 0"):
        Embedder(stored_model, device="cuda")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:5000], "cannot load"),
        (lambda data: b"<html>", "cannot load"),
        (lambda data: b"", "is empty"),
        (lambda data: data.replace(b'{"version":1,', b'{"version":2,'), "Upgrade edgereid"),
        (lambda data: data.replace(b'"height":48', b'"height":-1'), "damaged manifest"),
        (lambda data: data.replace(b"\x08edgereid\x12", b"\x08somebody\x12"), "no edgereid manifest"),
    ],
)
def test_corrupt_model_file_raises_descriptive_error(cli, stored_model, tmp_path, corrupt, message):
    (path := tmp_path / "model.onnx").write_bytes(corrupt(stored_model.read_bytes()))
    with pytest.raises(EdgeReidError, match=message):
        Embedder(path)
    assert message in cli("bench", "--engine", path, expect=2).stderr


def test_manifest_round_trips_through_json(get_export):
    manifest = read_manifest(get_export())
    assert msgspec.json.decode(msgspec.json.encode(manifest), type=type(manifest)) == manifest


def test_loading_export_imports_no_training_packages_and_disables_telemetry(stored_model, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = f"""
import os, sys, edgereid, edgereid.cli
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" not in sys.modules
edgereid.Embedder({str(stored_model)!r})
assert not {{"torch", "onnx", "onnx_ir"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind, which emulates a CPU without VNNI")
def test_int8_embedding_on_cpu_without_vnni_matches_native_cpu(stored_model, crops, tmp_path):
    """Without the workaround for saturation, the cosine is 0.9988."""
    path = stored_model.with_name("projected-int8.onnx")
    np.save(tmp_path / "crop.npy", crops[0])
    script = f"""
import numpy, edgereid, edgereid_runtime.backends.onnx_runtime as backend
assert backend.has_int8_saturation(), "valgrind no longer emulates a CPU without VNNI"
embedder = edgereid.Embedder({str(path)!r}, threads=1, self_test=False)
numpy.save("vector.npy", embedder.embed([[numpy.load("crop.npy")]], color="rgb"))
"""
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", script], check=True, cwd=tmp_path)
    native = Embedder(path).embed([crops[:1]], color="rgb")
    assert compute_row_cosines(np.load(tmp_path / "vector.npy"), native) > 0.9995
