"""Packs clips and sliding windows into batches, each of which is one inference call."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from edgereid_runtime.arrays import Floats, NamedArrays, Pixels
from edgereid_runtime.formats.graph import EMBEDDING, TOKENS, build_graph_inputs
from edgereid_runtime.formats.manifest import Manifest
from edgereid_runtime.images.preprocessing import Color, Crop, preprocess_crop


class ClipBatch(NamedTuple):
    """Holds the clips of one inference call.

    Attributes:
        frames: The resized RGB frames of all the clips, uint8 [N, H, W, 3].
        windows: For each clip, its rows of `frames`.
        labels: For each clip, the caller's index for it.
    """

    frames: Pixels
    windows: list[range]
    labels: list[int]


def iter_clip_batches(
    clips: Iterable[tuple[int, Iterable[Crop]]],
    manifest: Manifest,
    max_batch: int,
    color: Color | None,
    staging_frames: "Pixels | None" = None,
) -> Iterator[ClipBatch]:
    """Packs (label, crops) clips into batches of at most `max_batch` frames. No clip may exceed the model's window.

    Each crop is resized directly into its batch when it is read, so the caller may reuse its buffer. With
    `staging_frames` [max_batch + window, H, W, 3], each batch is written there, and overwrites the previous one.
    """

    def allocate_batch() -> ClipBatch:
        """Returns a batch with capacity for one extra clip, whose length is unknown until it has been read."""
        shape = max_batch + manifest.window, manifest.height, manifest.width, 3
        return ClipBatch(np.empty(shape, np.uint8) if staging_frames is None else staging_frames, [], [])

    batch, end = allocate_batch(), 0
    for label, crops in clips:
        start = end
        for crop in crops:
            preprocess_crop(crop, manifest.height, manifest.width, color, out=batch.frames[end])
            end += 1
        if end > max_batch:
            yield batch._replace(frames=batch.frames[:start])
            overflow, batch = batch.frames[start:end], allocate_batch()
            start, end = 0, len(overflow)
            batch.frames[:end] = overflow
        batch.windows.append(range(start, end))
        batch.labels.append(label)
    if batch.labels:
        yield batch._replace(frames=batch.frames[:end])


def build_clip_inputs(manifest: Manifest, crops: Iterable[Pixels]) -> NamedArrays:
    """Returns the graph's inputs for one clip of RGB crops of any size, each of which is a new frame."""
    frames = np.stack([preprocess_crop(crop, manifest.height, manifest.width, "rgb") for crop in crops])
    return build_graph_inputs(manifest, frames, [range(len(frames))])


def embed_next_frame_per_history(
    run_inference: Callable[[NamedArrays], NamedArrays],
    manifest: Manifest,
    histories: list[list[Floats]],
    frames: Pixels,
) -> list[tuple[list[Floats], Floats]]:
    """Appends one of `frames` [N, H, W, 3] to each history of cached tokens, in one inference call.

    Returns:
        Each new window's tokens, and its embedding. A single-image model embeds the new frame alone.
    """
    rows = []
    past_tokens: list[Floats] = []
    for new_row, history in enumerate(histories):
        start = len(frames) + len(past_tokens)  # the graph indexes new frames before past tokens
        rows.append([*range(start, start + len(history)), new_row])
        past_tokens += history
    past = np.stack(past_tokens) if past_tokens and manifest.window > 1 else None
    outputs = run_inference(build_graph_inputs(manifest, frames, rows, past))
    tokens = outputs.get(TOKENS, outputs[EMBEDDING])
    # Copies, since a row that is a view would retain its whole batch.
    return [
        ([*history, token.copy()], vector.copy())
        for history, token, vector in zip(histories, tokens, outputs[EMBEDDING], strict=True)
    ]
