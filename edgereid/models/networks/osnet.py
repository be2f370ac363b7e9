"""Implements OSNet (Zhou et al., ICCV 2019) in the variants for which torchreid and Intel publish weights."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from edgereid.models.networks.base import PersonNetwork
from edgereid.models.networks.osnet_blocks import (
    AinBlock,
    ChannelGate,
    GroupNormGate,
    OmniScaleBlock,
    create_instance_norm,
    create_named_sequential,
    create_pointwise_conv,
)

INTEL_OSNET = "osnet_intel_x0_5"
INTEL_INPUT_SIZE = (256, 128)  # fixed, because its pooling has one weight per position
_FULL_WIDTHS = (64, 256, 384, 512)  # of the stem, and of each stage
_WIDTH_MULTIPLIERS = {"x0_25": 0.25, "x0_5": 0.5, "x0_75": 0.75, "x1_0": 1.0}


class _Osnet(PersonNetwork):
    """The layers that all variants share: the stem, the last convolution and torchreid's head."""

    embedding_width = 512

    def __init__(self, scale: float, stem_norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.stem_width, early, middle, late = (round(scale * width) for width in _FULL_WIDTHS)
        self.widths = (early, middle, late)
        convolution = nn.Conv2d(3, self.stem_width, 7, stride=2, padding=3, bias=False)
        self.conv1 = create_named_sequential(
            conv=convolution, bn=stem_norm(self.stem_width), relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, padding=1)
        )
        self.conv5 = create_pointwise_conv(late, late)
        width = self.embedding_width
        self.fc = nn.Sequential(nn.Linear(late, width), nn.BatchNorm1d(width), nn.ReLU())

    def build_head(self) -> nn.Module:
        """Returns average pooling and a linear layer. The embedding is taken after that layer's norm and ReLU."""
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), self.fc)


class Osnet(_Osnet):
    """Implements the original OSNet. With `ibn`, the stem and the first stage have instance norms."""

    def __init__(
        self,
        scale: float,
        stem_norm: Callable[[int], nn.Module] = nn.BatchNorm2d,
        ibn: bool = False,
        second_gate: Callable[[int], nn.Module] = ChannelGate,
    ) -> None:
        super().__init__(scale, stem_norm)
        early, middle, late = self.widths

        def create_blocks(in_channels: int, out_channels: int, use_instance_norm: bool = False) -> list[nn.Module]:
            first = OmniScaleBlock(in_channels, out_channels, ChannelGate, use_instance_norm)
            return [first, OmniScaleBlock(out_channels, out_channels, second_gate, use_instance_norm)]

        self.conv2 = nn.Sequential(
            *create_blocks(self.stem_width, early, use_instance_norm=ibn), _create_downsampling_transition(early)
        )
        self.conv3 = nn.Sequential(*create_blocks(early, middle), _create_downsampling_transition(middle))
        self.conv4 = nn.Sequential(*create_blocks(middle, late))

    def get_stages(self) -> list[list[nn.Module]]:
        """Returns the blocks of each stage. The transition that halves the maps begins the next one."""
        *early, first_transition = self.conv2
        *middle, second_transition = self.conv3
        return [[self.conv1, *early], [first_transition, *middle], [second_transition, *self.conv4, self.conv5]]


class AinOsnet(_Osnet):
    """Implements OSNet-AIN, whose instance norms were placed by architecture search."""

    def __init__(self, scale: float) -> None:
        super().__init__(scale, create_instance_norm)
        early, middle, late = self.widths
        self.conv2 = nn.Sequential(AinBlock(self.stem_width, early, True), AinBlock(early, early, True))
        self.conv3 = nn.Sequential(AinBlock(early, middle, False), AinBlock(middle, middle, True))
        self.conv4 = nn.Sequential(AinBlock(middle, late, True), AinBlock(late, late, False))
        self.pool2, self.pool3 = _create_downsampling_transition(early), _create_downsampling_transition(middle)

    def get_stages(self) -> list[list[nn.Module]]:
        """Returns the blocks of each stage."""
        return [[self.conv1, *self.conv2], [self.pool2, *self.conv3], [self.pool3, *self.conv4, self.conv5]]


class IntelOsnet(Osnet):
    """Implements intel-0287, which has instance normalization of the input and learned spatial pooling."""

    embedding_width = 256

    def __init__(self) -> None:
        super().__init__(scale=0.5, stem_norm=create_instance_norm, second_gate=GroupNormGate)
        self.in_first = _InputInstanceNorm(3, affine=True)
        height, width = (side // self.stride for side in INTEL_INPUT_SIZE)
        channels = self.widths[2]
        self.global_avgpool = nn.Conv2d(channels, channels, (height, width), groups=channels)
        self.fc[2] = nn.PReLU()

    def get_stages(self) -> list[list[nn.Module]]:
        """Returns the blocks of each stage, starting with the instance norm of the input."""
        first, *others = super().get_stages()
        return [[self.in_first, *first], *others]

    def build_head(self) -> nn.Module:
        """Returns a weighted sum over the positions, and a linear layer."""
        return nn.Sequential(self.global_avgpool, nn.Flatten(), self.fc)


class _InputInstanceNorm(nn.InstanceNorm2d):
    def forward(self, images: Tensor) -> Tensor:
        """Normalizes each channel of each of `images` [N, 3, H, W] to zero mean and unit variance."""
        # The shift makes a constant image exactly zero. Otherwise the rounding error of its mean would be amplified.
        return super().forward(images - images[..., :1, :1])


def _create_downsampling_transition(width: int) -> nn.Module:
    return nn.Sequential(create_pointwise_conv(width, width), nn.AvgPool2d(2))


OSNETS: dict[str, Callable[[], PersonNetwork]] = {
    **{f"osnet_{name}": partial(Osnet, scale) for name, scale in _WIDTH_MULTIPLIERS.items()},
    **{f"osnet_ain_{name}": partial(AinOsnet, scale) for name, scale in _WIDTH_MULTIPLIERS.items()},
    "osnet_ibn_x1_0": partial(Osnet, 1.0, stem_norm=create_instance_norm, ibn=True),
    INTEL_OSNET: IntelOsnet,
}
