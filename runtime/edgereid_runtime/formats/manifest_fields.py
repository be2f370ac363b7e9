"""Defines the fields that the manifests of re-ID models and detectors share."""

from typing import Annotated, Literal

import msgspec

VERSION = 1

Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["tensorrt", "cpu"]
Width = Annotated[int, msgspec.Meta(ge=1, le=2**20)]


class Quantization(msgspec.Struct, frozen=True, omit_defaults=True):
    """Records how much of a model runs in INT8, and which layers were kept out of it.

    Attributes:
        int8_share: The fraction of the convolutions' multiplications that are in INT8, from 0 to 1.
        float_layers: The layers that were kept in floating point to meet the accuracy budget, the most sensitive first.
        sensitivity: For each layer, one minus the mean cosine to FP32 with that layer alone in INT8. It is empty if
            full INT8 was accurate enough, so that no search ran.
        is_saturation_free: Whether the weights cannot saturate the fast INT8 kernels of x86 without VNNI. That holds
            for the CPU form, except in older exports, which run on slower kernels there.
    """

    int8_share: float
    float_layers: list[str]
    sensitivity: dict[str, float]
    is_saturation_free: bool = False


def uses_fp16(precision: Precision, target: Target) -> bool:
    """Returns whether a graph has FP16 layers. INT8 for TensorRT has them around its INT8 layers."""
    return precision == "fp16" or (precision, target) == ("int8", "tensorrt")
