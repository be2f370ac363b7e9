"""Tests the export of third-party models that torch.onnx wrote."""

import copy
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from support.models import create_external_network

from edgereid import Embedder
from edgereid_runtime.arrays import compute_row_cosines
from edgereid_runtime.images.preprocessing import preprocess_crop


@pytest.fixture(scope="module")
def full_network(checkpoint):
    return create_external_network(checkpoint)


@pytest.fixture(scope="module")
def network(full_network):
    """The first two stages, with 6% of the weights, for tests that need no accuracy."""
    network = copy.deepcopy(full_network)
    network.backbone.stages[2] = torch.nn.Sequential()
    return network


def save_onnx(network, path, batch=None, opset=13, **options):
    axes = options.pop("axes", None if batch else {0: "batch"})
    example = torch.zeros(batch or 2, 3, 48, 32)
    dynamic = axes and {"images": axes}
    torch.onnx.export(
        network,
        example,
        path,
        input_names=["images"],
        dynamic_axes=dynamic,
        opset_version=opset,
        dynamo=False,
        **options,
    )
    return path


pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
NORMALIZATIONS = {
    "imagenet": lambda x: (x / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225]),
    "unit": lambda x: x / 255,
    "none": lambda x: x,
}


@pytest.mark.parametrize(
    ("normalize", "color", "batch", "opset"),
    [("imagenet", "rgb", None, 11), ("imagenet", "bgr", 1, 13), ("unit", "rgb", 4, 17), ("none", "bgr", None, 20)],
)
def test_export_matches_pytorch_for_any_convention_batch_and_opset(
    cli, network, crops, tmp_path, normalize, color, batch, opset
):
    source, output_path = save_onnx(network, tmp_path / "external.onnx", batch, opset), tmp_path / "model.onnx"
    cli("export", source, "--normalize", normalize, "--color", color, "-o", output_path)
    images = NORMALIZATIONS[normalize](
        torch.tensor(np.stack([preprocess_crop(crop, 48, 32, "rgb") for crop in crops[:7]])).float()
    )
    with torch.no_grad():
        expected = network((images.flip(-1) if color == "bgr" else images).permute(0, 3, 1, 2)).numpy()
    embeddings = Embedder(output_path).embed([[crop] for crop in crops[:7]], color="rgb")
    assert compute_row_cosines(embeddings, expected).min() > 0.9999


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_int8_export_passes_parity_check_without_torch(network, full_network, dataset_directory, tmp_path, target):
    network = full_network if target == "cpu" else network  # only the full one is accurate enough for a threshold fit
    save_onnx(network, tmp_path / "external.onnx", batch=1, do_constant_folding=False)  # with its batch norms unfolded
    script = "import sys; sys.modules['torch'] = None; from edgereid.cli import main; main()"
    arguments = [
        "export",
        "external.onnx",
        "--normalize=imagenet",
        "--int8",
        f"--data={dataset_directory}",
        f"--target={target}",
    ]
    arguments += ["--max-drop=10", "--calibration-crops=32"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ("x FP32 on this CPU" in result.stdout) == (target == "cpu")
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}


def test_missing_or_conflicting_input_options_are_refused(cli, network, get_export, tmp_path):
    source = save_onnx(network, tmp_path / "external.onnx", axes={0: "n", 2: "h", 3: "w"})
    output = ("--target", "cpu", "-o", tmp_path / "model.onnx")
    assert "--normalize" in cli("export", source, "--size", 64, 32, *output, expect=2).stderr
    assert "--size" in cli("export", source, "--normalize", "unit", *output, expect=2).stderr
    assert "also an input" in cli("export", source, "--normalize", "unit", "-o", source, expect=2).stderr
    assert "already an export" in cli("export", get_export(), "--normalize", "unit", *output, expect=2).stderr
    assert "64 x 32" in cli("export", source, "--normalize", "unit", "--size", 64, 32, *output).stdout


