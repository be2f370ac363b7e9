"""Creates the optimizer and the learning rate schedule."""

import math

import torch

from edgereid.training.objective import Objective
from edgereid.training.recipes.schema import OptimizerConfig, ScheduleConfig

_MIN_RMS = 1e-3  # gives an all-zero tensor a nonzero learning rate


def create_optimizer(objective: Objective, config: OptimizerConfig, relative_rate: float) -> torch.optim.Optimizer:
    """Creates an optimizer whose first parameter group is the new layers. The schedule scales each `peak_rate`.

    The backbone is one more group. If `relative_rate` > 0, each backbone tensor is a group with the rate
    `relative_rate` * RMS, because the RMS of pretrained tensors varies a thousandfold and no single rate suits all.
    """
    pretrained = dict.fromkeys(objective.model.backbone.parameters())
    trainable = (parameter for parameter in objective.parameters() if parameter.requires_grad)
    new_parameters = [parameter for parameter in trainable if parameter not in pretrained]
    groups = [{"params": new_parameters, "peak_rate": config.learning_rate}]
    if relative_rate:
        for parameter in pretrained:
            rms = parameter.detach().square().mean().sqrt().item()
            groups.append({"params": [parameter], "peak_rate": relative_rate * max(rms, _MIN_RMS)})
    else:
        groups.append({"params": list(pretrained), "peak_rate": config.learning_rate * config.backbone_factor})
    if config.kind == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=config.weight_decay)
    # Adam's coupled decay drives the attention weights to zero; AdamW's does not.
    return torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)


class LearningRateSchedule:
    """A recipe's warmup and decay, converted to optimizer steps. The run has `total_steps` steps.

    Each of `world_size` processes takes its own batch per step, which divides the step count.
    """

    def __init__(self, config: ScheduleConfig, batches_per_epoch: int, world_size: int) -> None:
        batches_per_unit = batches_per_epoch if config.unit == "epochs" else 1
        self._decay = config.decay
        self.total_steps, self._warmup_steps, period = (
            math.ceil(units * batches_per_unit / world_size) for units in (config.length, config.warmup, config.period)
        )
        self._period_steps = period or max(1, self.total_steps - self._warmup_steps)

    def get_factor(self, step: int) -> float:
        """Returns the fraction of the peak learning rate at the zero-based `step`."""
        if step < self._warmup_steps:
            return (step + 1) / self._warmup_steps
        periods, position = divmod(step - self._warmup_steps, self._period_steps)
        if self._decay == "step":
            return 0.1**periods
        return (1 + math.cos(math.pi * position / self._period_steps)) / 2
