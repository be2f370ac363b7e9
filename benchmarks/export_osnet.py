"""Exports BoxMOT's OSNet x0.25, in the peers' environment.

The weights come from osnet_x0_25.pth in the working directory, which prepare.py converts to osnet_x0_25.pt. Without
it they are random, with batch norm statistics from the benchmark's crops. The weights affect speed only by deciding
whether bf16 meets the minimum cosine.
"""

from pathlib import Path

import numpy as np
import torch
from boxmot.reid.core.registry import ReIDModelRegistry

if __name__ == "__main__":
    torch.manual_seed(0)
    pixels = torch.from_numpy(np.load("clips.npy")[:, :2]).flatten(0, 1).permute(0, 3, 1, 2)
    images = (torch.nn.functional.interpolate(pixels.float(), (256, 128)) - 115) / 58
    network = ReIDModelRegistry.build_model("osnet_x0_25", None, num_classes=1, pretrained=False, use_gpu=False)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.BatchNorm1d):
            layer.momentum = 1
    with torch.no_grad():
        network.train()(images)
    if (checkpoint := Path("osnet_x0_25.pt")).exists():
        network.classifier = torch.nn.Identity()
        weights = torch.load(checkpoint, "cpu", weights_only=True)
        network.load_state_dict({name: value for name, value in weights.items() if not name.startswith("classifier")})
    axes = {"images": {0: "batch"}}
    torch.onnx.export(
        network.eval(), (images[:2],), "osnet_x0_25.onnx", input_names=["images"], dynamic_axes=axes, dynamo=False
    )