@pytest.mark.usefixtures("no_threshold_fit")
@pytest.mark.parametrize(("source_precision", "options"), [("fp32", ["--int8"]), ("fp16", [])])
def test_reexported_sequence_model_keeps_embedding_space_and_vectors(
    cli, get_export, embedder, dataset_directory, crops, tmp_path, source_precision, options
):
    output_path = tmp_path / "model.onnx"
    arguments = (
        "--data",
        dataset_directory,
        "--target=cpu",
        "--max-drop=10",
        "--calibration-crops=32",
        "-o",
        output_path,
    )
    cli("export", get_export(source_precision), *options, *arguments)
    reexported, clips = Embedder(output_path), [crops[:1], crops[1:4]]
    assert reexported.manifest.space == embedder.manifest.space
    cosines = compute_row_cosines(reexported.embed(clips, color="rgb"), embedder.embed(clips, color="rgb"))
    assert cosines.min() > (0.98 if options else 0.9999)


def test_external_data_outside_model_directory_is_refused(cli, network, tmp_path):
    model = onnx.load(save_onnx(network, tmp_path / "plain.onnx"))
    onnx.save(model, tmp_path / "plain.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(tmp_path / "plain.onnx", load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = entry.value.replace("weights.bin", "../weights.bin")
    (tmp_path / "inner").mkdir()
    (source := tmp_path / "inner" / "external.onnx").write_bytes(model.SerializeToString())
    assert "not a readable" in cli("export", source, "--normalize", "unit", "-o", tmp_path / "a.onnx", expect=2).stderr
    (tmp_path / "inner" / "weights.bin").symlink_to(tmp_path / "weights.bin")
    shutil.copy(tmp_path / "plain.onnx", source)
    assert "not a readable" in cli("export", source, "--normalize", "unit", "-o", tmp_path / "a.onnx", expect=2).stderr


def test_external_data_beside_model_is_read_unless_sparse(cli, network, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.load(save_onnx(network, tmp_path / "external.onnx"))
    onnx.save(model, "external.onnx", save_as_external_data=True, location="weights.bin")
    arguments = "export", "external.onnx", "--normalize", "imagenet", "--target", "cpu"
    cli(*arguments)
    model = onnx.load("external.onnx", load_external_data=False)
    external = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    model.graph.sparse_initializer.add().values.CopyFrom(external)
    (tmp_path / "external.onnx").write_bytes(model.SerializeToString())
    assert "sparse weights" in cli(*arguments, expect=2).stderr


class TinyTransformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = torch.nn.Conv2d(3, 16, 16, 16), torch.nn.Parameter(torch.randn(1, 1, 16))

    def forward(self, images):
        rows = torch.cat([self.token.expand(len(images), -1, -1), self.patches(images).flatten(2).transpose(1, 2)], 1)
        heads = rows.reshape(len(images), 7, 2, 8).transpose(1, 2)
        return ((heads @ heads.transpose(2, 3)).softmax(-1) @ heads).reshape(len(images), -1)


@pytest.mark.parametrize("batch", [1, 3])
def test_class_token_is_expanded_to_dynamic_batch(cli, tmp_path, batch):
    torch.manual_seed(0)
    source = save_onnx(TinyTransformer(), tmp_path / "external.onnx", batch)
    assert "mean 1.000000" in cli("export", source, "--normalize", "imagenet", "-o", tmp_path / "model.onnx").stdout


def test_double_normalization_fails_parity_check(cli, full_network, dataset_directory, tmp_path):
    class SelfNormalizingNetwork(torch.nn.Module):
        def forward(self, images):
            return self.network((images - 115) / 58)

    (wrapper := SelfNormalizingNetwork()).network = full_network
    arguments = (
        "export",
        save_onnx(wrapper, tmp_path / "external.onnx"),
        "--target",
        "cpu",
        "-o",
        tmp_path / "model.onnx",
    )
    assert (
        "and --normalize none gives"
        in cli(*arguments, "--normalize", "unit", "--data", dataset_directory, expect=1).stderr
    )
    assert "scaled twice" in cli(*arguments, "--normalize", "unit", expect=1).stderr
    cli(*arguments, "--normalize", "none")
