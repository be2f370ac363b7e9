"""Combines a model, its classifier and a recipe's losses in one module."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from edgereid.models.base import Features, ReidModel
from edgereid.training.losses import (
    compute_distillation_loss,
    compute_identity_loss,
    compute_inter_frame_loss,
    compute_tri_directional_loss,
    compute_triplet_loss,
)
from edgereid.training.recipes.schema import FineTuningConfig, LossConfig


class Objective(nn.Module):
    """The base class of modules that return the named losses of a batch, whose tensors are the arguments.

    Args:
        model: The model to train.
        autocast: The autocast dtype of the model's forward pass, or None for FP32.
        freeze_statistics: Whether batch norms keep their running statistics.
    """

    def __init__(self, model: ReidModel, autocast: torch.dtype | None, freeze_statistics: bool) -> None:
        super().__init__()
        self.model, self.autocast, self._freezes_statistics = model, autocast, freeze_statistics

    def train(self, mode: bool = True) -> "Objective":
        """Sets the training mode. Frozen batch norms stay in eval mode."""
        super().train(mode)
        if self._freezes_statistics:
            for layer in self.model.modules():
                if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                    layer.eval()
        return self

    def extract_features(self, model: ReidModel, clips: Tensor) -> Features:
        """Runs `model` on `clips` under autocast."""
        with torch.autocast(clips.device.type, self.autocast, enabled=self.autocast is not None):
            features: Features = model(clips)
        return features

    def get_state(self) -> dict[str, Any]:
        """Returns the state that is needed to resume, besides the model's weights."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """Loads the keys of `state` that `get_state` returned."""


class SupervisedObjective(Objective):
    """Computes a recipe's losses from identity labels.

    Args:
        model: The model to train.
        identity_count: The number of training identities, which are the classifier's classes.
        config: Which losses to compute.
        autocast: The autocast dtype of the model's forward pass, or None for FP32.
        fine_tuning: The regularization against forgetting.
    """

    def __init__(
        self,
        model: ReidModel,
        identity_count: int,
        config: LossConfig,
        autocast: torch.dtype | None,
        fine_tuning: FineTuningConfig,
    ) -> None:
        super().__init__(model, autocast, fine_tuning.freeze_statistics)
        self.classifier = model.create_classifier(identity_count)
        self.config, self._fine_tuning = config, fine_tuning
        self.teacher = deepcopy(model).requires_grad_(False) if fine_tuning.distillation else None

    def train(self, mode: bool = True) -> "SupervisedObjective":
        """Sets the training mode. The teacher stays in eval mode."""
        super().train(mode)
        if self.teacher:
            self.teacher.eval()
        return self

    def forward(self, clips: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Returns the scalar losses of uint8 clips [B, T, H, W, 3] with identity `labels` [B].

        The keys are "identity" and, where enabled, "ranking", "inter_frame" and "distillation".
        """
        config = self.config
        features = self.extract_features(self.model, clips)
        embedding, logits = features.embedding.float(), self.classifier(features.branches.float())
        branch_weights = self.classifier.loss_weights
        losses = {"identity": compute_identity_loss(logits, branch_weights, labels, config.label_smoothing)}
        if config.ranking == "tri-directional":
            losses["ranking"] = compute_tri_directional_loss(embedding, labels, config.margin)
        elif config.ranking == "triplet":
            losses["ranking"] = compute_triplet_loss(embedding, embedding, embedding, labels, config.margin)
        if config.inter_frame and clips.shape[1] > 1:
            pairs = torch.rand(clips.shape[:2], device=clips.device).argsort(1)[:, :2]
            losses["inter_frame"] = compute_inter_frame_loss(features.maps.unflatten(0, clips.shape[:2]), pairs)
        if self.teacher:
            # Only visible clips are distilled, since the model must adapt to infrared.
            visible_count = len(clips) // 3 if config.ranking == "tri-directional" else len(clips)
            teacher_embedding = self.extract_features(self.teacher, clips[:visible_count]).embedding.float()
            distillation = compute_distillation_loss(embedding[:visible_count], teacher_embedding)
            losses["distillation"] = self._fine_tuning.distillation * distillation
        return losses

    def get_state(self) -> dict[str, Any]:
        """Returns the weights of the classifier and the teacher."""
        return {
            "classifier": self.classifier.state_dict(),
            "teacher": self.teacher.state_dict() if self.teacher else None,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Loads the weights of the classifier and the teacher."""
        self.classifier.load_state_dict(state["classifier"])
        if self.teacher:
            self.teacher.load_state_dict(state["teacher"])
