"""Wraps a frame encoder and a sequence head as one module, which serves both clips and streams."""

from typing import Protocol

import torch
from torch import Tensor, nn

from edgereid_runtime.formats.graph import EMBEDDING, TOKENS
from edgereid_runtime.formats.manifest import Manifest


class EncoderAndHead(Protocol):
    """Describes an exportable model: it encodes each frame independently, and then fuses a window of tokens."""

    def encode(self, frames: Tensor) -> Tensor:
        """Maps uint8 RGB frames [N, H, W, 3] to tokens [N, token_width]."""

    def fuse(self, tokens: Tensor, present: Tensor) -> Tensor:
        """Maps windows of tokens [B, T, token_width] to embeddings [B, E], which need not be normalized.

        `present` [B, T] is False at padded positions.
        """


class _SequenceGraph(nn.Module):
    def __init__(self, model: EncoderAndHead) -> None:
        super().__init__()
        self.model = model

    def forward(self, frames: Tensor, past: Tensor, windows: Tensor) -> dict[str, Tensor]:
        """Returns an embedding for each window, and the tokens of `frames`. `formats.graph` describes the inputs."""
        tokens = self.model.encode(frames)
        present = windows >= 0
        window_tokens = nn.functional.embedding(windows * present.int(), torch.cat([tokens, past]))
        return {EMBEDDING: _l2_normalize(self.model.fuse(window_tokens, present)), TOKENS: tokens}


class _SingleImageGraph(nn.Module):
    def __init__(self, model: EncoderAndHead) -> None:
        super().__init__()
        self.model = model

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        """Returns an embedding for each frame, as a window of length 1."""
        window_tokens = self.model.encode(frames)[:, None]
        present = torch.ones_like(window_tokens[..., 0], dtype=torch.bool)
        return {EMBEDDING: _l2_normalize(self.model.fuse(window_tokens, present))}


def build_inference_module(model: EncoderAndHead, manifest: Manifest) -> nn.Module:
    """Returns a module that has the inputs and outputs of an export, and shares the weights of `model`."""
    return _SequenceGraph(model) if manifest.window > 1 else _SingleImageGraph(model)


def _l2_normalize(vectors: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return vectors / norms
