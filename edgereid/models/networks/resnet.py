"""Implements ResNet-50 in the variants that torchreid and fast-reid train."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn

from edgereid.models.networks.base import PersonNetwork

_WIDTHS = (256, 512, 2048)
_NON_LOCAL_BLOCKS = {2: 2, 3: 3}  # layer number: how many of its last blocks are followed by a non-local block


class TorchreidResnet(PersonNetwork):
    """Implements torchreid's resnet50, or with `fc512` its variant with last stride 1 and a 512-d linear layer."""

    widths = _WIDTHS

    def __init__(self, fc512: bool) -> None:
        super().__init__()
        self.stride, self.embedding_width = (16, 512) if fc512 else (32, 2048)
        for name, layer in _create_resnet50_layers(self.stride).items():
            self.add_module(name, layer)
        self.fc = nn.Sequential(nn.Linear(2048, 512), nn.BatchNorm1d(512), nn.ReLU()) if fc512 else nn.Identity()

    def get_stages(self) -> list[list[nn.Module]]:
        """Returns the blocks of each stage."""
        return _group_into_stages(dict(self.named_children()))

    def build_head(self) -> nn.Module:
        """Returns average pooling, and the linear layer with its norm and ReLU if there is one."""
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), self.fc)


class FastReidResnet(PersonNetwork):
    """Implements fast-reid's BoT, or with `sbs` its stronger baseline, which has non-local blocks and GeM pooling.

    With `ibn`, the first three layers have instance norms. `padded` selects the max pooling that fast-reid used
    until November 2020, whose windows are shifted one pixel up and left.
    """

    widths = _WIDTHS
    embedding_width = 2048

    def __init__(self, sbs: bool, ibn: bool, padded: bool) -> None:
        super().__init__()
        layers = _create_resnet50_layers(self.stride)
        if not padded:
            layers["maxpool"] = nn.MaxPool2d(3, stride=2, ceil_mode=True)
        if ibn:
            for number in (1, 2, 3):
                for block in layers[f"layer{number}"].children():
                    block.bn1 = _InstanceBatchNorm(32 * 2**number)
        if sbs:
            for number, count in _NON_LOCAL_BLOCKS.items():
                layers[f"NL_{number}"] = nn.Sequential(*(_NonLocal(128 * 2**number) for _ in range(count)))
        self.backbone = nn.ModuleDict(layers)
        pooling = _GemPooling() if sbs else nn.AdaptiveAvgPool2d(1)
        self.heads = nn.ModuleDict({"pool_layer": pooling, "bottleneck": nn.Sequential(nn.BatchNorm2d(2048))})

    def get_stages(self) -> list[list[nn.Module]]:
        """Returns the blocks of each stage."""
        return _group_into_stages(dict(self.backbone.items()))

    def build_head(self) -> nn.Module:
        """Returns the pooling and the batch-norm neck."""
        return nn.Sequential(*self.heads.values(), nn.Flatten())


class _InstanceBatchNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.IN, self.BN = nn.InstanceNorm2d(width // 2, affine=True), nn.BatchNorm2d(width // 2)

    def forward(self, maps: Tensor) -> Tensor:
        """Applies instance norm to the first half of the channels, and batch norm to the second."""
        first, second = maps.chunk(2, dim=1)
        return torch.cat([self.IN(first), self.BN(second)], dim=1)


class _NonLocal(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv2d(width, 1, 1) for _ in range(3))
        self.W = nn.Sequential(nn.Conv2d(1, width, 1), nn.BatchNorm2d(width))

    def forward(self, maps: Tensor) -> Tensor:
        """Adds attention without a softmax to maps [N, C, H, W]."""
        # With one inner channel, keys @ values is a scalar, so no pairwise attention matrix is needed.
        keys, values = self.phi(maps).flatten(2), self.g(maps).flatten(2)
        context = keys @ values.transpose(1, 2) / keys.shape[2]
        attended: Tensor = self.W(self.theta(maps) * context[..., None])
        return maps + attended


class _GemPooling(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.full([1], 3.0))

    def forward(self, maps: Tensor) -> Tensor:
        """Returns the generalized mean [N, C, 1, 1] of `maps` [N, C, H, W]."""
        return maps.float().clamp(min=1e-6).pow(self.p).mean((2, 3), keepdim=True).pow(1 / self.p)


def _create_resnet50_layers(stride: int) -> dict[str, nn.Module]:
    """Creates ResNet-50's layers before the global pooling. timm's names match torchreid's and fast-reid's."""
    network: Any = timm.create_model("resnet50", num_classes=0)
    if stride == 16:
        network.layer4[0].conv2.stride = network.layer4[0].downsample[0].stride = (1, 1)
    return {name: layer for name, layer in network.named_children() if name not in ("global_pool", "fc")}


def _group_into_stages(layers: dict[str, nn.Module]) -> list[list[nn.Module]]:
    def list_blocks(number: int) -> list[nn.Module]:
        residual = list(layers[f"layer{number}"].children())
        non_local = list(layers.get(f"NL_{number}", nn.Module()).children())
        unpaired_count = len(residual) - len(non_local)
        pairs = zip(residual[unpaired_count:], non_local, strict=True)
        return residual[:unpaired_count] + [block for pair in pairs for block in pair]

    stem = nn.Sequential(*(layers[name] for name in ("conv1", "bn1", "act1", "maxpool")))
    return [[stem, *list_blocks(1)], list_blocks(2), [*list_blocks(3), *list_blocks(4)]]


def _list_fast_reid_variants(suffix: str, padded: bool) -> dict[str, Callable[[], PersonNetwork]]:
    # The flags are (sbs, ibn).
    variants = {"bot": (False, False), "bot_ibn": (False, True), "sbs": (True, False), "sbs_ibn": (True, True)}
    return {f"fastreid_{name}{suffix}": partial(FastReidResnet, *flags, padded) for name, flags in variants.items()}


TORCHREID_RESNETS: dict[str, Callable[[], PersonNetwork]] = {
    "torchreid_resnet50": partial(TorchreidResnet, fc512=False),
    "torchreid_resnet50_fc512": partial(TorchreidResnet, fc512=True),
}
FAST_REID_RESNETS = _list_fast_reid_variants("", padded=False)
FAST_REID_2020_RESNETS = _list_fast_reid_variants("_2020", padded=True)
RESNETS = TORCHREID_RESNETS | FAST_REID_RESNETS | FAST_REID_2020_RESNETS
