"""Splits a user's data into disjoint calibration and evaluation sets."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgereid.data.dataset import Dataset, Tracklet, UnlabeledError
from edgereid.data.layout_validation import MIN_IDENTITY_DIRECTORIES
from edgereid.data.layouts import MARKET_DISTRACTOR_LABEL, TEST_FRACTION, create_tracklet, read_dataset
from edgereid.data.listing import list_directories, walk_images
from edgereid.evaluation.evaluation_set import EvaluationSet
from edgereid.evaluation.protocols import NothingToScoreError, build_evaluation_set
from edgereid_runtime.errors import EdgeReidError

log = logging.getLogger(__name__)

MIN_CALIBRATION_CROPS = 8
_MAX_UNLABELED_CROPS = 8192


@dataclass(frozen=True)
class DataSplit:
    """Holds a user's data, split so that a model is never evaluated on its calibration data.

    Attributes:
        calibration: The calibration data, which are the training identities if the data are labeled.
        evaluation_set: The sequences to evaluate on. It has no protocols if the data are unlabeled.
        labeled_tracklets: The test identities' complete tracklets without distractors, for fitting the threshold.
    """

    calibration: list[Tracklet]
    evaluation_set: EvaluationSet
    labeled_tracklets: list[Tracklet]


def read_calibration_evaluation_split(
    path: Path, simulate_infrared: Sequence[str] = (), *, calibration: bool = True
) -> DataSplit:
    """Reads and splits a directory. If its labels cannot be scored, it is read as unlabeled crops.

    Args:
        path: A data set, or a directory of crops.
        simulate_infrared: Cameras to read as simulated infrared, which needs a labeled data set.
        calibration: Whether to reserve part of the unlabeled crops as calibration data.

    Raises:
        EdgeReidError: The directory cannot be read, or has fewer than two images.
    """
    try:
        dataset = read_dataset(path)
        identities = {tracklet.person for tracklet in dataset.train + dataset.test}
        if dataset.split_by_hash and len(identities) < MIN_IDENTITY_DIRECTORIES:
            raise UnlabeledError(f"{path} has only {len(identities)} directories, too few to be identity labels.")
        dataset = dataset.with_simulated_infrared(simulate_infrared)
        try:
            return split_dataset(dataset)
        except NothingToScoreError as error:
            if not dataset.test:
                raise UnlabeledError(str(error)) from error
            log.info(f"{error} It is read as unlabeled crops.")
            return DataSplit(dataset.train, EvaluationSet(dataset.test, {}), [])
    except UnlabeledError as error:
        if simulate_infrared:
            raise EdgeReidError(f"`simulate_infrared=...` needs the cameras of a labeled data set. {error}") from error
        if list_directories(path):  # a flat directory is evidently unlabeled, and needs no notice
            log.info(f"{error} It is read as unlabeled crops.")
        return _split_unlabeled_crops(path, calibration)


def split_dataset(dataset: Dataset) -> DataSplit:
    """Splits a labeled data set into training identities for calibration and test identities for evaluation."""
    evaluation_set = build_evaluation_set(dataset)
    # SYSU-MM01's items are clips, not complete tracklets.
    test_tracklets = dataset.test if dataset.layout == "SYSU-MM01" else evaluation_set.items
    distractor = MARKET_DISTRACTOR_LABEL if dataset.queries else None
    labeled_tracklets = [tracklet for tracklet in test_tracklets if tracklet.person != distractor]
    return DataSplit(dataset.train, evaluation_set, labeled_tracklets)


def _split_unlabeled_crops(path: Path, calibration: bool) -> DataSplit:
    files = list(walk_images(path))
    if len(files) < 2:
        raise EdgeReidError(f"{path} contains {len(files)} images, but `data=...` needs at least 2.")
    calibration = calibration and len(files) >= MIN_CALIBRATION_CROPS
    stride = math.ceil(len(files) / _MAX_UNLABELED_CROPS)
    stills_by_modality = defaultdict(list)
    for file in files[::stride]:
        still = create_tracklet("", str(file.parent), [file])
        stills_by_modality[still.infrared].append(still)
    # Adjacent file names tend to show the same identity, so each modality is split at one index, without shuffling.
    calibration_stills, evaluation_stills = [], []
    for stills in stills_by_modality.values():
        split_index = int(len(stills) * (1 - TEST_FRACTION)) if calibration else 0
        calibration_stills += stills[:split_index]
        evaluation_stills += stills[split_index:]
    return DataSplit(calibration_stills, EvaluationSet(evaluation_stills, {}), [])
