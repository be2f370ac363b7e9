"""Resumes a run from its checkpoint, after checking that the recipe and the data still match."""

import hashlib
from collections.abc import Collection
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from edgereid.data.dataset import Dataset
from edgereid.models.checkpoint import Checkpoint
from edgereid.training.recipes.schema import Recipe
from edgereid.training.trainer import Trainer
from edgereid_runtime.errors import EdgeReidError, summarize_error


def compute_run_fingerprint(dataset: Dataset, world_size: int) -> dict[str, Any]:
    """Returns the values besides the recipe that must not change on resume. Checkpoints store these keys.

    The frame files are excluded, so that a run can resume after a corrupt image is deleted.
    """
    people = list(dict.fromkeys(tracklet.person for tracklet in dataset.train))
    return {
        "set of training people": hashlib.sha256(ascii(people).encode()).hexdigest(),
        "number of processes": world_size,
    }


def resolve_resumed_recipe(
    requested: Recipe, explicit_keys: Collection[str] | None, checkpoint: Checkpoint, path: Path
) -> Recipe:
    """Returns the recipe stored in `checkpoint`. Raises EdgeReidError if `requested` conflicts with it.

    Built-in recipes change between releases, so only the model and `explicit_keys` must match. If `explicit_keys` is
    None, as for a recipe file, all keys must match.
    """
    if checkpoint.training is None:
        raise EdgeReidError(f"{path} is from a finished run, so there is nothing to resume.")
    try:
        stored = msgspec.convert(checkpoint.recipe, Recipe)
    except msgspec.ValidationError as error:
        raise EdgeReidError(f"Cannot resume {path}: its recipe is corrupt ({error}).") from error
    stored = msgspec.structs.replace(stored, run=requested.run, weights=requested.weights)
    if not requested.start_from or Path(requested.start_from) == Path(stored.start_from):  # optional on resume
        requested = msgspec.structs.replace(requested, start_from=stored.start_from)
    compared_keys = Recipe.__struct_fields__ if explicit_keys is None else ("model", *explicit_keys)
    for key in compared_keys:
        if key == "model.kind":  # the struct's tag, which the comparison of "model" covers
            continue
        stored_value, requested_value = attrgetter(key)(stored), attrgetter(key)(requested)
        if stored_value != requested_value:
            raise EdgeReidError(
                f"Cannot resume {path}: it was started with another recipe ({key}): {stored_value!r}, not "
                f"{requested_value!r}. Use the original value, or pass `overwrite=True` instead of `resume=True`."
            )
    return stored


def restore_trainer(
    trainer: Trainer[Any, Any], checkpoint: Checkpoint, fingerprint: dict[str, Any], path: Path
) -> None:
    """Loads the weights and training state of `checkpoint` into `trainer`. `path` is for error messages.

    Raises:
        EdgeReidError: The run was started with another `fingerprint`, or its training state is corrupt.
    """
    state = checkpoint.training or {}
    try:
        for name, value in fingerprint.items():
            if state["identity"].get(name) != value:
                raise EdgeReidError(
                    f"Cannot resume {path}: it was started with another {name}: "
                    f"{state['identity'].get(name)}, not {value}."
                )
        trainer.load_state(checkpoint.weights, state)
    except (KeyError, RuntimeError, ValueError) as error:
        raise EdgeReidError(
            f"Cannot resume {path}: its training state is corrupt ({summarize_error(error)})."
        ) from error
