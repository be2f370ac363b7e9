"""An engine does not need ONNX Runtime, and every command reports an error where importing it would abort.

CI also runs these on an emulated Orin, with 12 and with 8 cores online. Engines run on the GPU test double.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support.released import generate_crops

TESTS = Path(__file__).parents[1]
RELEASED = TESTS / "released" / "423d8b4"
ONLINE_CORES = os.environ.get("EDGEREID_ORIN_CORES")
needs_offline_cores = pytest.mark.skipif(ONLINE_CORES != "8", reason="needs the emulated Orin with 8 of 12 cores")
needs_orin = pytest.mark.skipif(not ONLINE_CORES, reason="needs the emulated Orin")
pytest.importorskip("onnx", reason="the double computes with onnx's reference evaluator here")


@pytest.fixture
def run_script_in_subprocess(tmp_path):
    """Runs a script in a fresh process, beside a model and a directory of crops."""
    shutil.copy(RELEASED / "sequence.onnx", tmp_path / "model.onnx")
    for index, crop in enumerate(generate_crops()):
        directory = tmp_path / "people" / "test" / str(index // 4) / f"door{index % 2}"
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(crop).save(directory / f"{index}.png")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])}
    return lambda script: subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


RUN_COMMANDS = """
import json, sys
from click.testing import CliRunner
from edgereid.cli import main
def run_commands(*lines):
    results = [CliRunner().invoke(main, line.split(), catch_exceptions=False) for line in lines]
    return [(result.exit_code, result.output) for result in results]
"""


def test_engine_builds_and_matches_stored_vectors_without_importing_onnx_runtime(run_script_in_subprocess):
    result = run_script_in_subprocess(f"""{RUN_COMMANDS}
import numpy, pytest
from support.engines import install_fake_gpu
from support.released import generate_crops, generate_sequences
from edgereid import Embedder, Gallery

install_fake_gpu(pytest.MonkeyPatch()).evaluator = "reference"
for status, output in run_commands(
    "build model.onnx --max-batch 8", "info model.onnx", "info model.plan", "bench --engine model.plan --seconds 0",
    "eval model.plan people", "embed model.plan people -o vectors.npz", "verify model.plan --against model.plan",
    "gallery add people.db model.plan first people/test/0", "gallery search people.db model.plan people/test/0",
    "gallery list people.db", "gallery remove people.db first",
):
    assert status == 0, output
with Embedder("model.plan") as embedder, Gallery("people.db", embedder) as gallery:
    vectors, tracks = embedder.embed(generate_sequences(), color="rgb"), embedder.tracks()
    for crop in generate_crops()[:11]:
        tracked = tracks.update(crop[:55, :21], [[0, 0, 21, 55]], [1], color="rgb").vectors
    gallery.add("known", tracked)
    names = [[match.name for match in matches] for matches in gallery.search([tracked[0], vectors[0]])]
assert "onnxruntime" not in sys.modules
print(json.dumps([vectors.tolist(), tracked.tolist(), names]))
""")
    assert result.returncode == 0, result.stderr
    vectors, tracked, names = json.loads(result.stdout)
    stored = json.loads((RELEASED / "exports.json").read_text())["sequence.onnx"]
    for actual, expected in zip(vectors + tracked, stored["vectors"] + stored["tracked"], strict=True):
        assert actual == pytest.approx(expected, abs=1e-5)
    assert names == [["known"], []]


@needs_offline_cores
def test_onnx_runtime_import_aborts_with_offline_cores(run_script_in_subprocess):
    assert run_script_in_subprocess("import onnxruntime").returncode == -6


@needs_offline_cores
def test_commands_report_remedy_instead_of_aborting_with_offline_cores(run_script_in_subprocess):
    dependent_commands = [
        *("bench --engine model.onnx", "eval model.onnx people", "embed model.onnx people -o vectors.npz"),
        *("verify model.onnx --against model.onnx", "gallery add people.db model.onnx first people"),
        "export external.onnx --normalize unit -o exported.onnx",
    ]
    other_commands = [
        "info model.onnx",
        "build model.onnx",
        "demo",
        "train people --recipe cet",
        "gallery list people.db",
    ]
    result = run_script_in_subprocess(f"""{RUN_COMMANDS}
import onnx
model = onnx.load("model.onnx")
del model.metadata_props[:]
onnx.save(model, "external.onnx")
print(json.dumps(run_commands(*{dependent_commands + other_commands})))
""")
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    for status, output in outcomes[: len(dependent_commands)]:
        (line,) = output.splitlines()
        assert (status, "4 CPU cores are switched off. Run sudo nvpmodel -m 0" in line) == (2, True)
    assert [status for status, _ in outcomes[len(dependent_commands) :]] == [0, 2, 2, 2, 2]


@needs_orin
def test_doctor_reports_jetson_version_offline_cores_and_supported_jobs(run_script_in_subprocess):
    result = run_script_in_subprocess(f"{RUN_COMMANDS}\nprint(run_commands('doctor --json')[0][1])")
    report = json.loads(result.stdout)
    system, on_cpu = report["machine"]["system"], report["jobs"]["run .onnx on the CPU"]
    assert (system["jetson_linux"], system["cores_switched_off"]) == ("36.4.0", 12 - int(ONLINE_CORES))
    assert "asimddp" in system["cpu_features"]
    assert on_cpu["works"] if ONLINE_CORES == "12" else "nvpmodel" in on_cpu["cause"]
    assert report["jobs"]["build and run engines"]["cure"] == "sudo apt install nvidia-jetpack"
