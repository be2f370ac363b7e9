"""Implements OSNet's blocks: streams of one to four lite 3 x 3 convolutions, summed through a channel gate."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

_GATE_REDUCTION = 16
_GATE_GROUPS = 16


def create_named_sequential(**layers: nn.Module) -> nn.Sequential:
    """Creates an `nn.Sequential` whose state dict keys are the keyword names."""
    return nn.Sequential(OrderedDict(layers))


def create_instance_norm(width: int) -> nn.Module:
    """Creates an instance norm with a learned scale and shift."""
    return nn.InstanceNorm2d(width, affine=True)


def create_pointwise_conv(
    in_channels: int, out_channels: int, *, norm: bool = True, relu: bool = True
) -> nn.Sequential:
    """Creates a 1 x 1 convolution, by default with a batch norm and a ReLU."""
    return create_named_sequential(
        conv=nn.Conv2d(in_channels, out_channels, 1, bias=False),
        bn=nn.BatchNorm2d(out_channels) if norm else nn.Identity(),
        relu=nn.ReLU() if relu else nn.Identity(),
    )


class ChannelGate(nn.Module):
    """Squeeze-and-excitation gate: scales each channel by an MLP of the channel means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(width, width // _GATE_REDUCTION, 1)
        self.fc2 = nn.Conv2d(width // _GATE_REDUCTION, width, 1)

    def forward(self, maps: Tensor) -> Tensor:
        """Returns the scaled maps [N, C, H, W]."""
        means = nn.functional.adaptive_avg_pool2d(maps, 1)
        return maps * torch.sigmoid(self.fc2(self.fc1(means).relu()))


class GroupNormGate(nn.Module):
    """Intel's channel gate: scales each channel by the sigmoid of its group-normalized mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gn = nn.GroupNorm(_GATE_GROUPS, width)

    def forward(self, maps: Tensor) -> Tensor:
        """Returns the scaled maps [N, C, H, W]."""
        # In FP32: a group can be just two close values, whose difference 16 bits would lose.
        means = nn.functional.adaptive_avg_pool2d(maps.float(), 1)
        return maps * torch.sigmoid(self.gn(means)).to(maps.dtype)


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, gate: Callable[[int], nn.Module], norm: bool) -> None:
        super().__init__()
        self.width = out_channels // 4
        self.conv1 = create_pointwise_conv(in_channels, self.width)
        self.gate = gate(self.width)
        self.conv3 = create_pointwise_conv(self.width, out_channels, norm=norm, relu=False)
        self.downsample = (
            create_pointwise_conv(in_channels, out_channels, relu=False)
            if in_channels != out_channels
            else nn.Identity()
        )

    def _compute_residual(self, maps: Tensor, streams: Iterable[nn.Module]) -> Tensor:
        bottleneck = self.conv1(maps)
        first, *others = (self.gate(stream(bottleneck)) for stream in streams)
        residual: Tensor = self.conv3(sum(others, first))
        return residual


class OmniScaleBlock(_Block):
    """Implements the original block, which in the IBN variant has an instance norm after its sum."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        gate: Callable[[int], nn.Module] = ChannelGate,
        use_instance_norm: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, gate, norm=True)
        self.conv2a = _create_lite_conv(self.width)
        self.conv2b, self.conv2c, self.conv2d = (_create_stream(self.width, depth) for depth in (2, 3, 4))
        self.IN = create_instance_norm(out_channels) if use_instance_norm else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        """Transforms `maps` [N, in_channels, H, W] to [N, out_channels, H, W]."""
        residual = self._compute_residual(maps, (self.conv2a, self.conv2b, self.conv2c, self.conv2d))
        return torch.relu(self.IN(residual + self.downsample(maps)))


class AinBlock(_Block):
    """Implements OSNet-AIN's block, in which an instance norm can replace the last batch norm."""

    def __init__(self, in_channels: int, out_channels: int, use_instance_norm: bool) -> None:
        super().__init__(in_channels, out_channels, ChannelGate, norm=not use_instance_norm)
        self.conv2 = nn.ModuleList(
            create_named_sequential(layers=_create_stream(self.width, depth)) for depth in (1, 2, 3, 4)
        )
        self.IN = create_instance_norm(out_channels) if use_instance_norm else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        """Transforms `maps` [N, in_channels, H, W] to [N, out_channels, H, W]."""
        return torch.relu(self.IN(self._compute_residual(maps, self.conv2)) + self.downsample(maps))


def _create_lite_conv(width: int) -> nn.Module:
    return create_named_sequential(
        conv1=nn.Conv2d(width, width, 1, bias=False),
        conv2=nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False),
        bn=nn.BatchNorm2d(width),
        relu=nn.ReLU(),
    )


def _create_stream(width: int, depth: int) -> nn.Module:
    return nn.Sequential(*(_create_lite_conv(width) for _ in range(depth)))
