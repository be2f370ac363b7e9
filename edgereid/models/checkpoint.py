"""Reads and writes edgereid's .pt checkpoints."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeGuard

import msgspec
import torch

from edgereid.models.base import ReidModel
from edgereid.models.config import ModelConfig
from edgereid.models.importers.state_dicts import import_third_party_checkpoint
from edgereid.models.registry import AnyModelConfig, create_model
from edgereid.models.torch_file import read_torch_file, reject_weights_larger_than_file
from edgereid_runtime.errors import CheckError, EdgeReidError
from edgereid_runtime.formats.manifest import Manifest, reject_newer_format_version
from edgereid_runtime.system.files import atomic_write

CHECKPOINT_VERSION = 2  # version 1 has a subset of the model kinds and config fields, and needs no conversion


class Checkpoint(msgspec.Struct, kw_only=True):
    """The contents of a .pt file: the model config, the weights and, for an unfinished run, the training state."""

    format: Literal["edgereid"] = "edgereid"
    version: int = CHECKPOINT_VERSION
    model: AnyModelConfig
    weights: dict[str, torch.Tensor]
    recipe: dict[str, Any]  # read only to resume a run
    training: dict[str, Any] | None = None
    stranger_distance: Annotated[float, msgspec.Meta(gt=0, le=2)] | None = None  # as in `Manifest`


def write_checkpoint(
    path: Path, checkpoint: Checkpoint, before_replace: Callable[[], object] = lambda: None, *, private: bool = False
) -> None:
    """Writes `checkpoint` to `path` atomically. `before_replace` is called just before the final rename.

    With `private`, only the owner can read the file.

    Raises:
        CheckError: A weight is not finite.
    """
    weights = {name: tensor.cpu().contiguous() for name, tensor in checkpoint.weights.items()}
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise CheckError(f"The weights contain NaN or infinity, so {path} was not written.")
    contents = msgspec.structs.asdict(checkpoint) | {"model": msgspec.to_builtins(checkpoint.model), "weights": weights}
    # With a Python file object, a full disk raises OSError.
    with (
        atomic_write(path, private=private, before_replace=before_replace) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        try:
            torch.save(contents, file)
        except RuntimeError as error:
            raise error.__context__ or error from None


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a checkpoint onto the CPU, without executing pickled code.

    Raises:
        EdgeReidError: The file is corrupt, is not an edgereid checkpoint, or has a newer version.
    """
    contents = read_torch_file(path)
    if not _is_edgereid_checkpoint(contents):
        raise EdgeReidError(f"{path} was not written by `edgereid train`.")
    return _parse_checkpoint(contents, path)


def load_model_from_checkpoint(path: Path) -> tuple[ReidModel, ModelConfig]:
    """Loads an edgereid or third-party checkpoint. Returns the model, on the CPU in eval mode, and its config.

    Raises:
        EdgeReidError: The file cannot be read, or its weights match neither its config nor a supported network.
    """
    return load_model_and_stranger_distance(path)[:2]


def load_model_and_stranger_distance(path: Path) -> tuple[ReidModel, ModelConfig, float | None]:
    """Returns the result of `load_model_from_checkpoint`, and the impostor distance if the checkpoint has one."""
    contents = read_torch_file(path)
    if not _is_edgereid_checkpoint(contents):
        return *import_third_party_checkpoint(contents, path), None
    checkpoint = _parse_checkpoint(contents, path)
    # Compare shapes on the meta device first, so that a small file cannot cause a huge allocation.
    with torch.device("meta"):
        expected = _get_named_shapes(create_model(checkpoint.model).state_dict())
    if mismatches := expected ^ _get_named_shapes(checkpoint.weights):
        raise EdgeReidError(f"The weights in {path} do not match its model config, first at {min(mismatches)[0]!r}.")
    reject_weights_larger_than_file(checkpoint.weights, path)
    model = create_model(checkpoint.model)
    model.load_state_dict(checkpoint.weights)
    return model.eval(), checkpoint.model, checkpoint.stranger_distance


def build_manifest(model: ReidModel, config: ModelConfig) -> Manifest:
    """Returns the model's manifest, whose embedding space id is a hash of the weights and the input size."""
    # The rest of the config is excluded, so that fields added in later releases do not change the id.
    space = hashlib.sha256(f"{config.height}x{config.width}".encode())
    for _, tensor in sorted(model.state_dict().items()):
        space.update(tensor.cpu().contiguous().numpy().data)
    return Manifest(
        model=f"{config.__struct_config__.tag}, {config.backbone.partition('.')[0]}",
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        height=config.height,
        width=config.width,
        window=model.window,
        token_width=model.token_width,
        embedding_width=model.embedding_width,
        space=space.hexdigest()[:16],
    )


def _is_edgereid_checkpoint(contents: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(contents, dict) and contents.get("format") == "edgereid"


def _parse_checkpoint(contents: dict[str, Any], path: Path) -> Checkpoint:
    try:
        reject_newer_format_version(msgspec.convert(contents.get("version"), int), CHECKPOINT_VERSION, path)
        return msgspec.convert(contents, Checkpoint)
    except msgspec.ValidationError as error:
        raise EdgeReidError(f"{path} is a corrupt checkpoint: {error}") from error


def _get_named_shapes(weights: dict[str, torch.Tensor]) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in weights.items()}
