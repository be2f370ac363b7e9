import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
import torch
from support.models import TINY_CET, TINY_HCSTNET, load_test_recipe

from edgereid import Embedder
from edgereid.cli.train import parse_recipe_overrides
from edgereid.data.layouts import read_dataset
from edgereid.evaluation.embedding import embed_with_prefetch
from edgereid.models.checkpoint import read_checkpoint
from edgereid.training.augmentation import convert_to_grayscale
from edgereid.training.batches import BatchDataset
from edgereid_runtime.embedding.batching import build_clip_inputs


def build_train_arguments(data, output, *overrides, recipe="hcstnet-small"):
    settings = TINY_HCSTNET if recipe == "hcstnet-small" else TINY_CET
    return [
        "train",
        str(data),
        "--recipe",
        recipe,
        "-o",
        str(output),
        *(f"--set={setting}" for setting in (*settings, *overrides)),
    ]


def test_training_improves_map_by_20_points_over_untrained_model(cli, dataset_directory, checkpoint, tmp_path):
    cli(*build_train_arguments(dataset_directory, untrained := tmp_path / "untrained.pt"), "--max-steps", 0)
    before, after = (
        json.loads(cli("eval", model, dataset_directory, "--frames=2", "--json").stdout)["map"]
        for model in (untrained, checkpoint)
    )
    assert after > before + 20


def test_tri_directional_batch_has_visible_infrared_and_grayscale_blocks(dataset_directory):
    recipe = load_test_recipe("hcstnet", ["model.height=32", "model.width=16", "data.erasing=0"])
    batches = BatchDataset(read_dataset(dataset_directory).train, recipe, window=8)
    clips, labels = batches.load_batch(0)
    assert clips.shape == (60, 8, 32, 16, 3)
    visible, infrared, grayscale = clips.chunk(3)
    assert (visible[..., 0] != visible[..., 2]).any(dim=(1, 2, 3)).all()
    assert (infrared[..., 0] == infrared[..., 2]).all()
    assert (grayscale.numpy() == convert_to_grayscale(visible.numpy())).all()
    assert (labels.view(3, 5, 4) == labels[:20:4, None]).all()
    epoch = torch.cat([batches.load_batch(index).labels[:20:4] for index in range(batches.batches_per_epoch)])
    assert len(epoch.unique()) == len(epoch) == 60


