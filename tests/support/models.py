"""Recipe overrides for small models, and factories of test models."""

_SMALL_RUN = ["weights=none", "model.height=48", "model.width=32", "run.evaluations=0", "schedule.warmup=5"]
_FAST_CONVERGENCE = ["data.erasing=0", "data.lighting=0", "data.crop_padding=1", "optimizer.learning_rate=1e-3"]
TINY_HCSTNET = [
    *_SMALL_RUN,
    *_FAST_CONVERGENCE,
    "model.rows=2",
    "data.people=12",
    "data.instances=1",
    "data.clip_frames=1",
    "schedule.length=100",
]
TINY_CET = [
    *_SMALL_RUN,
    *_FAST_CONVERGENCE,
    "model.parts=3",
    "model.encoder_width=64",
    "data.people=12",
    "data.instances=3",
    "schedule.length=120",
]


def load_test_recipe(name, overrides=()):
    """Loads a recipe with `overrides` in the KEY=VALUE syntax of --set."""
    from edgereid.cli.train import parse_recipe_overrides
    from edgereid.training.recipes.loading import load_recipe

    return load_recipe(name, parse_recipe_overrides(overrides))


def create_untrained_backend(recipe, *overrides, change=None):
    """Returns a TorchBackend with seeded weights. `change(model)` may modify them first."""
    import torch

    from edgereid.models.registry import create_model
    from edgereid.models.torch_backend import TorchBackend

    torch.manual_seed(0)
    config = load_test_recipe(recipe, overrides).model
    model = create_model(config)
    with torch.no_grad():
        fill_zero_weights_and_fit_batch_norms(model)
        if change:
            change(model)
    return TorchBackend(model, config, torch.device("cpu"))


def write_shallow_osnet_checkpoint(path, monkeypatch, frames=None):
    """Writes an untrained OSNet whose statistics fit `frames`, or noise. For speed, streams are patched to depth 1."""
    import torch

    from edgereid.models.checkpoint import Checkpoint, write_checkpoint
    from edgereid.models.networks import osnet_blocks
    from edgereid.models.plain import Plain, PlainConfig

    create_stream = osnet_blocks._create_stream
    monkeypatch.setattr(osnet_blocks, "_create_stream", lambda width, _: create_stream(width, 1))
    torch.manual_seed(0)
    model = Plain(config := PlainConfig(backbone="osnet_x0_25", height=64, width=32))
    for layer in model.modules():
        layer.momentum = 1
    frames = torch.randint(256, (16, 64, 32, 3), dtype=torch.uint8) if frames is None else torch.tensor(frames)
    model.train().extract_features(frames)
    write_checkpoint(path, Checkpoint(model=config, weights=model.state_dict(), recipe={}))
    return path


def fill_zero_weights_and_fit_batch_norms(model):
    """Fills zero-initialized weights and fits batch norm statistics, so that every layer affects the output."""
    import torch

    from edgereid_runtime.images.generated import draw_test_images

    for name, parameter in model.named_parameters():
        if name.endswith("weight") and not parameter.any():
            parameter.normal_(std=0.05) if parameter.ndim > 1 else parameter.fill_(0.3)
    for layer in model.backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
        if getattr(layer, "has_skip", False) and hasattr(layer, "bn3"):
            layer.bn3.weight.fill_(0.3)  # as for ResNet: at scale 1, random residual branches amplify rounding errors
    frames = torch.cat(
        [torch.from_numpy(draw_test_images(64, 32)), torch.randint(256, (4, 64, 32, 3), dtype=torch.uint8)]
    )
    model.backbone.train()(model.normalize(frames))


def trace_backend_to_export_source(backend):
    from edgereid import Embedder
    from edgereid.deploy.sources import ExportSource
    from edgereid_export.onnx.tracing import trace_to_onnx

    return ExportSource(Embedder(backend), trace_to_onnx(backend.graph, backend.manifest))


def create_external_network(checkpoint):
    """Returns an image-to-features network, as third-party toolkits export, with the backbone of `checkpoint`."""
    import torch

    from edgereid.models.checkpoint import load_model_from_checkpoint

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = load_model_from_checkpoint(checkpoint)[0].backbone

        def forward(self, images):
            pooled = torch.nn.functional.adaptive_avg_pool2d(self.backbone(images), 1)
            return pooled.view(pooled.size(0), -1)

    return Network().eval()


def write_fake_intel_model(path, crops):
    """Writes a test double for intel-0287: its network with random weights, and batch norms fitted to `crops`."""
    import warnings

    import numpy as np
    import torch

    from edgereid.models.networks.osnet import INTEL_INPUT_SIZE, IntelOsnet
    from edgereid.models.networks.osnet_blocks import OmniScaleBlock
    from edgereid_runtime.images.preprocessing import preprocess_crop

    torch.manual_seed(0)
    network = IntelOsnet()
    frames = np.stack([preprocess_crop(crop, *INTEL_INPUT_SIZE, "rgb") for crop in crops])
    images = torch.from_numpy(frames).permute(0, 3, 1, 2).float()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the legacy exporter is deprecated
        for parameter in network.parameters():  # the exporter would merge tensors with equal values
            parameter.add_(torch.randn_like(parameter), alpha=1e-3)
        network.global_avgpool.weight.abs_()  # a weighted mean, which tolerates a shifted crop
        for layer in network.modules():
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                layer.momentum = 1
            if isinstance(layer, OmniScaleBlock):  # undamped random branches amplify quantization error
                layer.conv3.bn.weight.mul_(0.3)
        network(images)
        # Without constant folding the weights keep their names, as in Intel's file.
        torch.onnx.export(network.eval(), images[:1], path, do_constant_folding=False, dynamo=False)
