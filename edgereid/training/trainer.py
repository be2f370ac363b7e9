"""The training loop and its resumable state."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from edgereid.models.base import ReidModel
from edgereid.training.hardware import Hardware
from edgereid.training.objective import Objective
from edgereid.training.optimization import LearningRateSchedule
from edgereid_runtime.errors import EdgeReidError

History = list[dict[str, float]]  # one row of metrics per step
ObjectiveType = TypeVar("ObjectiveType", bound=Objective)
BatchesType = TypeVar("BatchesType", bound=Dataset[Any])


class Trainer(Generic[ObjectiveType, BatchesType]):
    """Runs optimizer steps on an objective, and saves and restores the training state.

    Args:
        model: The model to train.
        objective: Wraps `model`, and computes the named losses of a batch. It must be on `hardware.device`.
        batches: The training batches, by index. Each is a named tuple of the objective's arguments, with `clips`.
        optimizer: Optimizes the objective's parameters. Each parameter group has a `peak_rate`.
        schedule: Scales the peak rates, and defines the number of steps.
        hardware: The device and the distributed rank.
        seed: The base seed of each step's dropout.
        scale_loss: Whether to use loss scaling, without which small FP16 gradients underflow.
    """

    def __init__(
        self,
        model: ReidModel,
        objective: ObjectiveType,
        batches: BatchesType,
        optimizer: torch.optim.Optimizer,
        schedule: LearningRateSchedule,
        hardware: Hardware,
        *,
        seed: int,
        scale_loss: bool,
    ) -> None:
        self.model, self.objective, self.batches = model, objective, batches
        self.schedule, self.hardware = schedule, hardware
        self.history: History = []
        self._optimizer, self._seed = optimizer, seed
        self._scaler = torch.GradScaler(hardware.device.type, enabled=scale_loss)

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return len(self.history)

    def run_steps(self, last_step: int) -> Iterator[dict[str, float]]:
        """Trains until `last_step` steps are complete in total, and yields each step's history row."""
        hardware = self.hardware
        objective = DistributedDataParallel(self.objective) if hardware.world_size > 1 else self.objective
        # Each step consumes `world_size` consecutive batches, one per rank.
        first_batch = self.step * hardware.world_size + hardware.rank
        batch_indices = range(first_batch, last_step * hardware.world_size, hardware.world_size)
        loader = DataLoader(
            self.batches,
            batch_size=None,
            sampler=batch_indices,
            num_workers=hardware.loader_worker_count,
            # Python 3.14's default, forkserver, would re-import the user's script and start this training again.
            multiprocessing_context="fork" if hardware.loader_worker_count and sys.platform == "linux" else None,
            pin_memory=hardware.device.type == "cuda",
        )
        for batch in loader:
            if isinstance(batch, EdgeReidError):
                raise batch
            try:
                self.history.append(self.train_step(objective, batch))
            except torch.OutOfMemoryError as error:
                raise EdgeReidError(
                    f"The GPU is out of memory with a batch of {len(batch.clips)} clips. Set "
                    "run.gradient_checkpointing to true, or lower data.people or data.batch_size."
                ) from error
            yield self.history[-1]

    def get_state(self) -> dict[str, Any]:
        """Returns the state that is needed to resume, except the model's weights."""
        return self.objective.get_state() | {
            "history": self.history,
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state(self, weights: dict[str, torch.Tensor], state: dict[str, Any]) -> None:
        """Loads the model's `weights`, and the `state` that `get_state` returned at the same step."""
        self.model.load_state_dict(weights)
        self.history = state["history"]
        self.objective.load_state(state)
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def train_step(self, objective: torch.nn.Module, batch: Sequence[torch.Tensor]) -> dict[str, float]:
        """Runs one optimizer step, and returns its history row.

        `objective` is `self.objective`, wrapped in DistributedDataParallel if there are several processes.
        """
        # Seeding per step makes dropout reproducible after a resume, without saving the RNG state.
        seeds = np.random.SeedSequence([self._seed, self.step, self.hardware.rank])
        step_seed = int(seeds.generate_state(1)[0])
        torch.manual_seed(step_seed)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_rate"] * self.schedule.get_factor(self.step)

        objective.train()
        losses = objective(*(tensor.to(self.hardware.device, non_blocking=True) for tensor in batch))
        loss_terms = torch.stack(list(losses.values()))
        self._scaler.scale(loss_terms.sum()).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

        mean_losses = self.hardware.all_reduce_mean(loss_terms.detach().clone()).tolist()
        learning_rate = self._optimizer.param_groups[0]["lr"]
        row = {"step": self.step + 1, "learning_rate": learning_rate, "loss": sum(mean_losses)}
        return row | dict(zip(losses, mean_losses, strict=True))
