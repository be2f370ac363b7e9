"""Interrupted commands preserve existing files, and no command uses the network."""

import os
import re
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
from support.engines import needs_rtx, write_fake_plan
from support.models import TINY_HCSTNET
from support.videos import write_two_camera_recordings

from edgereid_runtime.formats.plan import read_plan
from edgereid_runtime.system.files import atomic_write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits, signals and namespaces")


@pytest.fixture
def commands_by_output_file(dataset_directory, stored_model):
    """Returns command lines by output file name."""
    settings = [f"--set={setting}" for setting in TINY_HCSTNET]
    return {
        "out.pt": [
            "train",
            dataset_directory,
            "--recipe",
            "hcstnet-small",
            *settings,
            "--max-steps",
            1,
            "-o",
            "out.pt",
        ],
        "out.onnx": ["export", stored_model, "--target", "cpu", "-o", "out.onnx"],
        "out.plan": ["build", stored_model, "-o", "out.plan"],
        "out.npz": ["embed", stored_model, dataset_directory / "test", "-o", "out.npz"],
    }


OUTPUTS = ["out.pt", "out.onnx", pytest.param("out.plan", marks=needs_rtx), "out.npz"]


@pytest.mark.parametrize("name", OUTPUTS)
def test_full_disk_reports_one_error_and_preserves_existing_file(
    cli, commands_by_output_file, name, tmp_path, monkeypatch
):
    resource = pytest.importorskip("resource")
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("existing")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if name == "out.pt" else 4096, limits[1]))
    try:
        result = cli(*commands_by_output_file[name], expect=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.fullmatch(rf"Error: Cannot write {name}(\.json)?: File too large\.", result.stderr.splitlines()[-1])
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "existing"}


@pytest.mark.parametrize("name", OUTPUTS)
def test_sigint_during_write_preserves_existing_file(cli, commands_by_output_file, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("existing")
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))  # the last call before the rename
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert "Traceback" not in cli(*commands_by_output_file[name], expect=130).stderr
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert (tmp_path / name).read_text() == "existing"
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", OUTPUTS)
def test_sigkill_during_write_preserves_existing_file(commands_by_output_file, name, tmp_path):
    (tmp_path / name).write_text("existing")
    script = """
import os, signal
from edgereid.cli import main
os.fsync = lambda file: signal.raise_signal(signal.SIGKILL)  # the last call before the rename
main()
"""
    command = [sys.executable, "-c", script, *map(str, commands_by_output_file[name])]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (-signal.SIGKILL, False)
    assert (tmp_path / name).read_text() == "existing"
    assert len(list(tmp_path.glob(".*"))) == 1  # the temporary file


@pytest.mark.parametrize("fsync_count", [0, 1])
def test_interrupted_write_keeps_engine_and_record_consistent(stored_model, tmp_path, monkeypatch, fsync_count):
    existing_plan = read_plan(write_fake_plan(stored_model.with_name("projected-int8.onnx"), tmp_path))
    monkeypatch.setattr(os, "fsync", Mock(side_effect=[None] * fsync_count + [KeyboardInterrupt]))
    with pytest.raises(KeyboardInterrupt):
        write_fake_plan(stored_model, tmp_path)
    assert read_plan(existing_plan.path) == existing_plan


def test_atomic_write_removes_temporary_files_of_dead_processes_only(tmp_path):
    script = """
import os, pathlib, signal
from edgereid_runtime.system.files import atomic_write
with atomic_write(pathlib.Path("out.npz")):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
    (stale_path,) = tmp_path.iterdir()
    with atomic_write(tmp_path / "out.npz") as active_path:
        with atomic_write(tmp_path / "out.npz"):
            pass
        assert (stale_path.exists(), active_path.exists()) == (False, True)


def test_commands_refuse_to_overwrite_input(cli, dataset_directory, checkpoint, stored_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = stored_model.read_bytes()  # a real model, since export's default output depends on its task
    for name in ("ckpt.pt", "model.onnx", "crop.npz"):
        (tmp_path / name).write_bytes(content)
    (tmp_path / "link.plan").symlink_to("model.onnx")
    for command in (
        ["train", dataset_directory, "--recipe", "cet", "--set", "weights=ckpt.pt"],
        ["export", tmp_path / "model.onnx", "--normalize", "unit"],
        ["export", checkpoint, "--like", "model.onnx"],
        ["build", "model.onnx", "-o", "link.plan"],
        ["embed", stored_model, "crop.npz", "-o", "crop.npz"],
    ):
        assert "is also an input" in cli(*command, expect=2).stderr
    assert {file.read_bytes() for file in tmp_path.iterdir()} == {content}


def test_private_file_has_mode_600_during_and_after_write(tmp_path):
    with atomic_write(tmp_path / "vectors.npz", private=True) as temporary_path:
        assert temporary_path.stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "vectors.npz").stat().st_mode & 0o777 == 0o600


def count_outgoing_packets(code, directory):
    """Runs Python `code` in a network namespace without routes, and returns its count of attempted packets."""
    if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("needs permission to make a network namespace")
    unset = "CI", "ORT_DISABLE_TELEMETRY", "EDGEREID_BACKEND", "XDG_CACHE_HOME"
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment["HOME"] = str(directory)  # it has no opt-out file for OpenVINO's telemetry
    shell = '"$0" -c "$1" >&2 && cat /proc/net/snmp*'
    command = ["unshare", "-rn", "sh", "-c", shell, sys.executable, code]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    counters = dict(zip(*(line.split() for line in result.stdout.splitlines()[:2]), strict=True))
    over_ipv6 = re.findall(r"Ip6Out(?:NoRoutes|Requests)\s+(\d+)", result.stdout)
    return sum(map(int, [counters["OutNoRoutes"], counters["OutRequests"], *over_ipv6]))


def test_commands_make_no_network_connection(
    commands_by_output_file, checkpoint, stored_model, dataset_directory, crops, tmp_path
):
    assert count_outgoing_packets("import socket; socket.socket().connect_ex(('127.0.0.1', 9))", tmp_path) == 1
    sequence_directory = dataset_directory / "test" / "person64" / "day1"
    int8_model = stored_model.with_name("projected-int8.onnx")
    write_two_camera_recordings(tmp_path, crops[:36:3])
    command_lines = [
        *(command for name, command in commands_by_output_file.items() if name != "out.plan" or not needs_rtx.args[0]),
        ["export", checkpoint, "--target", "cpu", "-o", "traced.onnx"],
        ["verify", stored_model, "--against", stored_model, "--data", sequence_directory],
        ["eval", int8_model, dataset_directory],
        ["bench", "--engine", int8_model, "--seconds", 0],
        ["eval", stored_model, dataset_directory, "--backend", "openvino"],
        ["recognize", stored_model, "door.mp4", "door.txt", "--annotate", "videos"],
        ["bench", "--engine", stored_model, "--tracks", 2, "--seconds", 0],  # this one runs backend selection
        ["info", stored_model],
        ["gallery", "add", "people.db", stored_model, "visitor", sequence_directory],
        ["gallery", "search", "people.db", stored_model, sequence_directory],
        ["gallery", "list", "people.db"],
        ["gallery", "remove", "people.db", "visitor"],
    ]
    calls = "; ".join(f"assert not main({list(map(str, line))}, standalone_mode=False)" for line in command_lines)
    assert count_outgoing_packets(f"from edgereid.cli import main; {calls}", tmp_path) == 0
