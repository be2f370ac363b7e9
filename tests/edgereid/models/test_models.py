import math

import pytest
import timm
import torch
from support.models import load_test_recipe
from torch.nn import functional

from edgereid import EdgeReidError
from edgereid.models.backbone import Backbone
from edgereid.models.base import PartPooling
from edgereid.models.cet import ResidualTransformer, create_sinusoidal_positions
from edgereid.models.registry import create_model
from edgereid.models.temporal import ChannelShuffleGroupedLinear, GruBlock, TransformerBlock, create_dense_linear

pytestmark = pytest.mark.usefixtures("seed_torch")


@pytest.fixture
def seed_torch():
    torch.manual_seed(0)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def create_model_on_meta_device(recipe, *overrides):
    with torch.device("meta"):
        return create_model(load_test_recipe(recipe, overrides).model)


@pytest.mark.parametrize(
    ("temporal", "expected"),
    [("pooling", 0), ("ntab", 268_468_224), ("cgtb", 16_809_984), ("cstb", 18_120_704), ("gru", 402_702_336)],
)
def test_hcstnet_has_specified_parameter_count(temporal, expected):
    model = create_model_on_meta_device("hcstnet", f"model.temporal={temporal}")
    assert (count_parameters(model.backbone), count_parameters(model.blocks)) == (23_508_032, expected)
    assert temporal != "cstb" or count_parameters(model) == 41_645_120


def test_cet_has_specified_parameter_count():
    model = create_model_on_meta_device("cet")
    parts = model.first_transformer, model.second_transformer, model.encoder[:6]
    assert [count_parameters(part) for part in parts] == [596_480, 2_495_488, 21_279_744]
    assert count_parameters(model) + count_parameters(model.create_classifier(751)) == 50_629_943


@pytest.mark.parametrize(("d", "g"), [(2048, 16), (4096, 16), (8192, 16), (512, 4)])
def test_shuffled_linear_parameter_count_matches_paper(d, g):
    with torch.device("meta"):
        assert count_parameters(ChannelShuffleGroupedLinear(d, 3 * d, g)) == 3 * d**2 // g + 9 * d * g


