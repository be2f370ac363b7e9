"""Implements the SYSU-MM01 protocol: infrared queries against ten sampled visible-light galleries."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgereid.data.dataset import Dataset, Tracklet
from edgereid.data.layouts import SYSU_INFRARED_CAMERAS
from edgereid.evaluation.evaluation_set import EvaluationSet, ProtocolOptions
from edgereid.evaluation.metrics import EvaluationProtocol, Trial
from edgereid_runtime.errors import EdgeReidError

_TRIAL_COUNT = 10
_GALLERY_CAMERAS = {"all": "1245", "indoor": "12"}
_PERMUTATION_FILE_NAME = "rand_perm_cam.mat"


def build_sysu_evaluation_set(dataset: Dataset, options: ProtocolOptions) -> EvaluationSet:
    """Returns the queries and the ten galleries as one evaluation set.

    With several frames, queries are consecutive clips, and a gallery clip starts at the sampled image.
    """
    clip_length = options.frames or 1
    queries = [
        tracklet.get_clip(start, clip_length)
        for tracklet in dataset.test
        if tracklet.camera in SYSU_INFRARED_CAMERAS
        for start in range(0, len(tracklet), clip_length)
    ]
    tracklets = [tracklet for tracklet in dataset.test if tracklet.camera in _GALLERY_CAMERAS[options.search]]
    if options.galleries == "official":
        samples = _read_official_gallery_indices(dataset.root, tracklets, options.shots)
    else:
        samples = _sample_seeded_gallery_indices(tracklets, options.shots)

    clip_indices: dict[Tracklet, int] = {}  # trials share clips, which are embedded once
    trials = []
    for trial_samples in samples:
        clips = [
            tracklet.get_clip(min(start, max(0, len(tracklet) - clip_length)), clip_length)
            for tracklet, starts in zip(tracklets, trial_samples, strict=True)
            for start in starts
        ]
        gallery = [clip_indices.setdefault(clip, len(queries) + len(clip_indices)) for clip in clips]
        trials.append(Trial(np.arange(len(queries)), np.array(gallery, int)))

    items = queries + list(clip_indices)
    name = (
        f"SYSU-MM01, {options.search}-search, {'single' if options.shots == 1 else 'multi'}-shot, "
        f"{_TRIAL_COUNT} {options.galleries} galleries, "
        + ("single frames" if clip_length == 1 else f"clips of {clip_length} frames (edgereid's own extension)")
    )
    identity_ids, cameras = np.array([(int(item.person), int(item.camera)) for item in items]).T
    # Cameras 2 and 3 are in one room.
    protocol = EvaluationProtocol(
        name, identity_ids, cameras, trials, excluded_camera_pair=(3, 2), has_identity_level_cmc=True
    )
    return EvaluationSet(items, {"all": protocol})


def _sample_seeded_gallery_indices(tracklets: list[Tracklet], shots: int) -> list[list[Sequence[int]]]:
    """Returns frame indices per trial and tracklet. For one shot, they equal the widely used Python evaluator's."""
    samples: list[list[Sequence[int]]] = []
    for trial in range(_TRIAL_COUNT):
        rng = random.Random(trial)
        samples.append([rng.sample(range(len(tracklet)), min(shots, len(tracklet))) for tracklet in tracklets])
    return samples


def _read_official_gallery_indices(root: Path, tracklets: list[Tracklet], shots: int) -> list[list[Sequence[int]]]:
    """Returns frame indices per trial and tracklet, from the data set authors' permutation file."""
    from scipy.io import loadmat

    path = root / "exp" / _PERMUTATION_FILE_NAME
    if not path.is_file():
        raise EdgeReidError(f'`galleries="official"` needs {path}. Download it from github.com/wuancong/SYSU-MM01.')
    cameras = loadmat(path)["rand_perm_cam"]
    permutations = [cameras[int(tracklet.camera) - 1, 0][int(tracklet.person) - 1, 0] for tracklet in tracklets]
    for tracklet, rows in zip(tracklets, permutations, strict=True):
        if rows.shape[1] != len(tracklet):
            raise EdgeReidError(
                f"{tracklet.frames[0].parent} has {len(tracklet)} images, "
                f"but {_PERMUTATION_FILE_NAME} expects {rows.shape[1]}."
            )
    samples: list[list[Sequence[int]]] = []
    for trial in range(_TRIAL_COUNT):
        samples.append([(rows[trial, :shots] - 1).tolist() for rows in permutations])  # MATLAB indices are 1-based
    return samples
