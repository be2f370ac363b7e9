"""An incorrect input convention passes the parity check, so `export` must detect it separately."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
import torch
from support.models import create_external_network

from edgereid import Embedder
from edgereid_runtime.arrays import compute_row_cosines

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
# For each convention's flags, the function that maps its input back to RGB in the range 0 to 1.
DENORMALIZERS = {
    "--normalize imagenet": lambda images: images * STD + MEAN,
    "--normalize unit": lambda images: images,
    "--normalize none": lambda images: images / 255,
    "--mean 0.5 0.5 0.5 --std 0.5 0.5 0.5": lambda images: images / 2 + 0.5,
    "--mean 124 116 104 --std 1 1 1 --color bgr": lambda images: (images.flip(1) + (255 * MEAN).round()) / 255,
}


def write_onnx_model(network, path):
    example, dynamic_axes = torch.zeros(2, 3, 48, 32), {"images": {0: "batch"}}
    torch.onnx.export(network, example, path, input_names=["images"], dynamic_axes=dynamic_axes, dynamo=False)
    return path


@pytest.fixture(scope="module")
def model_paths_by_convention_flags(checkpoint, tmp_path_factory):
    """One trained network as an ONNX file per input convention, keyed by that convention's flags."""
    directory, network = tmp_path_factory.mktemp("external"), create_external_network(checkpoint)
    paths = {}
    for index, (flags, denormalize) in enumerate(DENORMALIZERS.items()):
        with network.register_forward_pre_hook(lambda _, images, undo=denormalize: (undo(*images) - MEAN) / STD):
            paths[flags] = write_onnx_model(network, directory / f"{index}.onnx")
    return paths


@pytest.fixture(scope="module")
def one_layer_model_path(tmp_path_factory):
    """An untrained external model, for tests that need no accuracy."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 16, stride=16), torch.nn.Flatten())
    return write_onnx_model(network, tmp_path_factory.mktemp("one_layer") / "external.onnx")


@pytest.fixture
def run_export(cli, no_threshold_fit, tmp_path):
    def run(model, flags, *arguments, expect=0):
        output = "--target", "cpu", "-o", tmp_path / "model.onnx"
        return cli("export", model, *flags.split(), *output, *arguments, expect=expect)

    return run


@pytest.fixture(scope="module")
def unlabeled_crops_directory(dataset_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("crops")
    for index, path in enumerate(dataset_directory.glob("test/*/day*/0.jpg")):
        shutil.copy(path, directory / f"{index}.jpg")
    return directory


def test_correct_conventions_pass_and_give_equal_embeddings(
    run_export, model_paths_by_convention_flags, unlabeled_crops_directory, crops, tmp_path
):
    vectors = []
    for flags, model in model_paths_by_convention_flags.items():
        assert "only the scale was checked" in run_export(model, flags, "--data", unlabeled_crops_directory).stdout
        vectors.append(Embedder(tmp_path / "model.onnx").embed([crops[:1]], color="rgb"))
    assert compute_row_cosines(np.vstack(vectors), vectors[0]).min() > 0.9999


@pytest.mark.parametrize(
    ("correct", "stated"),
    [
        ("--normalize imagenet", "--normalize unit"),
        ("--normalize unit", "--normalize imagenet"),
        ("--normalize none", "--normalize imagenet"),
    ],
)
def test_labeled_data_reject_incorrect_convention(
    run_export, model_paths_by_convention_flags, dataset_directory, tmp_path, correct, stated
):
    result = run_export(model_paths_by_convention_flags[correct], stated, "--data", dataset_directory, expect=1)
    assert f"does not expect {stated}" in result.stderr
    assert not list(tmp_path.iterdir())


def test_convention_error_suggests_alternative_and_correct_convention_passes(
    run_export, model_paths_by_convention_flags, dataset_directory, tmp_path
):
    correct = "--normalize imagenet"
    message = run_export(
        model_paths_by_convention_flags[correct], "--normalize none", "--data", dataset_directory, expect=1
    ).stderr
    assert "does not expect --normalize none" in message
    assert not list(tmp_path.iterdir())
    suggested = re.search(r"mAP, and (.+) gives", message)[1]
    assert suggested in (correct, "--mean 0.5 0.5 0.5 --std 0.5 0.5 0.5")  # this small network scores both alike
    result = run_export(model_paths_by_convention_flags[correct], correct, "--data", dataset_directory)
    assert "convention" not in result.stdout.replace(str(tmp_path), "")  # which contains this test's name


@pytest.mark.parametrize(
    ("correct", "stated"),
    [
        ("--normalize imagenet", "--normalize none"),
        ("--normalize unit", "--normalize none"),
        ("--normalize none", "--normalize imagenet"),
        ("--normalize none", "--normalize unit"),
    ],
)
def test_unlabeled_data_reject_scale_error_of_255(
    run_export, model_paths_by_convention_flags, unlabeled_crops_directory, correct, stated
):
    result = run_export(model_paths_by_convention_flags[correct], stated, "--data", unlabeled_crops_directory, expect=1)
    assert f"does not expect {stated}" in result.stderr


def test_export_without_data_reports_unchecked_convention(run_export, one_layer_model_path):
    assert "convention is unchecked" in run_export(one_layer_model_path, "--normalize unit").stdout


def test_preset_and_equal_mean_and_std_give_same_embedding_space(run_export, one_layer_model_path):
    equivalent_flags = "--normalize imagenet", "--mean 0.485 0.456 0.406 --std 0.229 0.224 0.225"
    spaces = {
        json.loads(run_export(one_layer_model_path, flags, "--json").stdout)["space"] for flags in equivalent_flags
    }
    assert len(spaces) == 1


@pytest.mark.parametrize("flags", ["--mean 1 1 1", "--normalize unit --std 1 1 1", "--mean 0 0 0 --std 0 1 1"])
def test_incomplete_or_invalid_convention_is_rejected(run_export, one_layer_model_path, flags):
    assert "mean" in run_export(one_layer_model_path, flags, expect=2).stderr


def test_model_with_location_metadata_key_is_exported(cli, run_export, one_layer_model_path, tmp_path):
    model = onnx.load(one_layer_model_path)
    onnx.helper.set_model_props(model, {"location": "gate 3"})
    onnx.save(model, path := tmp_path / "input.onnx")
    run_export(path, "--normalize unit")
    assert Embedder(tmp_path / "model.onnx").manifest.window == 1
    assert "external" in cli("info", tmp_path / "model.onnx").stdout
