"""Injects ID switches into PETS's tracks, and counts those that a default Recognizer corrects.

Usage: python benchmarks/id_switches.py MODEL VIDEO DIRECTORY
"""

import sys
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import numpy as np
import replays
from replays import LabeledFrame

from edgereid import Embedder

SWAP_TRIAL_COUNT = 30
MAX_RECOVERY_FRAMES = 30  # after an ID switch, until both tracks must have the correct id


def iter_id_switch_trials(frames: list[LabeledFrame]) -> Iterator[tuple[int, int, int]]:
    """Yields two track ids, and a frame index around which both are visible. Odd trials take the nearest pair."""
    rng = np.random.default_rng(0)
    for trial in range(SWAP_TRIAL_COUNT):
        pairs: list[tuple[int, int]] = []
        while not pairs:
            index = int(rng.integers(MAX_RECOVERY_FRAMES, len(frames) - MAX_RECOVERY_FRAMES))
            window = frames[index - MAX_RECOVERY_FRAMES : index + MAX_RECOVERY_FRAMES + 1]
            pairs = list(combinations(sorted(set.intersection(*(set(frame.track_ids) for frame in window))), 2))
        box_by_track = dict(zip(frames[index].track_ids, frames[index].boxes, strict=True))
        distances = [np.abs(box_by_track[first] - box_by_track[second]).sum() for first, second in pairs]
        yield *pairs[np.argmin(distances) if trial % 2 else rng.integers(len(pairs))], index


def is_id_switch_corrected(
    embedder: Embedder, frames: list[LabeledFrame], first_id: int, second_id: int, start_index: int
) -> bool:
    """Returns whether both people have their previous identity ids MAX_RECOVERY_FRAMES after the ID switch."""
    end_index = start_index + MAX_RECOVERY_FRAMES
    results = replays.replay_through_recognizer(
        embedder, replays.swap_track_ids(frames[:end_index], first_id, second_id, start_index)
    )
    swapped = [box for box in results if box.track_key[1] in (first_id, second_id)]
    before, after = (
        {box.label: box.resolved_id for box in swapped if box.frame_index == index}
        for index in (start_index - 1, end_index - 1)
    )
    return before == after and None not in before.values()


if __name__ == "__main__":
    model, video, directory = map(Path, sys.argv[1:])
    frames = replays.read_labeled_pets_frames(video, directory)
    with Embedder(model) as embedder:
        count = sum(is_id_switch_corrected(embedder, frames, *trial) for trial in iter_id_switch_trials(frames))
    print(f"{count} of {SWAP_TRIAL_COUNT} ID switches were corrected in {MAX_RECOVERY_FRAMES} frames.")
