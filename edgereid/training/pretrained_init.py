"""Initializes a run from a pretrained re-ID model: an edgereid or third-party checkpoint, or a catalog model."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec
from torch import Tensor

from edgereid.models.base import ReidModel
from edgereid.models.catalog import CATALOG
from edgereid.models.checkpoint import load_model_from_checkpoint
from edgereid.models.config import ModelConfig
from edgereid.models.download import resolve_or_download_model_path
from edgereid.models.importers.intel import TRAINABLE_INTEL_MODEL, create_untrainable_error, import_intel_model
from edgereid_runtime.backends.registry import get_model_suffix
from edgereid_runtime.errors import EdgeReidError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainedInit:
    """The config and weights of the pretrained model. `name` is the recipe's `start_from`, for messages."""

    name: str
    config: ModelConfig
    weights: dict[str, Tensor]

    def resolve_model_config(self, requested: ModelConfig, explicit_keys: Collection[str] | None) -> ModelConfig:
        """Returns the model config to train with.

        That is the pretrained config if `requested` has the same kind and `explicit_keys` has no model key (None means
        all keys). Otherwise it is `requested` with the pretrained backbone. A model that uses the backbone's embedding
        head also inherits the pretrained input size, unless that is in `explicit_keys`.
        """
        has_model_keys = explicit_keys is None or any(key.startswith("model.") for key in explicit_keys)
        if type(requested) is type(self.config) and not has_model_keys:
            return self.config
        inherited_fields = ["backbone"]
        if (
            requested.uses_backbone_head
            and explicit_keys is not None
            and {"model.height", "model.width"}.isdisjoint(explicit_keys)
        ):
            inherited_fields += ["height", "width"]
        settings = msgspec.to_builtins(requested) | {name: getattr(self.config, name) for name in inherited_fields}
        try:
            return msgspec.convert(settings, type(requested))
        except msgspec.ValidationError as error:
            raise EdgeReidError(f"Cannot start from {self.name}: {error}.") from error

    def load_weights_into(self, model: ReidModel, config: ModelConfig) -> None:
        """Loads all weights into `model` if `config` equals the pretrained config, and otherwise only the backbone."""
        if config == self.config:
            model.load_state_dict(self.weights)
            log.info(f"Starting from all the weights of {self.name}, with its model settings.")
            return
        try:
            model.backbone.load_state_dict(
                {key: self.weights[f"backbone.{key}"] for key in model.backbone.state_dict()}
            )
        except KeyError as error:
            raise EdgeReidError(
                f"{self.name} has no weights for its backbone's embedding head, which this model requires. "
                "Use a recipe such as hcstnet-small."
            ) from error
        log.info(
            f"Starting from the backbone of {self.name} ({config.backbone}), with input size {config.height} x "
            f"{config.width}. The other layers are randomly initialized."
        )


def load_pretrained_init(source: str) -> PretrainedInit:
    """Loads `source`, which is a file path or a catalog name. A catalog model is downloaded if necessary."""
    if source in CATALOG and source != TRAINABLE_INTEL_MODEL:
        raise create_untrainable_error(source)
    model, config = _load_trainable_model(resolve_or_download_model_path(source))
    return PretrainedInit(source, config, model.state_dict())


def _load_trainable_model(path: Path) -> tuple[ReidModel, ModelConfig]:
    suffix = get_model_suffix(path)
    if suffix == ".plan":
        raise EdgeReidError(f"{path} is a TensorRT engine, which cannot be trained. Start from its checkpoint.")
    if suffix == ".onnx":
        return import_intel_model(path)
    return load_model_from_checkpoint(path)
