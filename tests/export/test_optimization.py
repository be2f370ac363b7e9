"""Tests graph optimization and INT8 layer selection on a small OSNet-like network."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import torch
from support.engines import needs_rtx
from torch import nn

from edgereid import Embedder, build
from edgereid.deploy.export import export_source
from edgereid.deploy.options import ExportOptions
from edgereid.deploy.sources import open_source
from edgereid.models.networks.osnet_blocks import ChannelGate, GroupNormGate, OmniScaleBlock
from edgereid_calibration.int8.placement import find_quantizable_layers, get_node_input
from edgereid_export.external.convention import Convention
from edgereid_export.onnx.optimization import optimize_graph
from edgereid_export.onnx.tracing import trace_to_onnx
from edgereid_runtime.arrays import l2_normalize
from edgereid_runtime.backends.onnx_runtime import open_session
from edgereid_runtime.formats.manifest import Manifest

pytestmark = pytest.mark.filterwarnings("ignore")
FRAMES = np.random.RandomState(0).randint(0, 256, (5, 32, 16, 3), np.uint8)


class GatedNetwork(nn.Module):
    """Has an instance norm with a separate affine step, shared gates of both types, and gates that cannot merge."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.norm = nn.Conv2d(3, 16, 3, bias=False), nn.InstanceNorm2d(16)
        self.scale, self.shift = (nn.Parameter(torch.randn(16, 1, 1)) for _ in range(2))
        self.blocks = nn.Sequential(OmniScaleBlock(16, 128), OmniScaleBlock(128, 128, GroupNormGate))
        self.wide = nn.Conv2d(128, 128, 1)
        self.repeated_gate, self.separate_gate = ChannelGate(128), ChannelGate(128)
        self.stem.weight.data[0, 0] = 1e-40

    def forward(self, images):
        maps = nn.functional.max_pool2d((self.norm(self.stem(images)) * self.scale + self.shift).relu(), 2)
        maps = self.wide(self.blocks(maps))
        return (self.repeated_gate(self.repeated_gate(maps)) + self.separate_gate(maps.relu())).mean((2, 3))


def count_operators(model):
    return Counter(node.op_type for node in model.graph)


def embed_frames_with_onnx_runtime(model, frames):
    return open_session(ir.to_proto(model).SerializeToString()).run(None, {"frames": frames})[0]


@pytest.fixture(scope="module")
def gated_network():
    return GatedNetwork().eval()


@pytest.fixture(scope="module")
def gated_network_source(gated_network, tmp_path_factory):
    path = tmp_path_factory.mktemp("optimization") / "external.onnx"
    torch.onnx.export(gated_network, (torch.zeros(1, 3, 32, 16),), path, dynamo=False)
    return open_source(path, Convention.from_preset("none"))


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_optimized_graph_matches_pytorch(gated_network, gated_network_source, batch_size):
    expected = gated_network(torch.from_numpy(FRAMES[:batch_size]).permute(0, 3, 1, 2).float()).detach().numpy()
    np.testing.assert_allclose(
        embed_frames_with_onnx_runtime(gated_network_source.graph, FRAMES[:batch_size]),
        l2_normalize(expected),
        atol=1e-5,
    )


def test_shared_gates_are_merged_and_scale_is_folded_into_norm(gated_network_source):
    assert (
        count_operators(gated_network_source.graph)["Sigmoid"],
        count_operators(gated_network_source.graph)["Split"],
    ) == (2 + 3, 2)
    first_operators = [node.op_type for node in gated_network_source.graph.graph][:6]
    assert first_operators == ["Cast", "Transpose", "Conv", "InstanceNormalization", "MaxPool", "Relu"]
    stem = next(node for node in gated_network_source.graph.graph if node.op_type == "Conv")
    assert not get_node_input(stem, 1).const_value.numpy()[0, 0].any()


def test_traced_global_pool_is_one_operator():
    class GlobalPool(nn.Module):
        def forward(self, frames):
            return nn.functional.adaptive_avg_pool2d(frames.float().permute(0, 3, 1, 2), 1).flatten(1)

    sizes = {"height": 32, "width": 16, "window": 1, "token_width": 3, "embedding_width": 3}
    optimize_graph(model := trace_to_onnx(GlobalPool(), Manifest(model="", parameters=0, space="", **sizes)))
    assert (count_operators(model)["GlobalAveragePool"], count_operators(model)["Gather"]) == (1, 0)
    np.testing.assert_allclose(embed_frames_with_onnx_runtime(model, FRAMES), FRAMES.mean((1, 2)), rtol=1e-5)


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_only_wide_layer_of_gated_depthwise_network_is_quantizable(gated_network_source, target):
    layers = find_quantizable_layers(gated_network_source.graph.graph, target).values()
    assert [list(get_node_input(layer, 1).shape) for layer in layers] == [[128, 128, 1, 1]]


@needs_rtx
def test_tensorrt_builds_optimized_graph(gated_network_source, tmp_path):
    export_source(gated_network_source, path := tmp_path / "model.onnx", ExportOptions("fp16", "tensorrt"))
    assert Embedder(path).manifest.space == gated_network_source.reference.manifest.space
    assert build(path).path.stat().st_size
