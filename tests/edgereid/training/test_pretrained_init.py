"""Training from a pretrained re-ID model: initialization, fine-tuning and resuming."""

import json

import numpy as np
import pytest
import torch
from support.models import TINY_CET, TINY_HCSTNET, load_test_recipe, write_shallow_osnet_checkpoint

from edgereid import Embedder, export
from edgereid.data.layouts import read_dataset
from edgereid.deploy.sources import open_source
from edgereid.models.checkpoint import load_model_from_checkpoint, read_checkpoint
from edgereid.models.importers.intel import import_intel_model
from edgereid.models.torch_backend import TorchBackend
from edgereid.training.batches import BatchDataset
from edgereid_runtime.arrays import compute_row_cosines

EDGE_ARGUMENTS = [
    "--recipe=hcstnet-edge",
    *(
        f"--set={setting}"
        for setting in ("model.height=64", "model.width=32", "run.evaluations=0", "schedule.warmup=0")
    ),
]
INTEL_WRONG_SIZE_ARGUMENTS = ["--set=model.backbone=osnet_intel_x0_5", "--set=model.height=128"]


@pytest.fixture
def intel_onnx_path(get_real_data):
    return get_real_data("models") / "person-reidentification-retail-0267.onnx"


@pytest.fixture
def osnet_checkpoint(tmp_path, monkeypatch):
    return write_shallow_osnet_checkpoint(tmp_path / "osnet.pt", monkeypatch)


def embed_stills(model, crops):
    return Embedder(model).embed([[crop] for crop in crops[:12]], color="rgb")


def test_imported_intel_weights_match_onnx_embeddings(intel_onnx_path, crops):
    original = open_source(intel_onnx_path).reference.backend
    imported = TorchBackend(*import_intel_model(intel_onnx_path), torch.device("cpu"))
    assert compute_row_cosines(embed_stills(imported, crops), embed_stills(original, crops)).min() > 0.9999


@pytest.mark.slow
def test_edge_recipe_trains_from_intel_model_and_exports_to_fp16(cli, intel_onnx_path, small_dataset, tmp_path):
    settings = "--set=data.people=2", "--set=run.evaluations=0", "--max-steps=1"
    cli("train", small_dataset, "--recipe=hcstnet-edge", "--from", intel_onnx_path, *settings, "-o", tmp_path / "a.pt")
    parity = export(tmp_path / "a.pt", tmp_path / "a.onnx", precision="fp16").manifest.parity
    assert parity.lowest_cosine > 0.999


def test_untrained_edge_model_reproduces_backbone_embeddings(cli, osnet_checkpoint, small_dataset, crops, tmp_path):
    """The pretrained model's input size overrides the recipe's."""
    cli(
        "train",
        small_dataset,
        "--recipe=hcstnet-edge",
        "--from",
        osnet_checkpoint,
        "--max-steps=0",
        "-o",
        tmp_path / "a.pt",
    )
    np.testing.assert_allclose(embed_stills(tmp_path / "a.pt", crops), embed_stills(osnet_checkpoint, crops), atol=1e-5)


def test_fine_tuning_step_freezes_statistics_and_first_stage_and_scales_update_by_rms(
    cli, osnet_checkpoint, small_dataset, tmp_path
):
    settings = "--set=fine_tuning.relative_rate=0.01", "--set=run.mixed_precision=false", "--max-steps=1"
    cli("train", small_dataset, *EDGE_ARGUMENTS, "--from", osnet_checkpoint, *settings, "-o", tmp_path / "a.pt")
    before, after = (read_checkpoint(path).weights for path in (osnet_checkpoint, tmp_path / "a.pt"))
    statistics = [name for name in before if "running_" in name]
    assert statistics
    assert all(before[name].equal(after[name]) for name in statistics)
    first_stage = [name for name in before if name.startswith("backbone.stages.0.")]
    assert first_stage
    assert all(before[name].equal(after[name]) for name in first_stage)
    convolutions = [name for name in before if name.endswith("conv.weight") and name not in first_stage]
    # Adam's first update equals the learning rate, whatever the gradient's magnitude.
    relative_updates = [
        (after[name] - before[name]).abs().max() / before[name].square().mean().sqrt() for name in convolutions
    ]
    assert relative_updates == pytest.approx([0.01] * 13, rel=0.01)


@pytest.mark.slow
def test_distillation_reduces_drift_of_visible_embeddings(cli, osnet_checkpoint, small_dataset, crops, tmp_path):
    drifts = []
    for weight in (0, 100):
        settings = f"--set=fine_tuning.distillation={weight}", "--set=schedule.length=12"
        cli(
            "train",
            small_dataset,
            *EDGE_ARGUMENTS,
            "--from",
            osnet_checkpoint,
            *settings,
            "-o",
            model := tmp_path / f"{weight}.pt",
        )
        drifts.append(1 - compute_row_cosines(embed_stills(model, crops), embed_stills(osnet_checkpoint, crops)).mean())
    assert drifts[1] < drifts[0] / 2


