"""Imports torchreid, BoxMOT and fast-reid checkpoints, inferring the architecture from state dict keys and shapes."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from edgereid.models.base import ReidModel
from edgereid.models.config import ModelConfig
from edgereid.models.networks.osnet import INTEL_OSNET, OSNETS
from edgereid.models.networks.registry import NETWORKS
from edgereid.models.networks.resnet import FAST_REID_2020_RESNETS, FAST_REID_RESNETS, TORCHREID_RESNETS
from edgereid.models.plain import Plain, PlainConfig
from edgereid.models.torch_file import reject_weights_larger_than_file
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import Side

Weights = dict[str, Tensor]

_TORCHREID_NETWORKS = [name for name in OSNETS | TORCHREID_RESNETS if name != INTEL_OSNET]
_CLASSIFIER_PREFIXES = ("classifier.", "heads.classifier.", "heads.weight")
# Only training reads these counters. Old files have none, and fast-reid's published files have an extra one.
_COUNTER_SUFFIX = ".num_batches_tracked"
_IMAGENET_NORMALIZATION = {"pixel_mean": IMAGENET_DEFAULT_MEAN, "pixel_std": IMAGENET_DEFAULT_STD}
_SUPPORTED_CHECKPOINTS_HINT = (
    "Supported checkpoints are torchreid's and BoxMOT's OSNet and ResNet-50, and fast-reid's BoT and SBS on ResNet-50. "
    "Export any other network to ONNX with its own code, and use that file."
)


def import_third_party_checkpoint(contents: object, path: Path) -> tuple[ReidModel, ModelConfig]:
    """Loads `contents`, read from `path`, strictly into a plain model. Returns it in eval mode, and its config.

    Raises:
        EdgeReidError: The weights match no supported network exactly, or require different preprocessing.
    """
    stored = contents if isinstance(contents, dict) else {}
    weights = _extract_embedding_weights(stored)
    if not weights:
        raise EdgeReidError(
            f"{path} was not written by `edgereid train`, and contains no state dict. {_SUPPORTED_CHECKPOINTS_HINT}"
        )
    reject_weights_larger_than_file(weights, path)
    _validate_preprocessing(stored, weights, path)
    weights = {key: tensor for key, tensor in weights.items() if key not in _IMAGENET_NORMALIZATION}

    candidates: Iterable[str] = _TORCHREID_NETWORKS
    if "heads.bnneck.weight" in weights:  # this key predates fast-reid's change to the max pooling
        weights = {key.replace("heads.bnneck.", "heads.bottleneck.0."): tensor for key, tensor in weights.items()}
        candidates = FAST_REID_2020_RESNETS
    elif "backbone.conv1.weight" in weights:
        candidates = FAST_REID_RESNETS
    name = _identify_network_by_weight_shapes(weights, candidates, path)

    with torch.device("meta"):
        network = NETWORKS[name]()
    counters = {key: torch.tensor(0) for key in network.state_dict() if key.endswith(_COUNTER_SUFFIX)}
    try:
        network.to_empty(device="cpu").load_state_dict(weights | counters)
    except RuntimeError as error:
        raise EdgeReidError(f"{path} is a corrupt checkpoint: some weights are not dense numeric tensors.") from error
    config = _create_config(stored, name, path)
    return Plain(config, network).eval(), config


def _extract_embedding_weights(stored: dict[Any, Any]) -> Weights:
    """Returns the state dict in `stored` without classifiers and batch counters, or {} if there is none."""
    state = next((stored[key] for key in ("state_dict", "model") if isinstance(stored.get(key), dict)), stored)
    if not all(isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()):
        return {}
    items = ((key.removeprefix("module."), tensor) for key, tensor in state.items())  # DataParallel's prefix
    return {
        key: tensor
        for key, tensor in items
        if not key.startswith(_CLASSIFIER_PREFIXES) and not key.endswith(_COUNTER_SUFFIX)
    }


def _validate_preprocessing(stored: dict[Any, Any], weights: Weights, path: Path) -> None:
    """Raises EdgeReidError if the checkpoint records a resize mode or normalization that differs from edgereid's."""
    if stored.get("preprocess") == "resize_pad":
        raise EdgeReidError(
            f"{path} was trained on letterboxed crops (preprocess is resize_pad), but edgereid stretches crops. "
            "Train it with BoxMOT's default preprocessing, resize."
        )
    for key, unit_values in _IMAGENET_NORMALIZATION.items():
        if key in weights:
            actual, expected = weights[key].flatten().float(), 255 * torch.tensor(unit_values)
            if actual.shape != expected.shape or not actual.allclose(expected, rtol=1e-3):
                raise EdgeReidError(
                    f"The {key} in {path} is not ImageNet's. Export it to ONNX with fast-reid, and use that file."
                )


def _identify_network_by_weight_shapes(weights: Weights, candidates: Iterable[str], path: Path) -> str:
    """Returns the candidate whose keys and shapes match exactly. Otherwise raises, naming the nearest one."""
    actual = {key: list(tensor.shape) for key, tensor in weights.items()}
    mismatches: dict[str, list[str]] = {}
    for name in candidates:
        expected = _get_expected_shapes(name)
        if actual == expected:
            return name
        if len(actual.keys() & expected.keys()) > len(expected) / 2:
            mismatches[name] = _describe_mismatches(actual, expected)
    if not mismatches:
        raise EdgeReidError(
            f"{path} was not written by `edgereid train`, and its weights, such as {next(iter(actual), 'none')!r}, "
            f"match no supported network. {_SUPPORTED_CHECKPOINTS_HINT}"
        )
    nearest = min(mismatches, key=lambda name: len(mismatches[name]))
    if nearest == "torchreid_resnet50" and actual.get("fc.weight") == [1000, 2048]:
        raise EdgeReidError(
            f"{path} is an ImageNet classifier, not a re-ID model. "
            "To train from it, set the recipe key weights to its path."
        )
    first, *others = mismatches[nearest]
    count = f" That is one of {len(others) + 1} differences." if others else ""
    raise EdgeReidError(f"{path} is closest to {nearest}, but {first}.{count} {_SUPPORTED_CHECKPOINTS_HINT}")


@cache
def _get_expected_shapes(name: str) -> dict[str, list[int]]:
    with torch.device("meta"):
        state = NETWORKS[name]().state_dict()
    return {key: list(tensor.shape) for key, tensor in state.items() if not key.endswith(_COUNTER_SUFFIX)}


def _describe_mismatches(actual: dict[str, list[int]], expected: dict[str, list[int]]) -> list[str]:
    return [
        *(
            f"its {key!r} has the shape {actual[key]} and not {shape}"
            for key, shape in expected.items()
            if actual.get(key, shape) != shape
        ),
        *(f"it also has {key!r}" for key in actual if key not in expected),
        *(f"it lacks {key!r}" for key in expected if key not in actual),
    ]


def _create_config(stored: dict[Any, Any], name: str, path: Path) -> PlainConfig:
    """Creates the config of network `name`, with the input size that BoxMOT records, or else the upstream default."""
    default = (384, 128) if name.startswith("fastreid_sbs") else (256, 128)
    try:
        height, width = msgspec.convert(stored.get("img_size", default), tuple[Side, Side])
        return PlainConfig(backbone=name, height=height, width=width)
    except (msgspec.ValidationError, ValueError) as error:
        raise EdgeReidError(f"The img_size in {path} is not a valid height and width: {error}") from error
