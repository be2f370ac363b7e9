"""Describes a third-party model's input convention: its pixel normalization and channel order."""

from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from edgereid_runtime.arrays import Array, Floats
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.images.preprocessing import Color

Normalization = Literal["imagenet", "unit", "none"]
Triple = tuple[float, float, float]

_PRESETS: dict[Normalization, tuple[Triple, Triple]] = {
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "unit": ((0, 0, 0), (255, 255, 255)),
    "none": ((0, 0, 0), (1, 1, 1)),
}


@dataclass(frozen=True)
class Convention:
    """Specifies that a model takes `(pixel - mean) / std`, with its channels in the order `color`.

    `mean` and `std` are always in RGB order, regardless of `color`, and for pixels in [0, 255].
    """

    mean: Triple
    std: Triple
    color: Color = "rgb"

    @classmethod
    def from_preset(cls, name: Normalization, color: Color = "rgb") -> "Convention":
        """Returns a preset: "imagenet" for ImageNet's statistics, "unit" for [0, 1], or "none" for [0, 255]."""
        return cls(*_PRESETS[name], color)

    @classmethod
    def from_mean_std(cls, mean: Triple, std: Triple, color: Color = "rgb") -> "Convention":
        """Takes values for pixels in [0, 1], as torchvision does, or for [0, 255] if any value is above 1."""
        if not (np.isfinite([mean, std]).all() and min(std) > 0):
            raise EdgeReidError(
                f"`mean={tuple(mean)}` `std={tuple(std)}` is invalid. Pass finite values, with each std above 0."
            )
        scale = 1 if max(*mean, *std) > 1 else 255
        return cls(_scale_triple(mean, scale), _scale_triple(std, scale), color)

    @property
    def preset(self) -> Normalization | None:
        """The name of the preset that has this mean and std, or None."""
        for name, mean_and_std in _PRESETS.items():
            if mean_and_std == (self.mean, self.std):
                return name
        return None

    @property
    def key(self) -> str:
        """The text that is hashed into the embedding space's id. Its format must never change."""
        return f"{self.preset or [float(value) for value in self.mean + self.std]} {self.color}"

    @property
    def channel_indices(self) -> list[int]:
        """The indices that reorder an RGB frame's channels into the model's order."""
        return [0, 1, 2] if self.color == "rgb" else [2, 1, 0]

    def preprocess_frames(self, frames: Array) -> Floats:
        """Converts RGB frames [N, H, W, 3] to the model's input [N, 3, H, W]."""
        mean, std = np.array([self.mean, self.std], np.float32)
        images: Floats = ((frames - mean) / std)[..., self.channel_indices].transpose(0, 3, 1, 2)
        return images

    def __str__(self) -> str:
        """Returns the arguments of `export` that specify this convention."""
        # `from_mean_std` reads values that are all at most 1 as being for pixels in [0, 1].
        mean = ", ".join(f"{value / 255:g}" for value in self.mean)
        std = ", ".join(f"{value / 255:g}" for value in self.std)
        normalization = f'`normalize="{self.preset}"`' if self.preset else f"`mean=({mean})` `std=({std})`"
        return normalization + (' `color="bgr"`' if self.color == "bgr" else "")


def list_common_conventions(color: Color) -> list[Convention]:
    """Returns the conventions that most models use: the presets, and mean = std = 0.5."""
    half = (0.5, 0.5, 0.5)
    return [*(Convention.from_preset(name, color) for name in _PRESETS), Convention.from_mean_std(half, half, color)]


def _scale_triple(values: Triple, scale: int) -> Triple:
    return cast(Triple, tuple(round(scale * value, 6) for value in values))
