"""Builds a `Trainer` and its components from a recipe."""

from pathlib import Path

import msgspec
import torch

from edgereid.data.dataset import Tracklet
from edgereid.models.registry import create_model
from edgereid.training.batches import BatchDataset
from edgereid.training.hardware import Hardware
from edgereid.training.objective import SupervisedObjective
from edgereid.training.optimization import LearningRateSchedule, create_optimizer
from edgereid.training.pretrained_init import PretrainedInit
from edgereid.training.recipes.schema import Recipe
from edgereid.training.trainer import Trainer


def create_trainer(
    recipe: Recipe, tracklets: list[Tracklet], hardware: Hardware, pretrained: PretrainedInit | None = None
) -> Trainer[SupervisedObjective, BatchDataset]:
    """Creates a trainer at step 0. Weights that neither `pretrained` nor `recipe.weights` supplies are random."""
    torch.manual_seed(recipe.seed)
    model = create_model(recipe.model)
    model.backbone.gradient_checkpointing = recipe.run.gradient_checkpointing
    if recipe.fine_tuning.freeze_first_stage:
        model.backbone.freeze_first_stage()
    batches = BatchDataset(tracklets, recipe, model.window)
    if pretrained:
        pretrained.load_weights_into(model, recipe.model)
    elif recipe.weights != "none":
        with torch.random.fork_rng(devices=[]):  # keeps the classifier's initialization independent of `weights`
            model.backbone.load_imagenet_weights(None if recipe.weights == "hub" else Path(recipe.weights))

    autocast = hardware.autocast_dtype if recipe.run.mixed_precision else None
    loss_config = msgspec.structs.replace(recipe.loss, ranking=batches.ranking)
    objective = SupervisedObjective(model, batches.identity_count, loss_config, autocast, recipe.fine_tuning)
    objective.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    optimizer = create_optimizer(objective, recipe.optimizer, recipe.fine_tuning.relative_rate)
    schedule = LearningRateSchedule(recipe.schedule, batches.batches_per_epoch, hardware.world_size)
    scale_loss = autocast == torch.float16
    return Trainer(model, objective, batches, optimizer, schedule, hardware, seed=recipe.seed, scale_loss=scale_loss)
