"""Runs every architecture variant through export, the Embedder and TensorRT's builder."""

import numpy as np
import pytest
import timm
import torch
from support.models import create_untrained_backend, trace_backend_to_export_source

from edgereid import Embedder
from edgereid.deploy.export import export_source
from edgereid.deploy.options import ExportOptions
from edgereid_export.tensorrt.engine import build_engine
from edgereid_runtime.arrays import compute_row_cosines, l2_normalize
from edgereid_runtime.backends.tensorrt.library import list_installed_libraries
from edgereid_runtime.images.preprocessing import preprocess_crop

VARIANTS = {
    "three CSTB, uneven parts": ("hcstnet-small", "blocks=3", "rows=3", "columns=2", "heads=4", "groups=8", "frames=5"),
    "pooling, MobileNetV2": ("hcstnet-small", "temporal=pooling", "backbone=mobilenetv2_100"),
    "NTAB, one frame": ("hcstnet-small", "temporal=ntab", "rows=1", "frames=1"),
    "CGTB": ("hcstnet-small", "temporal=cgtb", "rows=2"),
    "GRU": ("hcstnet-small", "temporal=gru", "rows=1", "frames=4"),
    "CET, class branch, MobileNetV3": ("cet-small", "branches=class", "neck=false", "backbone=mobilenetv3_large_100"),
    "CET, FFLV, no RT": ("cet-small", "branches=fflv", "residual_transformers=false", "positions=sinusoidal"),
    "PCB": ("pcb-small",),
}


@pytest.fixture
def small_resnet(monkeypatch):
    """Makes ResNet-18 shallow and narrow. These variants differ in the head, and other tests export the real one."""
    create_model = timm.create_model
    overrides = {"resnet18": {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 128)}}
    monkeypatch.setattr(
        timm, "create_model", lambda name, **options: create_model(name, **options, **overrides.get(name, {}))
    )


def randomize_head_weights(model):
    """At initialization the blocks are nearly the identity, so an incorrect export of them would pass."""
    for name, parameter in model.named_parameters():
        if name.startswith("blocks.") and parameter.ndim > 1:
            parameter.normal_(std=(parameter.shape[1] * (2 if "qkv" in name else 1)) ** -0.5)


@pytest.mark.slow
@pytest.mark.usefixtures("small_resnet")
@pytest.mark.parametrize("name", VARIANTS)
def test_exported_variant_matches_pytorch(name, crops, tmp_path):
    recipe, *settings = VARIANTS[name]
    settings = [f"model.{setting}" for setting in (*settings, "height=64", "width=32")]
    backend = create_untrained_backend(recipe, *settings, change=randomize_head_weights)
    source, model = trace_backend_to_export_source(backend), backend.graph.model
    # The reference is the training forward pass, which has no padding, on a full window and on a shorter one.
    sequences = [crops[: model.window], crops[20 : 20 + max(1, model.window - 2)]]
    with torch.no_grad():
        clips = [
            torch.from_numpy(np.stack([preprocess_crop(crop, 64, 32, "rgb") for crop in sequence]))
            for sequence in sequences
        ]
        expected = l2_normalize(np.vstack([model(clip[None]).embedding for clip in clips]))

    for precision, min_cosine in (("fp32", 0.99999), ("fp16", 0.999)):
        export_source(source, path := tmp_path / "model.onnx", ExportOptions(precision))
        assert compute_row_cosines(Embedder(path).embed(sequences, color="rgb"), expected).min() >= min_cosine
    if list_installed_libraries():
        assert build_engine(path, tmp_path / "model.plan").engine

    if "CSTB" in name:  # negative control: the comparison distinguishes the channel shuffle from its inverse
        model.blocks[0].qkv.groups = 3 * model.token_width // 8
        with torch.no_grad():
            assert compute_row_cosines(model(clips[0][None]).embedding.numpy(), expected[:1]) < 0.99
