"""The commands that run on a device without torch or onnx."""

import importlib.resources
import importlib.util
import itertools
import json
import re
import shutil
import sys

import numpy as np
import pytest
from support.engines import needs_no_gpu, write_fake_plan

from edgereid import Embedder, verify
from edgereid.cli import main
from edgereid_runtime.backends.openvino import has_bf16_instructions
from edgereid_runtime.backends.openvino_library import load_openvino


def test_eval_reports_each_modality_and_protocol(cli, get_export, dataset_directory):
    result = json.loads(cli("eval", get_export(), dataset_directory, "--json").stdout)
    assert (result["queries"], result["skipped_queries"]) == (60, 0)
    assert 30 < result["map"] <= 100
    assert {name: scores["queries"] for name, scores in result["modalities"].items()} == {"day": 40, "cross": 20}
    table = cli("eval", get_export(), dataset_directory).stdout
    assert all(text in table for text in (f"{result['map']:.2f}", "across cameras", "precision averaged at each hit"))


def test_verify_reports_confidence_intervals_and_marks_result_as_simulated(cli, get_export, dataset_directory):
    arguments = (
        "verify",
        get_export("int8", "tensorrt"),
        "--against",
        get_export(),
        "--data",
        dataset_directory,
        "--max-drop",
        10,
    )
    result = json.loads(cli(*arguments, "--json").stdout)
    assert (result["simulated"], list(result["accuracy"])) == (True, ["all", "day", "cross"])
    for accuracy in result["accuracy"].values():
        low, high = accuracy["map"]["interval"]
        assert low <= accuracy["map"]["model"] - accuracy["map"]["reference"] <= high


def test_strict_verify_fails_inconclusive_parity(cli, get_export, dataset_directory):
    arguments = "verify", get_export(), "--against", get_export(), "--strict"
    assert "proved: mAP drops by at most 0.1" in cli(*arguments, "--data", dataset_directory).stdout
    assert "Parity unproved" in cli(*arguments, expect=1).stderr


def test_verify_without_data_reports_unknown_accuracy_for_fp16_and_rejects_int8(cli, get_export):
    assert "nothing of its accuracy" in cli("verify", get_export("fp16", "tensorrt"), "--against", get_export()).stdout
    assert "--data" in cli("verify", get_export("int8"), "--against", get_export(), expect=2).stderr


def test_verify_function_accepts_unlabeled_crops(get_export, dataset_directory):
    sequence_directory = dataset_directory / "test" / "person64" / "day1"
    parity = verify(get_export(), get_export(), sequence_directory)
    assert (parity.verdict, parity.data, parity.sequences) == ("unproved", "unlabelled", 8)
    for pair in itertools.permutations([get_export("int8"), get_export()]):
        assert verify(*pair, sequence_directory).sequences == 3  # an export would calibrate on the first five


def test_parity_report_is_self_contained_and_escapes_names(cli, get_export, dataset_directory, tmp_path):
    for person in (dataset_directory / "test").iterdir():  # all of them, since among a few INT8 may change no ranking
        shutil.copytree(person, tmp_path / "data" / "test" / f"&lt;b onload={person.name}")
    report = tmp_path / "report.html"
    cli(
        "verify",
        get_export("int8"),
        "--against",
        get_export(),
        "--data",
        tmp_path / "data",
        "--report",
        report,
        "--max-drop",
        50,
    )
    page = report.read_text("utf-8")
    assert page.count("<svg") == 3
    assert page.count("<img") == page.count('src="data:image/jpeg') > 6
    assert "&amp;lt;b onload" in page
    assert "http:" not in page


def test_parity_report_omits_unchanged_queries_and_has_round_ticks(cli, get_export, dataset_directory, tmp_path):
    cli(
        "verify",
        get_export(),
        "--against",
        get_export(),
        "--data",
        dataset_directory,
        "--report",
        tmp_path / "report.html",
    )
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<img" not in page
    ticks = re.findall(r">([\d.]+)</text>", page.partition("</svg>")[0])
    assert ticks[:5] == ["0", "5", "10", "15", "20"]
    assert all(float(tick) % 2 == 0 or float(tick) % 5 == 0 for tick in ticks)


def test_bench_reports_latency_breakdown_and_device(cli, get_export):
    result = json.loads(cli("bench", "--engine", get_export("int8"), "--sequences", 2, "--seconds", 0, "--json").stdout)
    assert (result["device"], result["precision"], result["simulated"]) == ("cpu", "int8", False)
    latency = result["latency_ms"]
    assert 0 < result["preprocessing_ms"]["p50"] < latency["p50"] <= latency["p95"] <= latency["p99"]
    assert 0 < result["inference_ms"]["p50"] < latency["p50"]
    assert result["frames_per_second"] == pytest.approx(8 * result["sequences_per_second"])
    assert "simulated" in cli("bench", "--engine", get_export("fp16", "tensorrt"), "--seconds", 0).stdout


