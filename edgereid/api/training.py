"""Defines `edgereid.train`."""

import os
from collections.abc import Mapping
from pathlib import Path

from edgereid.api.arguments import StrPath, validate_argument, validate_output_path
from edgereid.data.layouts import read_dataset
from edgereid.results import TrainingResult
from edgereid.training.recipes import BUILT_IN_RECIPES
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.extras import require_modules


def train(
    data: StrPath,
    recipe: StrPath,
    output: StrPath = "ckpt.pt",
    *,
    start_from: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    max_steps: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> TrainingResult:
    """Trains a model and saves the weights of its last step. Requires the `train` extra.

    Args:
        data: The directory of a labeled dataset.
        recipe: The name of a built-in recipe, such as "hcstnet-small", or the path of a TOML file.
        output: The checkpoint to write. Its metrics are written beside it.
        start_from: A pretrained model to fine-tune: an edgereid, torchreid, BoxMOT or fast-reid checkpoint, or
            "intel-0287". It initializes the backbone. If its model kind is the recipe's, it also provides the other
            layers and the model settings, unless you set model settings explicitly.
        settings: Overrides of the recipe, such as `{"seed": 1, "model.rows": 2}`.
        max_steps: The step at which to pause. With 0, the model stays untrained.
        resume: Whether to resume the unfinished run of `output`.
        overwrite: Whether to replace an existing checkpoint. By default it is kept as a numbered backup.

    Returns:
        The checkpoint's path, and the losses and metrics of every step.

    Raises:
        EdgeReidError: The data, the recipe or the output path is invalid.
        CheckError: The loss became NaN or infinite.
    """
    validate_argument("max_steps", max_steps, int, ge=0)
    require_modules("torch")
    from edgereid.training.recipes.loading import load_recipe
    from edgereid.training.run import run_training
    from edgereid.training.run_files import RunFiles

    if start_from is not None:
        settings = {**(settings or {}), "start_from": start_from}
    output, loaded_recipe = Path(output), load_recipe(os.fspath(recipe), settings)
    if loaded_recipe.start_from and (conflicting_keys := {"weights", "model.backbone"}.intersection(settings or ())):
        raise EdgeReidError(
            f"{min(conflicting_keys)} cannot be set, since the backbone comes from {loaded_recipe.start_from}. "
            "Choose another model with `start_from=...`."
        )
    inputs = Path(loaded_recipe.weights), Path(loaded_recipe.start_from)
    validate_output_path(output, ".pt", *inputs)
    files = RunFiles(output, resume, overwrite)
    validate_output_path(files.last_checkpoint, ".pt", *inputs)
    explicit_keys = list(settings or ()) if recipe in BUILT_IN_RECIPES else None
    history = run_training(read_dataset(Path(data)), loaded_recipe, files, max_steps, explicit_keys)
    return TrainingResult(output, history or [], is_leader=history is not None)
