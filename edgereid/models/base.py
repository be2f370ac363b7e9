"""Defines the base class of all models, and the parts that they share: part pooling and the identity classifier."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from edgereid.models.backbone import Backbone


class PartPooling(nn.Module):
    """Adaptive average pooling over a grid of `rows` x `columns` parts, in a form that every runtime supports.

    No fixed pooling window fits uneven parts, such as 18 rows in 4 parts. A product with a constant matrix is exact.
    """

    averaging: Tensor

    def __init__(self, frame_height: int, frame_width: int, stride: int, rows: int, columns: int = 1) -> None:
        super().__init__()
        height, width = -(-frame_height // stride), -(-frame_width // stride)
        one_hot_maps = torch.eye(height * width).view(-1, height, width)
        averaging = nn.functional.adaptive_avg_pool2d(one_hot_maps, (rows, columns)).flatten(1).T
        self.register_buffer("averaging", averaging, persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        """Returns the part means [N, C, rows * columns] of `maps` [N, C, H, W]."""
        # Runtimes store the maps channels-last, so this order transposes only the small result.
        return (self.averaging @ maps.permute(0, 2, 3, 1).flatten(1, 2)).mT


class Features(NamedTuple):
    """A model's training outputs for B clips, which are the inputs of the losses."""

    embedding: Tensor  # [B, E]
    branches: Tensor  # [B, K, C]: the input of each of the K classifiers
    maps: Tensor  # [B * T, C, H, W], from the backbone


class Classifier(nn.Module):
    """The identity classifier, with one linear layer per branch. It is discarded after training."""

    def __init__(
        self,
        width: int,
        identity_count: int,
        loss_weights: Sequence[float],
        bias: bool,
        shared: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.loss_weights = loss_weights
        self.shared = shared or nn.Identity()
        self.linears = nn.ModuleList(nn.Linear(width, identity_count, bias) for _ in loss_weights)
        for name, parameter in self.linears.named_parameters():
            nn.init.normal_(parameter, std=0.001 if name.endswith("weight") else 0)

    def forward(self, branches: Tensor) -> list[Tensor]:
        """Maps `branches` [B, K, C] to K tensors of logits [B, identity_count]."""
        inputs = self.shared(branches.flatten(0, 1)).unflatten(0, branches.shape[:2])
        return [linear(inputs[:, index]) for index, linear in enumerate(self.linears)]


class ReidModel(nn.Module):
    """The base class of every model: a frame encoder followed by a sequence head.

    `encode` maps each frame to a token, and `fuse` maps a window of tokens to an embedding. The default
    implementations are for a single-image model, whose token is its embedding.
    """

    window = 1
    token_width: int
    embedding_width: int
    pixel_mean: Tensor
    pixel_scale: Tensor

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        mean, std = 255 * torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])
        self.register_buffer("pixel_mean", mean.clone())
        self.register_buffer("pixel_scale", 1 / std)

    def normalize(self, frames: Tensor) -> Tensor:
        """Converts uint8 RGB `frames` [N, H, W, 3] to floats [N, 3, H, W] with ImageNet normalization."""
        # Expanded to [W, 3], because ONNX Runtime broadcasts a [3] tensor ten times more slowly.
        mean, scale = (buffer.expand(frames.shape[2:]) for buffer in (self.pixel_mean, self.pixel_scale))
        return ((frames.float() - mean) * scale).permute(0, 3, 1, 2)

    def encode(self, frames: Tensor) -> Tensor:
        """Maps uint8 RGB `frames` [N, H, W, 3] to tokens [N, D]."""
        return self.extract_features(frames).embedding

    def fuse(self, tokens: Tensor, present: Tensor) -> Tensor:
        """Maps windows of `tokens` [B, T, D] to embeddings [B, E], before L2 normalization.

        `present` [B, T] is False where a token is padding.
        """
        weights = present.to(tokens.dtype)[..., None]
        return (tokens * weights).sum(1) / weights.sum(1)

    def forward(self, clips: Tensor) -> Features:
        """Returns the training features of uint8 RGB clips [B, T, H, W, 3], which have no padding."""
        return self.extract_features(clips.flatten(0, 1))

    def extract_features(self, frames: Tensor) -> Features:
        """Returns the training features of uint8 RGB frames [N, H, W, 3].

        A single-image model implements only this method and `create_classifier`.
        """
        raise NotImplementedError

    def create_classifier(self, identity_count: int) -> Classifier:
        """Creates a classifier over `identity_count` training identities for this model's branches."""
        raise NotImplementedError
