"""Orchestrates a training run: initialization or resume, periodic evaluation and checkpointing."""

import logging
import math
import time
from collections.abc import Collection

import msgspec

from edgereid.data.dataset import Dataset
from edgereid.evaluation.evaluation_set import EvaluationSet, score_model
from edgereid.evaluation.protocols import NothingToScoreError, build_evaluation_set
from edgereid.models.checkpoint import Checkpoint, read_checkpoint
from edgereid.models.torch_backend import TorchBackend
from edgereid.progress import track_progress
from edgereid.training.factory import create_trainer
from edgereid.training.hardware import Hardware, initialize_hardware
from edgereid.training.pretrained_init import load_pretrained_init
from edgereid.training.recipes.schema import Recipe
from edgereid.training.resume import compute_run_fingerprint, resolve_resumed_recipe, restore_trainer
from edgereid.training.run_files import RunFiles
from edgereid.training.trainer import History
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import CheckError

log = logging.getLogger(__name__)


def run_training(
    dataset: Dataset,
    recipe: Recipe,
    files: RunFiles,
    max_steps: int | None = None,
    explicit_keys: Collection[str] | None = None,
) -> History | None:
    """Trains, and writes the weights of the last step. Returns the history on rank 0, and None on other ranks.

    `explicit_keys` are the recipe keys that the user set, and None means all. Their values must match those of a
    resumed run, and take precedence over a pretrained model's config.

    Raises:
        CheckError: The loss became NaN or infinite.
    """
    with initialize_hardware() as hardware:
        run = _TrainingRun(dataset, recipe, files, hardware, explicit_keys)
        run.train(max_steps)
        return run.trainer.history if hardware.is_main_process else None


class _TrainingRun:
    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        files: RunFiles,
        hardware: Hardware,
        explicit_keys: Collection[str] | None,
    ) -> None:
        pretrained, model_config = None, recipe.model
        if files.resume_from:
            checkpoint = read_checkpoint(files.resume_from)
            recipe = resolve_resumed_recipe(recipe, explicit_keys, checkpoint, files.resume_from)
            model_config = checkpoint.model
        elif recipe.start_from:
            pretrained = load_pretrained_init(recipe.start_from)
            model_config = pretrained.resolve_model_config(recipe.model, explicit_keys)
        self._requested_recipe = recipe  # stored for the comparison on resume, without the pretrained model's config
        recipe = msgspec.structs.replace(recipe, model=model_config)
        self._dataset = dataset.with_simulated_infrared([str(camera) for camera in recipe.data.simulate_infrared])
        self._recipe, self._files, self._hardware = recipe, files, hardware
        self._fingerprint = compute_run_fingerprint(dataset, hardware.world_size)
        if files.resume_from:
            recipe_without_weights = msgspec.structs.replace(recipe, weights="none")  # the checkpoint supplies them
            self.trainer = create_trainer(recipe_without_weights, self._dataset.train, hardware)
            restore_trainer(self.trainer, checkpoint, self._fingerprint, files.resume_from)
        else:
            self.trainer = create_trainer(recipe, self._dataset.train, hardware, pretrained)

    def train(self, max_steps: int | None) -> None:
        trainer, is_main_process = self.trainer, self._hardware.is_main_process
        total_steps = trainer.schedule.total_steps
        last_step = total_steps if max_steps is None else min(total_steps, max_steps)
        evaluation_set = None
        if is_main_process:
            self._files.output.parent.mkdir(parents=True, exist_ok=True)
            self._log_start()
            evaluation_set = self._create_evaluation_set()

        saved_at = time.monotonic()
        for row in track_progress(
            trainer.run_steps(last_step), "Training", last_step - trainer.step, hidden=not is_main_process
        ):
            self._check_loss_is_finite(row["loss"])
            if evaluation_set and self._is_evaluation_step():
                row.update(self._evaluate_model(evaluation_set))
            is_save_due = time.monotonic() - saved_at >= self._recipe.run.save_seconds
            if is_main_process and is_save_due and trainer.step < last_step:
                self._files.save_progress(self._create_checkpoint(), trainer.history)
                saved_at = time.monotonic()
        if is_main_process:
            self._files.save_result(self._create_checkpoint(), trainer.history)

    def _log_start(self) -> None:
        trainer, dataset = self.trainer, self._dataset
        precision = str(trainer.objective.autocast or "float32").removeprefix("torch.")
        log.info(
            f"Training on {trainer.batches.identity_count} people of {dataset.root} ({dataset.description}), from step "
            f"{trainer.step} of {trainer.schedule.total_steps}, on {self._hardware.device} in {precision}."
        )
        if trainer.batches.ranking != self._recipe.loss.ranking:
            log.info("Most identities have only one modality, so the ranking loss falls back to batch-hard triplet.")

    def _create_evaluation_set(self) -> EvaluationSet | None:
        if not self._recipe.run.evaluations:
            return None
        try:
            return build_evaluation_set(self._dataset)
        except NothingToScoreError as error:
            log.info(f"{error} Training continues without evaluation.")
            return None

    def _check_loss_is_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            last_good = self._files.last_checkpoint
            checkpoint_status = (
                f"The last good checkpoint is {last_good}." if last_good.exists() else "Nothing was saved."
            )
            raise CheckError(
                f"The loss became {loss} at step {self.trainer.step}. {checkpoint_status} "
                "Try a lower optimizer.learning_rate, with another output."
            )

    def _is_evaluation_step(self) -> bool:
        """Returns whether this step ends one of `run.evaluations` equal intervals of the run."""
        step, total_steps = self.trainer.step, self.trainer.schedule.total_steps
        evaluation_count = self._recipe.run.evaluations
        return step * evaluation_count // total_steps > (step - 1) * evaluation_count // total_steps

    def _evaluate_model(self, evaluation_set: EvaluationSet) -> dict[str, float]:
        backend = TorchBackend(self.trainer.model, self._recipe.model, self._hardware.device)
        scores = score_model(Embedder(backend), evaluation_set)
        return {"map": scores.map, "rank1": scores.rank1}

    def _create_checkpoint(self) -> Checkpoint:
        is_finished = self.trainer.step == self.trainer.schedule.total_steps
        return Checkpoint(
            model=self._recipe.model,
            weights=self.trainer.model.state_dict(),
            recipe=msgspec.to_builtins(self._requested_recipe),
            training=None if is_finished else self.trainer.get_state() | {"identity": self._fingerprint},
        )
