"""Implements HCSTNET's temporal blocks and their linear layers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn


class GroupedLinear(nn.Module):
    """Computes a grouped pointwise convolution without bias as a batched matrix product, which runs faster."""

    def __init__(self, in_features: int, out_features: int, groups: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(groups, in_features // groups, out_features // groups))
        # Xavier, with the fans that PyTorch gives a grouped convolution.
        nn.init.normal_(self.weight, std=math.sqrt(2 / (in_features // groups + out_features)))

    def forward(self, rows: Tensor) -> Tensor:
        """Maps `rows` [..., in_features] to [..., out_features]. Each output group depends on one input group."""
        groups, group_inputs, group_outputs = self.weight.shape
        grouped = rows.reshape(-1, groups, group_inputs).transpose(0, 1)
        return (grouped @ self.weight).transpose(0, 1).reshape(*rows.shape[:-1], groups * group_outputs)


class ChannelShuffleGroupedLinear(nn.Module):
    """Two grouped linear layers with a channel shuffle between them, so that every output depends on every input."""

    def __init__(self, in_features: int, out_features: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.first = GroupedLinear(in_features, out_features, groups)
        self.second = GroupedLinear(out_features, out_features, in_features // groups)

    def forward(self, rows: Tensor) -> Tensor:
        """Maps `rows` [..., in_features] to [..., out_features]."""
        shuffled = self.first(rows).unflatten(-1, (self.groups, -1)).transpose(-1, -2).flatten(-2)
        output: Tensor = self.second(shuffled)
        return output


class TransformerBlock(nn.Module):
    """Applies attention across frames. The choice of `linear` makes it NTAB, CGTB or CSTB."""

    def __init__(self, width: int, heads: int, linear: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.heads = heads
        self.scale = heads / math.sqrt(width)  # the authors' 1 / sqrt(d / h^2), not the usual 1 / sqrt(d / h)
        self.attention_norm, self.qkv = nn.LayerNorm(width), linear(width, 3 * width)
        self.softmax = nn.Softmax(-1)  # a module, so that a forward hook can record the attention weights
        self.feed_norm, self.feed = nn.LayerNorm(width), linear(width, width)

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        """Returns the attended tokens [B, T, D]. No token attends to padding, where `present` [B, T] is False."""
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = (tensor.transpose(1, 2) for tensor in qkv.unbind(2))
        # At rank 3 the transpose of `keys` is fused into the matrix product. At rank 4 it is a slow copy.
        logits = (queries.flatten(0, 1) @ keys.flatten(0, 1).mT).unflatten(0, (-1, self.heads))
        logits = torch.where(present[:, None, None], logits * self.scale, -math.inf)
        tokens = tokens + (self.softmax(logits) @ values).transpose(1, 2).flatten(2)
        output: Tensor = tokens + self.feed(self.feed_norm(tokens))
        return output


class GruBlock(nn.Module):
    """Runs one GRU layer, unrolled into matrix products so that it exports to any runtime and skips padding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        """Returns the hidden state after each of `tokens` [B, T, D]. Steps where `present` [B, T] is False keep it."""
        state = torch.zeros_like(tokens[:, 0])
        states = []
        for step, gates in enumerate(self.from_input(tokens).unbind(1)):
            reset, update, new = gates.chunk(3, -1)
            state_reset, state_update, state_new = self.from_state(state).chunk(3, -1)
            candidate = torch.tanh(new + torch.sigmoid(reset + state_reset) * state_new)
            updated = candidate + torch.sigmoid(update + state_update) * (state - candidate)
            state = torch.where(present[:, step, None], updated, state)
            states.append(state)
        return torch.stack(states, 1)


class GatedResidual(nn.Module):
    """Interpolates from a block's input to its output with a learned scalar gate, `share`, initialized to zero."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self.share = block, nn.Parameter(torch.zeros(1))

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        """Returns the interpolated tokens [B, T, D]."""
        blended: Tensor = tokens + self.share * (self.block(tokens, present) - tokens)
        return blended


def create_dense_linear(in_features: int, out_features: int) -> nn.Module:
    """Creates NTAB's linear layer: no groups, no bias, Xavier initialization."""
    layer = nn.Linear(in_features, out_features, bias=False)
    nn.init.xavier_normal_(layer.weight)
    return layer
