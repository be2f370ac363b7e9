"""`doctor` on this machine, with broken packages, and on the fake GPU."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.engines import install_fake_gpu

from edgereid.doctor.diagnosis import find_blockers_by_job
from edgereid.doctor.isolation import run_in_subprocess
from edgereid.doctor.probes import PROBES

MODEL = Path(__file__).parents[2] / "released" / "423d8b4" / "sequence.onnx"
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the probes inherit the fake GPU through fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*"),
]


def run_doctor(fake_modules, tmp_path, *arguments):
    """Runs `doctor` in a subprocess in which `fake_modules` (name to source) shadow the installed ones."""
    for name, source in ({"torch": "raise ImportError('disabled for speed')"} | fake_modules).items():
        (tmp_path / f"{name}.py").write_text(source)
    command = [sys.executable, "-m", "edgereid", "doctor", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert not result.stderr
    return result


def test_doctor_output_fits_32_lines_and_includes_model_latency(tmp_path):
    result = run_doctor({}, tmp_path, MODEL)
    assert result.returncode == 0
    assert len(result.stdout.splitlines()) <= 32
    assert "yes  run .onnx on the CPU" in result.stdout
    assert "time on the CPU   backend ONNX Runtime" in result.stdout


@pytest.mark.parametrize(
    ("module", "source", "cause", "fix"),
    [
        ("onnxruntime", "import os; print('bad core', flush=True); os.abort()", "(Aborted): bad core", "pip uninstall"),
        ("cv2", "import ctypes; ctypes.string_at(0)", "Segmentation fault", "opencv-python-headless"),
        ("numpy", "raise SystemExit('wrong CPU')", "wrong CPU", "--force-reinstall numpy"),
        ("msgspec", "raise ImportError('undefined symbol')", "undefined symbol", "msgspec"),
    ],
)
def test_broken_package_is_reported_with_fix(tmp_path, module, source, cause, fix):
    result = run_doctor({module: source}, tmp_path, "--json")
    job = json.loads(result.stdout)["jobs"]["run .onnx on the CPU"]
    assert (result.returncode, job["works"], cause in job["cause"], fix in job["cure"]) == (0, False, True, True)


def test_missing_dla_compiler_is_reported_with_apt_package(tmp_path):
    fake_modules = {"tensorrt": "raise ImportError('libnvdla_compiler.so: cannot open shared object file')"}
    assert "sudo apt install nvidia-l4t-dla-compiler" in run_doctor(fake_modules, tmp_path).stdout


def test_doctor_exits_with_status_1_for_unreadable_model(tmp_path):
    (tmp_path / "model.onnx").write_text("<html>")
    result = run_doctor({}, tmp_path, "model.onnx")
    assert (result.returncode, "no ONNX file" in result.stdout) == (1, True)


def test_probe_subprocess_timeout_and_crash_are_returned_as_errors():
    assert run_in_subprocess(time.sleep, 60, timeout=0.2) == {"error": "timed out after 0.2 seconds"}
    assert run_in_subprocess(os._exit, 3) == {"error": "crashed (exit status 3)"}


@pytest.mark.parametrize("corrupt_batch_size", [None, 6])
def test_doctor_builds_verifies_and_benchmarks_engine_without_leaving_files(
    cli, monkeypatch, tmp_path, corrupt_batch_size
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PROBES, "torch", lambda: {"error": "disabled for speed"})
    fake = install_fake_gpu(monkeypatch)
    fake.max_batch = 32
    fake.corrupt_outputs = lambda inputs, outputs: (
        len(inputs["frames"]) == corrupt_batch_size and np.negative(outputs["embedding"], out=outputs["embedding"])
    )
    steps = json.loads(cli("doctor", MODEL, "--json", expect=int(bool(corrupt_batch_size))).stdout)["model"]
    assert steps["build"]["library"] == "tensorrt 10.3.0"
    if corrupt_batch_size:
        assert "batch size 6" in steps["check the engine"]["error"]
    else:
        assert steps["check the engine"]["lowest_cosine"] > 0.9999
        assert 0 < steps["time the engine"]["p50_ms"] <= steps["time the engine"]["p99_ms"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("system", "cuda", "fix"),
    [
        ({}, "12.4", '"edgereid[gpu-cuda12]"'),
        ({}, "13.0", '"edgereid[gpu]"'),
        ({}, "11.4", "upgrade the driver"),
        ({"jetson_linux": "36.4.0"}, "12.6", 'pip install "edgereid[jetson]"'),
    ],
)
def test_install_command_matches_driver_and_board(system, cuda, fix):
    probe_results = {name: {} for name in PROBES} | {"system": system, "driver": {"cuda": cuda}}
    probe_results["cuda_bindings"] = {"version": "13.0.1", "gpu": None}
    assert find_blockers_by_job(probe_results)["build and run engines"].fix.endswith(fix)
