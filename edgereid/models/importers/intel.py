"""Imports the weights of intel-0287 for training. Its ONNX initializers have their PyTorch parameter names."""

from pathlib import Path

import onnx
import torch

from edgereid.models.base import ReidModel
from edgereid.models.config import ModelConfig
from edgereid.models.networks.osnet import INTEL_INPUT_SIZE, INTEL_OSNET, IntelOsnet
from edgereid.models.plain import Plain, PlainConfig
from edgereid_export.external.loading import load_onnx
from edgereid_runtime.errors import EdgeReidError

TRAINABLE_INTEL_MODEL = "intel-0287"


def import_intel_model(path: Path) -> tuple[ReidModel, ModelConfig]:
    """Loads an ONNX file with the architecture of intel-0287. Returns the model in eval mode, and its config.

    Raises:
        EdgeReidError: The file has any other architecture.
    """
    initializers = load_onnx(path, load_external_data=False).graph.initializer
    network = IntelOsnet()
    tensors = {tensor.name: tensor for tensor in initializers if _is_embedding_weight(tensor.name)}
    expected = {name: list(tensor.shape) for name, tensor in network.state_dict().items() if _is_embedding_weight(name)}
    has_inline_data = all(tensor.data_location == tensor.DEFAULT for tensor in tensors.values())
    if not has_inline_data or {name: list(tensor.dims) for name, tensor in tensors.items()} != expected:
        raise create_untrainable_error(path)
    weights = {name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for name, tensor in tensors.items()}
    network.load_state_dict(weights)
    height, width = INTEL_INPUT_SIZE
    config = PlainConfig(backbone=INTEL_OSNET, height=height, width=width)
    return Plain(config, network).eval(), config


def create_untrainable_error(model: str | Path) -> EdgeReidError:
    """Creates the error for an ONNX `model` whose architecture has no PyTorch implementation."""
    return EdgeReidError(
        f"{model} can be exported, but not trained: the only trainable ONNX model is {TRAINABLE_INTEL_MODEL}. "
        "Start from that, or from a checkpoint."
    )


def _is_embedding_weight(name: str) -> bool:
    return not (name.startswith("classifier.") or name.endswith("num_batches_tracked"))