def test_bench_reports_backend_and_compute_precision(cli, get_export, stored_model):
    def get_backend_and_arithmetic(model, *arguments):
        result = json.loads(cli("bench", "--engine", model, "--seconds", 0, "--json", *arguments).stdout)
        return result["backend"], result["arithmetic"]

    assert get_backend_and_arithmetic(get_export("fp16", "tensorrt")) == ("ONNX Runtime", "fp32")
    assert get_backend_and_arithmetic(stored_model.with_name("projected-int8.onnx")) == (
        "ONNX Runtime",
        "int8 and fp32",
    )
    if importlib.util.find_spec("openvino"):
        floats = "bf16" if has_bf16_instructions(load_openvino().Core()) else "fp32"
        assert get_backend_and_arithmetic(stored_model, "--backend", "openvino") == ("OpenVINO", floats)


def test_bench_estimates_camera_capacity_and_embeds_more_boxes_at_shorter_dwell_time(cli, stored_model):
    command = "bench", "--engine", stored_model, "--tracks", 3, "--fps", 10, "--seconds", 0
    short_stay, long_stay = (json.loads(cli(*command, "--stay", stay, "--json").stdout) for stay in (1, 6))
    assert (short_stay["calls"], long_stay["calls"]) == (10, 60)
    assert long_stay["cameras"] * 3 * 10 == pytest.approx(long_stay["sequences_per_second"])
    embedded = [result["frames_per_second"] / result["sequences_per_second"] for result in (long_stay, short_stay)]
    assert 0 < 2 * embedded[0] < embedded[1] <= 1
    assert "each replaced by a new identity after 1 s" in cli(*command, "--stay", 1).stdout
    assert "Omit --sequences" in cli(*command, "--sequences", 2, expect=2).stderr
    assert "need --tracks" in cli("bench", "--engine", stored_model, "--fps", 25, expect=2).stderr


@needs_no_gpu
def test_engine_file_supports_info_but_not_inference_without_gpu(cli, stored_model, tmp_path):
    pytest.importorskip("cuda.bindings")
    plan = write_fake_plan(stored_model, tmp_path)
    assert json.loads(cli("info", plan, "--json").stdout)["engine"]["max_batch"] == 12
    (line,) = cli("bench", "--engine", plan, expect=2).stderr.splitlines()
    assert "No NVIDIA GPU is usable" in line


def test_missing_engine_error_suggests_build_command(cli, stored_model):
    assert (
        f"edgereid build {stored_model}" in cli("bench", "--engine", stored_model.with_suffix(".plan"), expect=2).stderr
    )


def test_embed_accepts_files_and_directories(cli, stored_model, dataset_directory, tmp_path):
    person, output = dataset_directory / "test" / "person64", tmp_path / "vectors.npz"
    cli("embed", stored_model, person, person / "day1" / "3.jpg", "-o", output)
    stored = np.load(output)
    assert stored["paths"].tolist() == [str(person / name) for name in ("day1", "day2", "night", "day1/3.jpg")]
    sequences = [sorted((person / "day2").iterdir()), [person / "day1" / "3.jpg"]]
    np.testing.assert_allclose(stored["vectors"][[1, 3]], Embedder(stored_model).embed(sequences), atol=1e-5)
    cli("embed", stored_model, person, "--stills", "-o", output)
    assert len(np.load(output)["vectors"]) == 24


def test_gallery_add_list_search_and_remove(cli, get_export, stored_model, dataset_directory, tmp_path):
    file, sequence_directory = tmp_path / "people.db", dataset_directory / "test" / "person64" / "day1"
    assert "no gallery" in cli("gallery", "search", file, get_export(), sequence_directory, expect=2).stderr
    cli("gallery", "add", file, get_export(), "[red]:smile:", sequence_directory)
    assert "[red]:smile:" in cli("gallery", "list", file).stdout
    (found,) = json.loads(cli("gallery", "search", file, get_export("int8"), sequence_directory, "--json").stdout)
    assert [match["name"] for match in found["matches"]] == ["[red]:smile:"]
    for command in (["add", file, stored_model, "other"], ["search", file, stored_model]):
        assert "embedding space" in cli("gallery", *command, sequence_directory, expect=2).stderr
    cli("gallery", "remove", file, "[red]:smile:")
    assert "(unknown)" in cli("gallery", "search", file, get_export(), sequence_directory).stdout
    cli("gallery", "remove", file, "[red]:smile:", expect=2)


@pytest.mark.parametrize("command", ["demo", "train people --recipe cet", "export ckpt.pt", "info ckpt.pt"])
@pytest.mark.parametrize(("missing", "extras"), [(["torch", "onnx_ir"], "train"), (["torch", "cv2"], "cpu,train")])
def test_missing_extras_are_listed_in_one_line(cli, command, missing, extras, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ckpt.pt").touch()
    for module in missing:
        monkeypatch.setitem(sys.modules, module, None)
    (line,) = cli(*command.split(), expect=2).stderr.splitlines()
    assert f'pip install "edgereid[{extras}]"' in line


@pytest.mark.parametrize(
    "command", [*main.commands, *(f"gallery {name}" for name in main.commands["gallery"].commands)]
)
def test_command_help_has_example(cli, command):
    assert f"Example: edgereid {command}" in cli(*command.split(), "--help").stdout


@pytest.mark.parametrize("package", ["edgereid", "edgereid_runtime", "edgereid_export", "edgereid_calibration"])
def test_package_has_py_typed_marker(package):
    assert (importlib.resources.files(package) / "py.typed").is_file()
