"""Wraps a network as a backbone: a timm network with last stride 1, or a third-party re-ID network unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from edgereid.models.networks.base import PersonNetwork
from edgereid.models.networks.registry import NETWORKS
from edgereid_runtime.errors import EdgeReidError, summarize_error


class Backbone(nn.Module):
    """A network split into three stages with output strides 4, 8 and `stride`, so that CET can add layers between.

    Args:
        name: A timm model name, or a key of `NETWORKS`.
        with_head: Whether to keep the network's embedding layers as `head`. Only entries of `NETWORKS` have them.
        network: An instance of `NETWORKS[name]` whose layers are used. By default, a randomly initialized one.
    """

    stride = 16

    def __init__(self, name: str, with_head: bool = False, network: PersonNetwork | None = None) -> None:
        super().__init__()
        self.name = name
        self.gradient_checkpointing = False  # if set, only each block's input is saved for the backward pass
        if name in NETWORKS:
            network = network or NETWORKS[name]()
            self.stages = nn.ModuleList(nn.Sequential(*stage) for stage in network.get_stages())
            self.widths, self.stride = network.widths, network.stride
            if with_head:
                self.head, self.embedding_width = network.build_head(), network.embedding_width
        elif with_head:
            raise EdgeReidError(
                f"The backbone {name} has no embedding head, which this model requires. Start from a pretrained "
                "re-ID model with `start_from=...`, or use a recipe such as hcstnet-small."
            )
        else:
            timm_network: Any = timm.create_model(name.partition(".")[0], num_classes=0)
            self.stages = _split_timm_network_into_stages(timm_network)
            widths = {level["reduction"]: level["num_chs"] for level in timm_network.feature_info}
            self.widths = (widths[4], widths[8], timm_network.num_features)

    def forward(self, images: Tensor) -> Tensor:
        """Maps normalized images [N, 3, H, W] to feature maps [N, C, H / stride, W / stride]."""
        return self.run_stage(2, self.run_stage(1, self.run_stage(0, images)))

    def run_stage(self, index: int, maps: Tensor) -> Tensor:
        """Runs the stage `index` (0, 1 or 2). Its output has `widths[index]` channels."""
        use_checkpointing = self.gradient_checkpointing and torch.is_grad_enabled()
        for block in self.stages[index].children():
            maps = _run_with_gradient_checkpointing(block, maps) if use_checkpointing else block(maps)
        return maps

    def freeze_first_stage(self) -> None:
        """Excludes the first stage from training. Its maps are the largest, so its gradients cost the most."""
        self.stages[0].requires_grad_(False)

    def load_imagenet_weights(self, file: Path | None) -> None:
        """Loads ImageNet weights from a timm or torchvision state dict `file`, or if None from the Hugging Face hub."""
        if self.name in NETWORKS:
            raise EdgeReidError(
                f"The backbone {self.name} has no ImageNet weights. Pass a checkpoint of it with `start_from=...`, "
                'or set the recipe key weights to "none".'
            )
        if file and not file.is_file():
            raise EdgeReidError(f'There is no file {file}. The recipe key weights takes "hub", "none" or a file path.')
        try:
            network = timm.create_model(self.name, pretrained=file is None, checkpoint_path=file)
        except Exception as error:  # the hub's, safetensors' and torch's errors have no narrower common base class
            if file:  # torch's message is omitted, because it can recommend an unsafe way to load
                raise EdgeReidError(
                    f"{file} is not a timm or torchvision state dict of {self.name}. The recipe key weights takes "
                    "the backbone's ImageNet weights, and neither an edgereid checkpoint nor an ONNX file."
                ) from error
            raise EdgeReidError(
                f"Cannot load {self.name} weights from the Hugging Face hub ({summarize_error(error)}). "
                'To train offline, set the recipe key weights to a file path or to "none".'
            ) from error
        self.stages.load_state_dict(_split_timm_network_into_stages(network).state_dict())


def _split_timm_network_into_stages(network: Any) -> nn.ModuleList:
    """Splits a timm ResNet or MobileNet into three stages, and sets its last stride to 1 in place."""
    if hasattr(network, "layer1"):
        stem = nn.Sequential(network.conv1, network.bn1, network.act1, network.maxpool)
        stages = [[stem, *network.layer1], [*network.layer2], [*network.layer3, *network.layer4]]
        last_downsampling = network.layer4[0]
    else:
        groups = list(network.blocks)
        stem = nn.Sequential(network.conv_stem, network.bn1)
        stages = [[stem, *groups[0], *groups[1]], [*groups[2]], [*chain.from_iterable(groups[3:])]]
        if hasattr(network, "bn2"):  # MobileNetV2 has its expansion layer before the pooling, and V3 after it
            stages[2].append(nn.Sequential(network.conv_head, network.bn2))
        last_downsampling = groups[5][0]
    for layer in last_downsampling.modules():
        if isinstance(layer, nn.Conv2d):
            layer.stride = (1, 1)
    return nn.ModuleList(nn.Sequential(*stage) for stage in stages)


def _run_with_gradient_checkpointing(block: nn.Module, maps: Tensor) -> Tensor:
    output: Tensor = checkpoint(
        block, maps, use_reentrant=False, context_fn=lambda: (nullcontext(), _freeze_running_statistics(block))
    )
    return output


@contextmanager
def _freeze_running_statistics(block: nn.Module) -> Iterator[None]:
    """Sets batch norm momentum to 0, so that the recomputation does not update the running statistics again."""
    momenta = {layer: layer.momentum for layer in block.modules() if isinstance(layer, nn.BatchNorm2d)}
    for layer in momenta:
        layer.momentum = 0
    try:
        yield
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