def test_visible_only_run_falls_back_to_triplet_loss_and_writes_metrics(cli, tmp_path, dataset_directory):
    for tracklet_directory in [
        *dataset_directory.glob("train/person[0-3]/day*"),
        *dataset_directory.glob("test/person6[4-6]/day*"),
    ]:
        shutil.copytree(tracklet_directory, tmp_path / "data" / tracklet_directory.relative_to(dataset_directory))
    settings = "schedule.length=4", "run.evaluations=2", "data.people=2", "data.clip_frames=9", "data.intruders=0.3"
    result = cli(*build_train_arguments(tmp_path / "data", tmp_path / "a.pt", *settings))
    assert "batch-hard triplet" in result.stderr
    log = [json.loads(line) for line in (tmp_path / "a.metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in log if "map" in row] == [2, 4]
    assert log[0]["loss"] == pytest.approx(log[0]["identity"] + log[0]["ranking"] + log[0]["inter_frame"])
    assert (tmp_path / "a.metrics.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_killed_and_resumed_run_gives_same_weights_as_uninterrupted_run(cli, small_dataset, tmp_path):
    settings = "schedule.length=10", "model.dropout=0.3", "model.backbone=mobilenetv3_large_100", "data.people=2"
    cli(*build_train_arguments(small_dataset, tmp_path / "uninterrupted.pt", *settings, recipe="cet-small"))
    command = build_train_arguments(small_dataset, output := tmp_path / "killed.pt", *settings, recipe="cet-small")
    output.write_text("a previous model")
    process = subprocess.Popen([sys.executable, "-m", "edgereid", *command, "--set=run.save_seconds=0"])
    while not (tmp_path / "killed.last.pt").exists() and process.poll() is None:
        time.sleep(0.05)
    process.kill()
    assert process.wait() != 0
    assert output.read_text() == "a previous model"

    assert "--resume" in cli(*command, expect=2).stderr
    assert "another recipe (seed)" in cli(*command, "--resume", "--set=seed=1", expect=2).stderr
    assert "from step 0" not in cli(*command, "--resume", "--max-steps", 8).stderr
    assert "from step 8" in cli(*command, "--resume").stderr
    torch.testing.assert_close(
        *(read_checkpoint(path).weights for path in (output, tmp_path / "uninterrupted.pt")), rtol=0, atol=0
    )
    assert not (tmp_path / "killed.last.pt").exists()


def test_non_finite_loss_stops_run_and_keeps_last_finite_checkpoint(cli, small_dataset, tmp_path):
    settings = "optimizer.kind=sgd", "optimizer.learning_rate=1e9", "run.save_seconds=0"
    result = cli(*build_train_arguments(small_dataset, tmp_path / "a.pt", *settings), expect=1)
    assert "a.last.pt" in result.stderr
    assert all(tensor.isfinite().all() for tensor in read_checkpoint(tmp_path / "a.last.pt").weights.values())
    assert not (tmp_path / "a.pt").exists()


@pytest.mark.slow
def test_distributed_run_averages_losses_and_writes_one_checkpoint(cli, small_dataset, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        sys.executable,
        "-m",
        *launcher,
        "-m",
        "edgereid",
        *build_train_arguments(small_dataset, tmp_path / "two" / "a.pt", "schedule.length=4"),
    ]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    result = subprocess.run([*command, "--json"], capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["steps"] == 2
    assert sorted(file.name for file in (tmp_path / "two").iterdir()) == ["a.metrics.jsonl", "a.metrics.png", "a.pt"]
    # The first loss is the mean over batches 0 and 1, which a single process sees in two steps at learning rate 0.
    cli(*build_train_arguments(small_dataset, tmp_path / "b.pt", "schedule.length=2", "optimizer.learning_rate=0"))
    distributed, single_process = (
        [json.loads(line)["loss"] for line in path.read_text().splitlines()]
        for path in (tmp_path / "two" / "a.metrics.jsonl", tmp_path / "b.metrics.jsonl")
    )
    assert distributed[0] == pytest.approx(sum(single_process) / 2, rel=2e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU that PyTorch sees")
def test_gpu_training_uses_mixed_precision_and_converges(cli, dataset_directory, tmp_path):
    result = cli(
        *build_train_arguments(
            dataset_directory, tmp_path / "a.pt", "run.evaluations=1", "run.gradient_checkpointing=true"
        ),
        "--json",
    )
    assert "on cuda" in result.stderr
    assert "float32" not in result.stderr
    assert json.loads(result.stdout)["map"] > 35
    cli("verify", tmp_path / "a.pt", "--device", "cuda", "--against", tmp_path / "a.pt", "--data", dataset_directory)


@pytest.mark.slow
def test_demo_runs_offline_and_writes_annotated_videos(cli, dataset_directory, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "edgereid.demo.write_synthetic_dataset", lambda directory, **_: shutil.copytree(dataset_directory, directory)
    )  # smaller
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("The demo opened a connection."))
    table, _, summary = cli("demo", "--max-steps", 10, "-o", tmp_path).stdout.partition("\n\n")
    assert {path.name for path in tmp_path.iterdir()} == {"people.csv", "door.annotated.mp4", "hall.annotated.mp4"}
    assert "in 900 boxes" in summary  # three visits of 50 frames by each of six people
    lines = table.splitlines()
    assert [line.split()[0] for line in lines] == ["Model", "PyTorch", "FP32", "FP16", "INT8"]
    sizes = [float(line.split()[-5]) for line in lines[2:]]
    assert sizes[0] > 1.9 * sizes[1] > 2.5 * sizes[2]
    reference, fp32 = (float(line.split()[-3]) for line in lines[1:3])  # a recognizer's IDF1
    assert 0 < fp32 == pytest.approx(reference, abs=5)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="on other platforms DataLoader workers require a __main__ guard")
def test_script_without_main_guard_trains_with_dataloader_workers(small_dataset, tmp_path):
    settings = parse_recipe_overrides([*TINY_HCSTNET, "schedule.length=6", "data.people=2"])
    (script := tmp_path / "train.py").write_text(
        "import edgereid, edgereid.training.hardware\n"
        "edgereid.training.hardware.Hardware.loader_worker_count = 1\n"
        f"print(len(edgereid.train({str(small_dataset)!r}, 'hcstnet-small', settings={settings!r}).history))\n"
    )
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True).split() == ["6"]


def test_batch_dataset_gives_same_batch_after_pickling(split):
    batches = BatchDataset(split.calibration, load_test_recipe("hcstnet-small", TINY_HCSTNET), window=8)
    assert torch.equal(pickle.loads(pickle.dumps(batches)).load_batch(3).clips, batches.load_batch(3).clips)


def test_training_calibration_and_inference_use_identical_preprocessing(stored_model, split, monkeypatch):
    stills = [split.calibration[index].get_clip(0, 1) for index in (0, 3)]
    expected = [cv2.resize(cv2.imread(str(still.frames[0]))[..., ::-1], (32, 48)) for still in stills]
    monkeypatch.setattr("edgereid.training.batches.augment_clip", lambda clip, *_: clip)
    batch = BatchDataset(stills, load_test_recipe("hcstnet-small", TINY_HCSTNET), window=8).load_batch(0)
    model_inputs = [batch.clips[batch.labels.argsort()[::2], 0].numpy()]  # two instances per identity

    embedder = Embedder(stored_model)
    run = embedder.backend.run
    embedder.backend.run = lambda inputs: model_inputs.append(inputs["frames"]) or run(inputs)
    embedder.embed([still.frames for still in stills])
    embed_with_prefetch(embedder, stills)
    frame = np.hstack([cv2.imread(str(still.frames[0])) for still in stills])
    embedder.embed_boxes(frame, [[0, 0, 64, 128], [64, 0, 128, 128]], color="bgr")
    model_inputs.append(build_clip_inputs(embedder.manifest, [still.read_crop(0) for still in stills])["frames"])
    np.testing.assert_array_equal(model_inputs, [expected] * 5)
