"""Defines the manifest of a person detector."""

from typing import Annotated, ClassVar, Literal

import msgspec

from edgereid_runtime.formats.manifest_fields import VERSION, Precision, Quantization, Target, Width, uses_fp16

MAX_DETECTOR_SIDE = 2048
DetectorSide = Annotated[int, msgspec.Meta(ge=32, le=MAX_DETECTOR_SIDE, multiple_of=32)]


class BoxParity(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the result of a parity check between a detector and its reference, such as its source file.

    Attributes:
        verdict: "proved" if the boxes agree on enough people in real frames. "failed" if they disagree. Anything in
            between is "unproved". Agreement says nothing about the accuracy of the reference itself.
        reason: The reason for the verdict.
        data: What the detectors were compared on: "real" or "generated" frames.
        frames: The number of frames.
        boxes: The number of boxes that were compared with their closest box from the other detector.
        mean_iou: The mean intersection over union (IoU) of those pairs.
        mean_score_error: The mean absolute difference between the scores of those pairs.
        simulated: Whether a CPU emulated a GPU's arithmetic for either detector.
    """

    verdict: Literal["proved", "unproved", "failed"]
    reason: str
    data: Literal["real", "generated"]
    frames: int
    boxes: int
    mean_iou: float
    mean_score_error: float
    simulated: bool


class DetectorManifest(msgspec.Struct, frozen=True, kw_only=True):
    """Describes a person detector: its input size, its precision, and what export measured.

    Every exported detector stores one, and `Detector.manifest` gives it.

    Attributes:
        version: The version of this record's format. A file of a newer version is refused.
        task: "detection", which distinguishes this record from a `Manifest`.
        model: The detector's family, and the name of the original file.
        parameters: The number of weights in the source model.
        source_hash: The hash that identifies the source model.
        height: The height of the graph's input, in pixels. Each frame is scaled to fit, and padded.
        width: The width of the graph's input, in pixels.
        candidates: The number of boxes that the graph outputs per frame, before non-maximum suppression (NMS).
        nms_iou: The IoU above which NMS removes the box with the lower score.
        precision: The arithmetic of the graph: "fp32", "fp16" or "int8".
        target: The deployment target, "tensorrt" or "cpu". INT8 has a different form for each.
        quantisation: Which layers are in INT8, or None for another precision.
        parity: The parity check against the source model.
        self_test: Fingerprints of the outputs for four test images, which the detector must reproduce on loading.
        batch_check: Fingerprints for the further cases that `build` checks at every batch size.
    """

    # To a backend, a detector is a single-image model with uint8 input.
    window: ClassVar[int] = 1
    pipeline: ClassVar[None] = None

    version: int = VERSION
    task: Literal["detection"] = "detection"
    model: str
    parameters: int
    source_hash: str
    height: DetectorSide
    width: DetectorSide
    candidates: Width
    nms_iou: Annotated[float, msgspec.Meta(gt=0, le=1)]
    precision: Precision = "fp32"
    target: Target = "cpu"
    quantisation: Quantization | None = None
    parity: BoxParity | None = None
    self_test: bytes = b""
    batch_check: bytes = b""

    @property
    def computes_in_fp16(self) -> bool:
        """Whether the graph uses FP16, which a CPU can only emulate. That includes INT8 for TensorRT."""
        return uses_fp16(self.precision, self.target)