def test_shuffled_linear_equals_grouped_convolutions_with_channel_shuffle():
    d, m, g = 32, 96, 4
    layer, rows = ChannelShuffleGroupedLinear(d, m, g), torch.randn(5, d)

    def convolve(grouped, inputs, groups):
        return functional.conv1d(inputs[..., None], grouped.weight.mT.flatten(0, 1)[..., None], groups=groups)[..., 0]

    shuffled = convolve(layer.first, rows, g)[:, [(j % g) * (m // g) + j // g for j in range(m)]]
    torch.testing.assert_close(layer(rows), convolve(layer.second, shuffled, d // g))
    assert (layer(torch.eye(d)) != 0).all()


def test_shuffled_linear_initialization_gives_small_outputs():
    assert ChannelShuffleGroupedLinear(8192, 3 * 8192, 16)(torch.randn(4, 8192)).std().item() == pytest.approx(
        0.013, rel=0.1
    )


def test_transformer_block_matches_per_head_reference():
    d, h = 16, 4
    block, tokens = TransformerBlock(d, h, create_dense_linear), torch.randn(5, d)
    q, k, v = block.qkv(block.attention_norm(tokens)).split(d, dim=1)
    heads = [slice(i * d // h, (i + 1) * d // h) for i in range(h)]
    y = tokens + torch.cat([(q[:, s] @ k[:, s].T / math.sqrt(d / h**2)).softmax(1) @ v[:, s] for s in heads], 1)
    torch.testing.assert_close(block(tokens[None], torch.ones(1, 5, dtype=bool))[0], y + block.feed(block.feed_norm(y)))


def test_gru_block_matches_torch_gru_and_skips_padding():
    block, reference, tokens = GruBlock(6), torch.nn.GRU(6, 6, batch_first=True), torch.randn(2, 5, 6)
    for layer, side in ((block.from_input, "ih"), (block.from_state, "hh")):
        layer.load_state_dict({name: getattr(reference, f"{name}_{side}_l0") for name in ("weight", "bias")})
    present = torch.tensor([True, False, True, True, False])
    torch.testing.assert_close(block(tokens, present.expand(2, 5))[:, present], reference(tokens[:, present])[0])


@pytest.mark.parametrize("parts", [(4, 1), (2, 2), (3, 2), (4, 2), (6, 1)])
def test_part_pooling_equals_channel_major_adaptive_average_pooling(parts):
    maps = torch.randn(2, 3, 18, 9)
    expected = functional.adaptive_avg_pool2d(maps, parts).flatten(1)
    torch.testing.assert_close(PartPooling(288, 144, 16, *parts)(maps).flatten(1), expected)


@pytest.mark.parametrize("recurrent", [False, True])
def test_residual_transformer_is_initialized_as_identity_and_matches_formulas(recurrent):
    module, maps = ResidualTransformer(16, 8 if recurrent else None), torch.randn(1, 16, 5, 3)
    previous_tokens = torch.randn(1, 16, 8) if recurrent else None
    torch.testing.assert_close(module(maps, previous_tokens)[0], maps, rtol=0, atol=0)

    torch.nn.init.normal_(module.value.weight)
    x = maps[0].flatten(1).T
    w = (previous_tokens[0] @ module.filters.weight.T).T if recurrent else module.filters.weight.T
    tokens = module.transformer(((x @ w / 4).softmax(0).T @ x)[None])[0]
    expected = x + (module.query(x) @ module.key(tokens).T / 4).softmax(1) @ module.value(tokens)
    torch.testing.assert_close(module(maps, previous_tokens)[0][0].flatten(1).T, expected)


def test_sinusoidal_positions_match_formula():
    table = create_sinusoidal_positions(5, 8)
    assert table[3, 4:6].tolist() == pytest.approx([math.sin(3 / 10000**0.5), math.cos(3 / 10000**0.5)])


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenetv2_100", "mobilenetv3_large_100"])
def test_backbone_equals_timm_network_with_last_stride_1(name, tmp_path):
    original = timm.create_model(name).eval()
    torch.save(original.state_dict(), file := tmp_path / "weights.pth")
    backbone, images = Backbone(name).eval(), torch.randn(1, 3, 80, 48)
    backbone.load_imagenet_weights(file)
    assert backbone(images).shape == (1, backbone.widths[2], 5, 3)
    strides = [layer.stride for layer in original.modules() if isinstance(layer, torch.nn.Conv2d)]
    for layer, stride in zip(
        (module for module in backbone.modules() if isinstance(module, torch.nn.Conv2d)), strides, strict=False
    ):
        layer.stride = stride
    torch.testing.assert_close(backbone(images), original.forward_features(images), rtol=1e-4, atol=0)


@pytest.mark.parametrize("contents", [None, b"", b"<html>", {"fc.weight": torch.zeros(3)}])
def test_invalid_imagenet_weights_file_is_rejected(tmp_path, contents):
    file = tmp_path / "weights.pth"
    if contents is not None:
        file.write_bytes(contents) if isinstance(contents, bytes) else torch.save(contents, file)
    with pytest.raises(EdgeReidError, match=r"weights\.pth"):
        Backbone("resnet18").load_imagenet_weights(file)


def test_gradient_checkpointing_changes_neither_gradients_nor_statistics():
    images, results = torch.randn(4, 3, 32, 32), []
    for use_checkpointing in (False, True):
        torch.manual_seed(0)
        backbone = Backbone("resnet18")
        backbone.gradient_checkpointing = use_checkpointing
        backbone(images).square().mean().backward()
        statistics = [buffer for name, buffer in backbone.named_buffers() if "running" in name]
        results.append([parameter.grad for parameter in backbone.parameters()] + statistics)
    torch.testing.assert_close(*results)
