"""Defines the constrained types of config fields, and the base class of model configs.

Checkpoints store their model config, so the defaults of a model config must never change.
"""

from typing import Annotated, ClassVar, Literal, get_args

from msgspec import Meta, Struct

from edgereid.models.networks.osnet import INTEL_INPUT_SIZE, INTEL_OSNET
from edgereid.models.networks.registry import NETWORKS
from edgereid_runtime.formats.manifest import Side

TimmArchitecture = Literal["resnet18", "resnet34", "resnet50", "mobilenetv2_100", "mobilenetv3_large_100"]
PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
PartCount = Annotated[int, Meta(ge=1, le=64)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]


class ConfigSection(Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of every TOML table of a recipe. It is immutable, and rejects unknown keys."""


class ModelConfig(ConfigSection, frozen=True, tag_field="kind"):
    """The fields that all models share. A subclass's tag is the `model.kind` of recipes and checkpoints."""

    backbone: str = "resnet50.tv_in1k"
    height: Side = 256
    width: Side = 128

    is_sequence_model: ClassVar[bool] = False

    @property
    def uses_backbone_head(self) -> bool:
        """Whether the model uses the output of the backbone's embedding head, instead of its feature maps."""
        return False

    def __post_init__(self) -> None:
        if self.uses_backbone_head and self.backbone == INTEL_OSNET and (self.height, self.width) != INTEL_INPUT_SIZE:
            raise ValueError(
                f"the embedding head of model.backbone {self.backbone!r} requires a model.height and model.width of "
                f"{INTEL_INPUT_SIZE}, got {(self.height, self.width)}"
            )
        if self.backbone in NETWORKS:
            if self.height % 16 or self.width % 16:  # their pooling layers drop an odd last row
                raise ValueError(
                    f"model.backbone {self.backbone!r} requires a model.height and model.width that are multiples of "
                    f"16, got {(self.height, self.width)}"
                )
        elif self.backbone.partition(".")[0] not in get_args(TimmArchitecture):
            choices = ", ".join([*get_args(TimmArchitecture), *NETWORKS])
            raise ValueError(f"model.backbone must be one of {choices}, got {self.backbone!r}")
