"""Samples clips from tracklets, and joins stills into tracklets."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from operator import attrgetter
from pathlib import Path

import numpy as np

from edgereid.data.dataset import Tracklet


def sample_stratified_clips(
    tracklets: Sequence[Tracklet], clip_count: int, clip_length: int, seed: int, stride: int = 1
) -> dict[Tracklet, int]:
    """Samples random clips, stratified round-robin by modality, then camera, then person.

    Args:
        tracklets: The tracklets to sample from.
        clip_count: The maximum number of clips.
        clip_length: The number of frames per clip. A shorter tracklet is used whole.
        seed: The random seed.
        stride: The number of frames between candidate clip starts.

    Returns:
        The clips in sampling order, each mapped to the index of its source in `tracklets`.
    """
    rng = np.random.default_rng(seed)

    def interleave_clips(
        indices: list[int], keys: Sequence[Callable[[Tracklet], Hashable]]
    ) -> Iterator[tuple[int, int]]:
        """Yields (tracklet index, start frame) for every clip, round-robin over the groups of each key."""
        if not keys:
            starts = []
            for index in indices:
                last_start = max(0, len(tracklets[index]) - clip_length)
                starts += [(index, start) for start in range(0, last_start + 1, stride)]
            order = rng.permutation(len(starts))
            return (starts[position] for position in order)
        key, *inner_keys = keys
        groups = defaultdict(list)
        for index in rng.permutation(indices).tolist():
            groups[key(tracklets[index])].append(index)
        clips_by_group = [interleave_clips(group, inner_keys) for group in groups.values()]
        rounds = zip_longest(*clips_by_group)  # an exhausted group yields None
        return (clip for clip in chain.from_iterable(rounds) if clip is not None)

    all_indices = list(range(len(tracklets)))
    clips = interleave_clips(all_indices, [attrgetter("infrared"), attrgetter("camera"), attrgetter("person")])
    return {tracklets[index].get_clip(start, clip_length): index for index, start in islice(clips, clip_count)}


def group_stills_into_tracklets(stills: Sequence[Tracklet]) -> list[Tracklet]:
    """Joins the stills of each (person, camera, modality) into a tracklet. A person's only tracklet is split in two."""
    frames_by_key: dict[Tracklet, dict[object, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for still in stills:
        source_group = still.frames if still.source_group is None else still.source_group
        key = replace(still, frames=(), source_group=None)  # leaves the person, camera and modality
        frames_by_key[key][source_group] += still.frames
    tracklet_counts = Counter(key.person for key in frames_by_key)
    tracklets = []
    for key, frames_by_group in frames_by_key.items():
        groups = list(frames_by_group.values())
        # Split between source groups, so that no duplicate is in both halves.
        split_index = len(groups) // 2 if tracklet_counts[key.person] == 1 else 0
        for half in (groups[:split_index], groups[split_index:]):
            if half:
                tracklets.append(replace(key, frames=tuple(chain.from_iterable(half))))
    return tracklets
