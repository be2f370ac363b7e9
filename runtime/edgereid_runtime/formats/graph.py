"""Defines the exported graph's inputs and outputs: their names, types and shapes, and how frames are laid out."""

from collections.abc import Sequence

import numpy as np

from edgereid_runtime.arrays import Floats, NamedArrays, Pixels, l2_normalize
from edgereid_runtime.formats.manifest import AnyManifest, DetectorManifest, Manifest

FRAMES, PAST, WINDOWS = "frames", "past", "windows"  # the inputs; a single-image model has only the first
EMBEDDING, TOKENS = "embedding", "tokens"  # the outputs; a single-image model has only the first
CANDIDATES = "candidates"  # a detector's output [N, candidates, 5]: x1, y1, x2, y2 in input pixels, and the score
DTYPES = {FRAMES: "uint8", PAST: "float32", WINDOWS: "int32"} | dict.fromkeys(
    (EMBEDDING, TOKENS, CANDIDATES), "float32"
)
BATCH_AXES = {FRAMES: "N", PAST: "P", WINDOWS: "B"}  # the name of each input's first axis
PADDING = -1  # the index of an empty slot in WINDOWS

# Exported detectors store fingerprints, so these values must never change.
_FINGERPRINT_BUCKET_COUNT = 61  # a prime, so that it is unrelated to the width of any feature map
_FINGERPRINT_OFFSET = 0.1  # keeps the fingerprint of a frame without people from being rounding noise


def build_graph_inputs(
    manifest: AnyManifest, frames: Pixels, windows: Sequence[Sequence[int]], past: "Floats | None" = None
) -> NamedArrays:
    """Returns the inputs for one inference call. A single-image model takes only `frames`.

    Args:
        manifest: The model's manifest.
        frames: The new RGB frames to encode, uint8 [N, H, W, 3].
        windows: For each output embedding, the indices of its tokens. Indices below N are the tokens of `frames`,
            and index N + i is `past[i]`.
        past: The tokens of frames that a previous call encoded, [P, token_width].
    """
    if manifest.pipeline:
        return {FRAMES: np.divide(frames.transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")}
    if isinstance(manifest, DetectorManifest) or manifest.window == 1:
        return {FRAMES: frames}
    rows = np.full((len(windows), manifest.window), PADDING, np.int32)
    for row, window in zip(rows, windows, strict=True):
        row[: len(window)] = window
    if past is None:
        past = np.zeros((1, manifest.token_width), np.float32)
    return {FRAMES: frames, PAST: past, WINDOWS: rows}


def pad_graph_inputs(inputs: NamedArrays, batch_size: int) -> NamedArrays:
    """Pads `windows` to `batch_size` rows, and shifts its indices into `past` to follow `batch_size` frames."""
    if WINDOWS not in inputs:
        return inputs
    frame_count, unpadded = len(inputs[FRAMES]), inputs[WINDOWS]
    windows = np.zeros((batch_size, unpadded.shape[1]), np.int32)  # padding windows reference a valid token
    windows[: len(unpadded)] = np.where(unpadded >= frame_count, unpadded + batch_size - frame_count, unpadded)
    return inputs | {WINDOWS: windows}


def count_unpadded_rows(inputs: NamedArrays) -> dict[str, int]:
    """Returns the row count of each output for these inputs, excluding padding."""
    frame_count = len(inputs[FRAMES])
    return {EMBEDDING: len(inputs.get(WINDOWS, inputs[FRAMES])), TOKENS: frame_count, CANDIDATES: frame_count}


def get_tensor_dtypes(manifest: AnyManifest) -> dict[str, str]:
    """Returns the dtype of each input and output. A graph for a pipeline takes its frames as floats."""
    return DTYPES | {FRAMES: "float32"} if manifest.pipeline else DTYPES


def get_input_shapes(manifest: AnyManifest, frame_count: int) -> dict[str, tuple[int, ...]]:
    """Returns the maximum shape of each input for a call with `frame_count` new frames."""
    if manifest.pipeline:
        return {FRAMES: (frame_count, 3, manifest.height, manifest.width)}
    shapes: dict[str, tuple[int, ...]] = {FRAMES: (frame_count, manifest.height, manifest.width, 3)}
    if isinstance(manifest, Manifest) and manifest.window > 1:
        shapes[PAST] = ((manifest.window - 1) * frame_count, manifest.token_width)
        shapes[WINDOWS] = (frame_count, manifest.window)
    return shapes


def get_output_shapes(manifest: AnyManifest, frame_count: int) -> dict[str, tuple[int, ...]]:
    """Returns the maximum shape of each output for a call with `frame_count` new frames."""
    if isinstance(manifest, DetectorManifest):
        return {CANDIDATES: (frame_count, manifest.candidates, 5)}
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (frame_count, manifest.embedding_width)}
    if manifest.window > 1:
        shapes[TOKENS] = (frame_count, manifest.token_width)
    return shapes


def get_main_output_name(manifest: AnyManifest) -> str:
    """Returns the name of the output that holds the model's result."""
    return CANDIDATES if isinstance(manifest, DetectorManifest) else EMBEDDING


def compute_output_vectors(manifest: AnyManifest, outputs: NamedArrays) -> Floats:
    """Returns a unit vector for each row of the main output, so that a cosine compares two runs of any model.

    A re-ID model's vector is its embedding. A detector's is a fingerprint of its candidates: their scores and their
    score-weighted corners, summed in a few buckets. Unlike the boxes after NMS, that is continuous in the outputs.
    """
    if isinstance(manifest, Manifest):
        return outputs[EMBEDDING]
    corners, scores = np.split(outputs[CANDIDATES], [4], axis=2)
    centered_corners = 2 * corners / np.array([manifest.width, manifest.height] * 2, np.float32) - 1
    features = np.concatenate([scores * centered_corners, scores], axis=2)
    features = np.pad(features, [(0, 0), (0, -features.shape[1] % _FINGERPRINT_BUCKET_COUNT), (0, 0)])
    sums = features.reshape(len(features), -1, 5 * _FINGERPRINT_BUCKET_COUNT).sum(axis=1)
    return l2_normalize(np.pad(sums, [(0, 0), (0, 1)], constant_values=_FINGERPRINT_OFFSET))
