"""Implements CET (Mathematical Problems in Engineering 2023, article 4591991), a model for single images."""

from typing import Annotated, Literal

import torch
from msgspec import Meta
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from edgereid.models.backbone import Backbone
from edgereid.models.base import Classifier, Features, PartPooling, ReidModel
from edgereid.models.config import Fraction, ModelConfig, PartCount, PositiveInt
from edgereid_runtime.formats.manifest import Side

_VISUAL_TOKEN_COUNT = 16
_RESIDUAL_TRANSFORMER_HEADS = 8


def create_encoder_block(width: int, heads: int) -> nn.Module:
    """Returns a pre-norm transformer block, as in ViT, with an MLP as wide as its input."""
    return Block(width, heads, mlp_ratio=1, qkv_bias=True)


class ResidualTransformer(nn.Module):
    """A tokenizer, transformer and projector: pools feature maps into visual tokens, and adds them back as a residual.

    If `previous_width` is set, the tokenizer is recurrent: its filters are computed from the previous residual
    transformer's tokens, which have that width. Otherwise the filters are learned.
    """

    def __init__(self, width: int, previous_width: int | None = None) -> None:
        super().__init__()
        self.scale = width**-0.5
        self.filters = nn.Linear(previous_width or width, width if previous_width else _VISUAL_TOKEN_COUNT, bias=False)
        self.transformer = create_encoder_block(width, _RESIDUAL_TRANSFORMER_HEADS)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        nn.init.zeros_(self.value.weight)  # start as the identity, which keeps the pretrained backbone intact

    def forward(self, maps: Tensor, previous_tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the refined `maps` [N, C, H, W] and their visual tokens [N, L, C]."""
        pixels = maps.permute(0, 2, 3, 1).flatten(1, 2)
        filters = self.filters.weight if previous_tokens is None else self.filters(previous_tokens)
        attention = ((pixels @ filters.mT).mT * self.scale).softmax(-1)
        tokens = self.transformer(attention @ pixels)
        # (X Wq)(T Wk)^T as X (Wq (T Wk)^T): the same product, without a C x C layer on every pixel.
        keys = self.key(tokens) @ self.query.weight
        pixels = pixels + (pixels @ keys.mT * self.scale).softmax(-1) @ self.value(tokens)
        return pixels.unflatten(1, maps.shape[2:]).permute(0, 3, 1, 2), tokens


class CetConfig(ModelConfig, frozen=True, tag="cet"):
    """CET's hyperparameters, documented in docs/models.md. The defaults are those of the paper."""

    height: Side = 384
    width: Side = 192
    residual_transformers: bool = True
    parts: PartCount = 24
    dropout: Fraction = 0.5
    positions: Literal["learned", "sinusoidal"] = "learned"
    encoder_width: Annotated[int, Meta(ge=8, le=4096)] = 768
    blocks: Annotated[int, Meta(ge=1, le=24)] = 6
    heads: PositiveInt = 8
    branches: Literal["both", "class", "fflv"] = "both"
    class_weight: Fraction = 0.7
    neck: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder_width % self.heads:
            raise ValueError(f"model.heads ({self.heads}) must divide model.encoder_width ({self.encoder_width})")


class Cet(ReidModel):
    """Embeds an image with a CNN that has transformers between its stages, and a transformer over its stripes."""

    positions: Tensor

    def __init__(self, config: CetConfig) -> None:
        super().__init__(Backbone(config.backbone))
        self.config = config
        early, middle, late = self.backbone.widths
        width, token_count = config.encoder_width, config.parts + 1
        if config.residual_transformers:
            self.first_transformer = ResidualTransformer(early)
            self.second_transformer = ResidualTransformer(middle, previous_width=early)
        self.pooling = PartPooling(config.height, config.width, self.backbone.stride, config.parts)
        self.projection = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(late, width))
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        if config.positions == "learned":
            self.positions = nn.Parameter(0.02 * torch.randn(token_count, width))
        else:
            self.register_buffer("positions", create_sinusoidal_positions(token_count, width), persistent=False)
        blocks = [create_encoder_block(width, config.heads) for _ in range(config.blocks)]
        self.encoder = nn.Sequential(*blocks, nn.LayerNorm(width))
        if config.branches != "class":
            self.fusion = nn.Parameter(torch.full((token_count, 1), 1 / token_count))  # FFLV's learnable vector
        self.loss_weights = [config.class_weight, 1 - config.class_weight] if config.branches == "both" else [1]
        self.token_width = self.embedding_width = width * len(self.loss_weights)
        self.neck = nn.BatchNorm1d(self.embedding_width) if config.neck else nn.Identity()

    def extract_features(self, frames: Tensor) -> Features:
        """Returns the features of uint8 RGB frames [N, H, W, 3].

        The branches are the class token, a learned weighted sum of all tokens (FFLV), or both. The embedding is the
        concatenation of the L2-normalized branches.
        """
        maps = self._compute_feature_maps(self.normalize(frames))
        parts = self.projection(self.pooling(maps).mT)
        tokens = torch.cat([self.class_token.expand(parts.shape[0], -1, -1), parts], 1)
        encoded = self.encoder(tokens + self.positions).float()
        outputs = []
        if self.config.branches != "fflv":
            outputs.append(encoded[:, 0])
        if self.config.branches != "class":
            outputs.append((encoded * self.fusion).sum(1))
        branches = self.neck(torch.cat(outputs, 1)).unflatten(1, (len(outputs), -1))
        return Features(nn.functional.normalize(branches, dim=-1).flatten(1), branches, maps)

    def create_classifier(self, identity_count: int) -> Classifier:
        """Creates one linear layer per branch. With two branches, `class_weight` weights their losses."""
        return Classifier(self.config.encoder_width, identity_count, self.loss_weights, bias=not self.config.neck)

    def _compute_feature_maps(self, images: Tensor) -> Tensor:
        if not self.config.residual_transformers:
            return self.backbone.forward(images)
        maps, tokens = self.first_transformer(self.backbone.run_stage(0, images))
        maps, _ = self.second_transformer(self.backbone.run_stage(1, maps), tokens)
        return self.backbone.run_stage(2, maps)


def create_sinusoidal_positions(token_count: int, width: int) -> Tensor:
    """Returns fixed positional encodings [token_count, width], with alternating sine and cosine columns."""
    angles = torch.arange(token_count)[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]
