"""Implements the parity check of detectors, which compares their boxes and scores."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from edgereid_runtime.arrays import Floats, Pixels
from edgereid_runtime.backends.protocol import is_fp16_simulated_on_cpu
from edgereid_runtime.detection.detector import Detector
from edgereid_runtime.detection.postprocessing import Detections, apply_nms
from edgereid_runtime.embedding.self_test import draw_test_frames
from edgereid_runtime.formats.manifest import BoxParity, Precision


class _Tolerance(NamedTuple):
    min_mean_iou: float
    max_mean_score_error: float


_TOLERANCES: dict[Precision, _Tolerance] = {
    "fp32": _Tolerance(0.999, 0.001),
    "fp16": _Tolerance(0.99, 0.01),
    "int8": _Tolerance(0.9, 0.06),
}
_OTHER_INPUT_SIZE_TOLERANCE = _Tolerance(0.97, 0.03)  # padding is within the receptive field of every box
_MIN_COMPARED_SCORE = 0.5
_MIN_CANDIDATE_SCORE = 0.05
_MIN_BOXES_TO_PROVE = 50


def evaluate_box_parity(model: Detector, reference: Detector, real_frames: Sequence[Pixels] = ()) -> BoxParity:
    """Compares each confident detection of either detector with the closest candidate of the other.

    Candidates are taken before NMS, which a rounding error can make select a neighboring box.

    Args:
        model: The detector to check.
        reference: The detector that it must match.
        real_frames: RGB frames that are letterboxed for `model`. Without any, generated frames are used.
    """
    frames = real_frames or list(draw_test_frames(model.manifest))
    model_candidates, reference_candidates = (
        list(detector.iter_candidates(frames, "rgb", _MIN_CANDIDATE_SCORE)) for detector in (model, reference)
    )
    extra = _match_detections(model_candidates, reference_candidates, model.manifest.nms_iou)
    expected = _match_detections(reference_candidates, model_candidates, reference.manifest.nms_iou)
    box_count = max(len(expected), len(extra))
    mean_iou, mean_score_error = np.mean(expected + extra, axis=0).tolist() if box_count else (0.0, 0.0)

    tolerances = [_TOLERANCES[detector.manifest.precision] for detector in (model, reference)]
    if (model.manifest.height, model.manifest.width) != (reference.manifest.height, reference.manifest.width):
        tolerances.append(_OTHER_INPUT_SIZE_TOLERANCE)
    min_iou, max_score_error = min(tolerances)
    verdict: Literal["proved", "unproved", "failed"] = "unproved"
    if not box_count:
        reason = "neither detector finds a person in these frames, so no box was compared"
    elif not mean_iou >= min_iou:
        verdict, reason = "failed", f"the mean IoU of the boxes is {mean_iou:.4f}, and {min_iou} is needed"
    elif not mean_score_error <= max_score_error:
        verdict, reason = (
            "failed",
            f"the mean score error is {mean_score_error:.4f}, and the limit is {max_score_error}",
        )
    elif not real_frames:
        reason = "generated frames show that the graph is intact, and agreement on people needs real frames"
    elif box_count < _MIN_BOXES_TO_PROVE:
        reason = f"the boxes agree, but there are {box_count}, and {_MIN_BOXES_TO_PROVE} are needed"
    else:
        verdict, reason = (
            "proved",
            f"the mean IoU is at least {min_iou}, and the mean score error at most {max_score_error}",
        )
    return BoxParity(
        verdict=verdict,
        reason=reason,
        data="real" if real_frames else "generated",
        frames=len(frames),
        boxes=box_count,
        mean_iou=mean_iou,
        mean_score_error=mean_score_error,
        simulated=any(is_fp16_simulated_on_cpu(detector.backend) for detector in (model, reference)),
    )


def _match_detections(
    candidates: Sequence[Detections], other_candidates: Sequence[Detections], nms_iou: float
) -> list[tuple[float, float]]:
    """Returns the IoU and the score error of each confident detection, against the other detector's closest box."""
    matches = []
    for frame_candidates, others in zip(candidates, other_candidates, strict=True):
        for box, score in zip(*apply_nms(frame_candidates, nms_iou), strict=True):
            if score >= _MIN_COMPARED_SCORE:
                # The last entry stands for a missed box.
                ious, score_errors = (
                    np.append(_compute_ious(box, others.boxes), 0),
                    abs(np.append(others.scores, 0) - score),
                )
                index = np.argmax(ious - score_errors)
                matches.append((float(ious[index]), float(score_errors[index])))
    return matches


def _compute_ious(box: Floats, boxes: Floats) -> Floats:
    intersections = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(axis=1)
    unions = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) - intersections
    ious: Floats = intersections / unions
    return ious
