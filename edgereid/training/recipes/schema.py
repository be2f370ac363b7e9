"""The schema of a training recipe. docs/training.md documents each key."""

from typing import Annotated, Literal

from msgspec import Meta, field

from edgereid.models.config import ConfigSection, Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt
from edgereid.models.registry import AnyModelConfig


class DataConfig(ConfigSection, frozen=True):
    """Batch sampling and data augmentation."""

    sampler: Literal["people", "shuffled"] = "people"
    people: Annotated[int, Meta(ge=2)] = 16
    instances: Annotated[int, Meta(ge=1, le=1024)] = 4
    batch_size: Annotated[int, Meta(ge=2)] = 64
    clip_frames: Annotated[int, Meta(ge=0, le=256)] = 0
    crop_padding: Annotated[int, Meta(ge=0, le=256)] = 0
    erasing: Fraction = 0.0
    intruders: Fraction = 0.0
    lighting: Fraction = 0.0
    simulate_infrared: tuple[str | int, ...] = ()


class LossConfig(ConfigSection, frozen=True):
    """Label smoothing of the identity loss, and the additional losses."""

    label_smoothing: Fraction = 0.0
    ranking: Literal["tri-directional", "triplet", "none"] = "none"
    margin: NonNegativeFloat = 0.3
    inter_frame: bool = False


class OptimizerConfig(ConfigSection, frozen=True):
    """The optimizer, its peak learning rates and its weight decay."""

    kind: Literal["adamw", "sgd"] = "adamw"
    learning_rate: NonNegativeFloat = 3e-4
    backbone_factor: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat = 0.01


class FineTuningConfig(ConfigSection, frozen=True):
    """Regularization of a pretrained re-ID model against catastrophic forgetting. All of it is off by default."""

    freeze_statistics: bool = False
    freeze_first_stage: bool = False
    relative_rate: NonNegativeFloat = 0.0
    distillation: NonNegativeFloat = 0.0


class ScheduleConfig(ConfigSection, frozen=True):
    """The length of the run, and the learning rate's warmup and decay."""

    unit: Literal["epochs", "steps"] = "epochs"
    length: PositiveInt = 60
    warmup: NonNegativeInt = 0
    decay: Literal["cosine", "step"] = "cosine"
    period: NonNegativeInt = 0


class RunConfig(ConfigSection, frozen=True):
    """Precision, memory use, and evaluation and save frequency. These keys may change when a run is resumed."""

    mixed_precision: bool = True
    gradient_checkpointing: bool = False
    evaluations: NonNegativeInt = 4
    save_seconds: NonNegativeFloat = 120.0


class Recipe(ConfigSection, frozen=True):
    """The complete configuration of a run. Each section is a table of the TOML file, and only `model` is required."""

    model: AnyModelConfig
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    weights: str = "hub"
    start_from: str = ""
    data: DataConfig = field(default_factory=DataConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    fine_tuning: FineTuningConfig = field(default_factory=FineTuningConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    run: RunConfig = field(default_factory=RunConfig)

    def __post_init__(self) -> None:
        if self.data.sampler == "shuffled" and self.loss.ranking != "none":
            raise ValueError(f'loss.ranking = "{self.loss.ranking}" requires data.sampler = "people", got "shuffled"')
        if self.fine_tuning.relative_rate and self.optimizer.kind != "adamw":
            raise ValueError(
                f'fine_tuning.relative_rate = {self.fine_tuning.relative_rate} requires optimizer.kind = "adamw", '
                f'got "{self.optimizer.kind}"'
            )
        if self.data.clip_frames > 1 and not self.model.is_sequence_model:
            raise ValueError(f"data.clip_frames must be 0 or 1 for a single-image model, got {self.data.clip_frames}")
