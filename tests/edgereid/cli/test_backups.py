"""Commands with default options preserve existing weights and fitted thresholds."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from support.models import TINY_HCSTNET

from edgereid import Embedder


@pytest.fixture
def run_train_command(cli, dataset_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = [f"--set={setting}" for setting in (*TINY_HCSTNET, "schedule.length=2")]
    return lambda *flags, **options: cli(
        "train", dataset_directory, "--recipe", "hcstnet-small", *settings, *flags, **options
    )


@pytest.fixture
def run_export_command(cli, stored_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: cli("export", stored_model, "--target", "cpu", *flags)


def test_second_training_run_backs_up_checkpoint_and_metrics(run_train_command, tmp_path):
    run_train_command()
    first_run_files = {suffix: (tmp_path / f"ckpt{suffix}").read_bytes() for suffix in (".pt", ".metrics.jsonl")}
    assert "kept as ckpt.1.pt" in run_train_command("--set=seed=1", "--set=run.save_seconds=0").stderr
    for suffix, contents in first_run_files.items():
        assert (tmp_path / f"ckpt.1{suffix}").read_bytes() == contents != (tmp_path / f"ckpt{suffix}").read_bytes()
    run_train_command("--overwrite")
    assert sorted(file.name for file in tmp_path.glob("*.pt")) == ["ckpt.1.pt", "ckpt.pt"]


def test_paused_run_is_not_overwritten_without_resume(run_train_command, tmp_path):
    run_train_command("--max-steps=1")
    paused = (tmp_path / "ckpt.pt").read_bytes()
    assert "--resume" in run_train_command(expect=2).stderr
    assert (tmp_path / "ckpt.pt").read_bytes() == paused
    assert "from step 1" in run_train_command("--resume").stderr
    assert [file.name for file in tmp_path.glob("*.pt")] == ["ckpt.pt"]


def test_resume_uses_stored_recipe_after_built_in_recipe_changes(run_train_command):
    old_recipe = "--set=schedule.length=3", "--set=data.intruders=0.5"
    run_train_command(*old_recipe, "-o", "uninterrupted.pt")
    run_train_command(*old_recipe, "--max-steps=1")
    stored = torch.load("ckpt.pt")
    del stored["recipe"]["data"]["lighting"]  # which the first release did not have
    torch.save(stored, "ckpt.pt")
    assert (
        "(data.intruders)" in run_train_command("--resume", old_recipe[0], "--set=data.intruders=0.1", expect=2).stderr
    )
    run_train_command("--resume", old_recipe[0], "--max-steps=2")
    run_train_command("--resume", old_recipe[0])
    assert Embedder("ckpt.pt").manifest.space == Embedder("uninterrupted.pt").manifest.space


def test_export_backs_up_model_with_different_embedding_space(run_export_command, stored_model, tmp_path):
    other_model = stored_model.with_name("projected-int8.onnx")
    shutil.copy(other_model, "model.onnx")
    assert "kept as model.1.onnx" in run_export_command().stderr
    assert (tmp_path / "model.1.onnx").read_bytes() == other_model.read_bytes()
    run_export_command()  # the same embedding space needs no backup
    shutil.copy(other_model, "model.onnx")
    run_export_command("--overwrite")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.1.onnx", "model.onnx"]


def test_export_of_same_weights_without_data_keeps_threshold(
    cli, checkpoint, cached_trace, get_export, embedder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(get_export(), "model.onnx")
    assert json.loads(cli("export", checkpoint, "--target=cpu", "--fp16", "--json").stdout)["threshold"]
    assert Embedder("model.onnx").manifest.threshold == embedder.manifest.threshold


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot fsync a directory")
def test_export_fsyncs_directory_after_rename(run_export_command, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, os.listdir())))  # noqa: PTH208
    run_export_command()
    assert synced[-1] == (tmp_path.stat().st_ino, ["model.onnx"])


@pytest.mark.parametrize("name", ["other.pt", "other.onnx"])
def test_model_passed_as_backbone_weights_is_rejected_in_one_line(run_train_command, checkpoint, stored_model, name):
    shutil.copy(checkpoint if name.endswith(".pt") else stored_model, name)
    (line,) = run_train_command(f"--set=weights={name}", expect=2).stderr.splitlines()
    assert line.endswith("neither an edgereid checkpoint nor an ONNX file.")
    assert "weights_only" not in line


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_sigint_during_startup_prints_no_traceback():
    script = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupt = lambda: signal.raise_signal(signal.SIGINT)
sys.addaudithook(lambda event, details: (event, details[:1]) == ("import", ("numpy",)) and interrupt())
runpy.run_module("edgereid", run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "Interrupted.\n")
