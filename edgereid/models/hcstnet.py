"""Implements HCSTNET (Kasantikul et al., doi:10.1038/s41598-025-00063-w), for visible and infrared sequences."""

from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn

from edgereid.models.backbone import Backbone
from edgereid.models.base import Classifier, Features, PartPooling, ReidModel
from edgereid.models.config import ModelConfig, PartCount, PositiveInt
from edgereid.models.temporal import (
    ChannelShuffleGroupedLinear,
    GatedResidual,
    GroupedLinear,
    GruBlock,
    TransformerBlock,
    create_dense_linear,
)
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import Side, Window


class HcstnetConfig(ModelConfig, frozen=True, tag="hcstnet"):
    """HCSTNET's hyperparameters, documented in docs/models.md. The defaults are those of the paper."""

    height: Side = 288
    width: Side = 144
    frames: Window = 8
    token: Literal["parts", "embedding"] = "parts"
    rows: PartCount = 4
    columns: PartCount = 1
    temporal: Literal["pooling", "ntab", "cgtb", "cstb", "gru"] = "cstb"
    blocks: Annotated[int, Meta(ge=0, le=3)] = 1
    heads: PositiveInt = 16
    groups: PositiveInt = 16

    is_sequence_model: ClassVar[bool] = True

    @property
    def uses_backbone_head(self) -> bool:
        """Whether a frame's token is the output of the backbone's embedding head."""
        return self.token == "embedding"


class Hcstnet(ReidModel):
    """Embeds a clip by encoding each frame as a token, applying temporal blocks and averaging over time.

    A token is the frame's pooled parts, as in the paper, or the backbone's embedding. In the second case the temporal
    blocks have a zero-initialized gate, so that an untrained model reproduces the backbone's embedding.
    """

    def __init__(self, config: HcstnetConfig) -> None:
        super().__init__(Backbone(config.backbone, with_head=config.uses_backbone_head))
        self._pools_parts = not config.uses_backbone_head
        self.window = config.frames
        if self._pools_parts:
            width = self.backbone.widths[2] * config.rows * config.columns
            self.pooling = PartPooling(config.height, config.width, self.backbone.stride, config.rows, config.columns)
        else:
            width = self.backbone.embedding_width
        self.token_width = self.embedding_width = width
        blocks = [
            _create_temporal_block(config, width) for _ in range(0 if config.temporal == "pooling" else config.blocks)
        ]
        self.blocks = nn.ModuleList(blocks if self._pools_parts else map(GatedResidual, blocks))
        self.neck = nn.BatchNorm1d(width)

    def encode(self, frames: Tensor) -> Tensor:
        """Maps uint8 RGB `frames` [N, H, W, 3] to tokens [N, D]."""
        return self._pool_maps_to_frame_tokens(self.backbone(self.normalize(frames)))

    def fuse(self, tokens: Tensor, present: Tensor) -> Tensor:
        """Runs the temporal blocks on `tokens` [B, T, D]. Returns the batch-normalized mean of the `present` ones."""
        for block in self.blocks:
            tokens = block(tokens, present)
        embedding: Tensor = self.neck(super().fuse(tokens.float(), present))
        return embedding

    def forward(self, clips: Tensor) -> Features:
        """Returns the training features of uint8 RGB clips [B, T, H, W, 3]. The embedding is the only branch."""
        maps = self.backbone(self.normalize(clips.flatten(0, 1)))
        present = clips.new_ones(clips.shape[:2], dtype=torch.bool)
        embedding = self.fuse(self._pool_maps_to_frame_tokens(maps).unflatten(0, clips.shape[:2]), present)
        return Features(embedding, embedding[:, None], maps)

    def create_classifier(self, identity_count: int) -> Classifier:
        """Creates one linear layer on the embedding, without bias."""
        return Classifier(self.embedding_width, identity_count, loss_weights=[1], bias=False)

    def _pool_maps_to_frame_tokens(self, maps: Tensor) -> Tensor:
        # Parts are channel-major, so that each group of the next layer sees every stripe of its channels.
        tokens: Tensor = self.pooling(maps).flatten(1) if self._pools_parts else self.backbone.head(maps)
        return tokens


def _create_temporal_block(config: HcstnetConfig, width: int) -> nn.Module:
    if config.temporal == "gru":
        return GruBlock(width)
    for name, count in (("heads", config.heads), ("groups", config.groups)):
        if width % count:
            raise EdgeReidError(f"model.{name} ({count}) must divide the token width ({width}).")
    if config.temporal == "ntab":
        return TransformerBlock(width, config.heads, create_dense_linear)
    linear = ChannelShuffleGroupedLinear if config.temporal == "cstb" else GroupedLinear
    return TransformerBlock(width, config.heads, partial(linear, groups=config.groups))