def test_edge_recipe_samples_two_clips_per_identity_without_infrared(small_dataset):
    visible = [tracklet for tracklet in read_dataset(small_dataset).train if not tracklet.infrared]
    labels = BatchDataset(visible, load_test_recipe("hcstnet-edge"), window=8).load_batch(0).labels
    assert labels.unique(return_counts=True)[1].tolist() == [2] * 8


def test_resume_without_pretrained_file_gives_same_weights_as_uninterrupted_run(
    cli, osnet_checkpoint, small_dataset, tmp_path
):
    command = "train", small_dataset, *EDGE_ARGUMENTS, "--set=schedule.length=4", "--set=data.people=2"
    cli(*command, "--from", osnet_checkpoint, "-o", tmp_path / "uninterrupted.pt")
    cli(*command, "--from", osnet_checkpoint, "--max-steps=2", "-o", tmp_path / "resumed.pt")
    osnet_checkpoint.unlink()
    assert (
        "(start_from)" in cli(*command, "--from=other.pt", "--resume", "-o", tmp_path / "resumed.pt", expect=2).stderr
    )
    other_recipe = "train", small_dataset, "--recipe=hcstnet", "--resume", "-o", tmp_path / "resumed.pt"
    assert "another recipe (model)" in cli(*other_recipe, expect=2).stderr
    cli(*command, "--resume", "-o", tmp_path / "resumed.pt")
    weights = (read_checkpoint(tmp_path / f"{name}.pt").weights for name in ("resumed", "uninterrupted"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_start_from_same_architecture_loads_config_and_all_weights(cli, checkpoint, small_dataset, tmp_path):
    arguments = "--recipe=hcstnet-small", "--set=data.people=2", "--set=data.instances=1"
    cli("train", small_dataset, *arguments, "--from", checkpoint, "--max-steps=0", "-o", tmp_path / "a.pt")
    assert Embedder(tmp_path / "a.pt").manifest.space == Embedder(checkpoint).manifest.space
    cli("train", small_dataset, *arguments, "--resume", "--max-steps=1", "-o", tmp_path / "a.pt")


@pytest.mark.parametrize(("recipe", "settings"), [("hcstnet-small", TINY_HCSTNET), ("cet-small", TINY_CET)])
@pytest.mark.slow
def test_hcstnet_and_cet_train_and_export_with_osnet_backbone(
    cli, osnet_checkpoint, small_dataset, tmp_path, recipe, settings
):
    settings = [
        f"--set={setting}" for setting in (*settings, "optimizer.backbone_factor=0") if setting != "weights=none"
    ]
    cli(
        "train",
        small_dataset,
        "--recipe",
        recipe,
        *settings,
        "--from",
        osnet_checkpoint,
        "--max-steps=1",
        "-o",
        tmp_path / "a.pt",
    )
    trained, source = (
        load_model_from_checkpoint(path)[0].backbone.stages.parameters()
        for path in (tmp_path / "a.pt", osnet_checkpoint)
    )
    torch.testing.assert_close(list(trained), list(source))
    exported = cli("export", tmp_path / "a.pt", "--target=cpu", "-o", tmp_path / "a.onnx", "--json")
    assert json.loads(exported.stdout)["parity"]["lowest_cosine"] > 0.9999


def test_invalid_start_from_is_rejected_with_cause(
    cli, checkpoint, stored_model, osnet_checkpoint, small_dataset, tmp_path
):
    for arguments, reason in [
        ([*EDGE_ARGUMENTS, "--from", stored_model], "can be exported, but not trained"),
        ([*EDGE_ARGUMENTS, "--from", checkpoint, "--set=model.token=embedding"], "has no embedding head"),
        ([*EDGE_ARGUMENTS, "--from", osnet_checkpoint, "--set=model.height=72"], "multiples of 16"),
        ([*EDGE_ARGUMENTS, "--from=intel"], "The re-ID models are intel-0287"),
        ([*EDGE_ARGUMENTS, "--from=intel-0277"], "can be exported, but not trained"),
        ([*EDGE_ARGUMENTS, "--from", osnet_checkpoint, "--set=weights=none"], "weights cannot be set"),
        (
            ["--recipe=hcstnet-edge", "--set=start_from=", *INTEL_WRONG_SIZE_ARGUMENTS],
            "model.width of (256, 128), got (128, 128)",
        ),
        (["--recipe=hcstnet-small", "--set=model.backbone=osnet_x1_0"], "with --from"),
    ]:
        assert reason in cli("train", small_dataset, *arguments, "-o", tmp_path / "a.pt", expect=2).stderr
    assert (
        "also an input"
        in cli(
            "train", small_dataset, *EDGE_ARGUMENTS, "--from", osnet_checkpoint, "-o", osnet_checkpoint, expect=2
        ).stderr
    )
    last = osnet_checkpoint.rename(tmp_path / "a.last.pt")
    arguments = "--from", last, "--overwrite", "-o", tmp_path / "a.pt"
    assert "also an input" in cli("train", small_dataset, *EDGE_ARGUMENTS, *arguments, expect=2).stderr
    assert not (tmp_path / "a.pt").exists()
