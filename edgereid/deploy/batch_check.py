"""Validates an engine's outputs at every compiled batch size.

TensorRT compiles each batch size separately, and has miscompiled a single size without an error. The expected
output vectors are stored at export, so no other runtime is needed. The test cases are part of the stored format.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from edgereid.evaluation.parity import MIN_COSINE
from edgereid_runtime.arrays import Floats, NamedArrays, Pixels
from edgereid_runtime.backends.protocol import Backend
from edgereid_runtime.embedding.self_test import draw_test_frames, get_min_cosine
from edgereid_runtime.errors import CheckError
from edgereid_runtime.formats.graph import TOKENS, build_graph_inputs, compute_output_vectors, get_main_output_name
from edgereid_runtime.formats.manifest import AnyManifest
from edgereid_runtime.images.generated import generate_black_white_noise_frames

_SELF_TEST_CASE_COUNT = 4


class _TestCase(NamedTuple):
    """Holds one window as frame indices: the new frame, and the past frames whose tokens are passed in `past`."""

    new_frame: int
    past_frames: tuple[int, ...] = ()


class _Batch(NamedTuple):
    """Holds a compiled batch size, and the number of its rows that are not padding."""

    size: int
    row_count: int


def compute_batch_check_vectors(backend: Backend) -> bytes:
    """Returns the FP16 output vectors of the test cases that the self-test does not already store."""
    manifest = backend.manifest
    frames = _generate_test_frames(manifest)
    cases = _list_test_cases(manifest, len(frames))
    tokens = None
    if manifest.window > 1:
        single_frame_cases = [_TestCase(index) for index in range(len(frames))]
        tokens = backend.run(_build_inputs(manifest, frames, single_frame_cases, None))[TOKENS]
    outputs = backend.run(_build_inputs(manifest, frames, cases[_SELF_TEST_CASE_COUNT:], tokens))
    return compute_output_vectors(manifest, outputs).astype("<f2").tobytes()


def check_outputs_at_batch_sizes(backend: Backend, sizes: Sequence[int]) -> float:
    """Runs every test case at every batch size, both full and padded.

    Returns:
        The minimum cosine similarity to the expected output vectors.

    Raises:
        CheckError: An output is below the minimum cosine similarity of the model's precision.
    """
    manifest = backend.manifest
    frames = _generate_test_frames(manifest)
    cases = _list_test_cases(manifest, len(frames))
    batches = _list_min_and_max_row_batches(sizes)
    tokens = None
    if manifest.window > 1:  # tokens first, so that one size's incorrect tokens are not blamed on another size
        single_frame_cases = [_TestCase(index) for index in range(len(frames))]
        tokens, _ = _check_output_in_all_batches(backend, batches, frames, single_frame_cases, None, TOKENS, b"")
    stored = manifest.self_test + manifest.batch_check
    output_name = get_main_output_name(manifest)
    _, lowest_cosine = _check_output_in_all_batches(backend, batches, frames, cases, tokens, output_name, stored)
    return lowest_cosine


def _list_min_and_max_row_batches(sizes: Sequence[int]) -> list[_Batch]:
    """Pairs each compiled batch size with the minimum and the maximum row count that it serves."""
    batches = set()
    for smaller_size, size in pairwise([0, *sizes]):
        batches.add(_Batch(size, smaller_size + 1))
        batches.add(_Batch(size, size))
    return sorted(batches)


def _check_output_in_all_batches(
    backend: Backend,
    batches: Sequence[_Batch],
    frames: Pixels,
    cases: Sequence[_TestCase],
    tokens: "Floats | None",
    output_name: str,
    stored: bytes,
) -> tuple[Floats, float]:
    """Checks one output of the engine for every test case in every batch.

    Args:
        backend: The engine.
        batches: The batch sizes and row counts to run.
        frames: The frames [N, H, W, 3] that `cases` index.
        cases: The windows to run.
        tokens: The tokens [N, D] of `frames`, for cases that have past frames.
        output_name: The graph output to check.
        stored: The expected FP16 outputs of the first cases. The others expect the median over the batch sizes.

    Returns:
        The expected output of each case, and the minimum cosine similarity to them.
    """
    manifest = backend.manifest

    def run_cases(row_count: int, first_case: int) -> tuple[list[int], Floats]:
        indices = [(first_case + row) % len(cases) for row in range(row_count)]
        inputs = _build_inputs(manifest, frames, [cases[index] for index in indices], tokens)
        outputs = backend.run(inputs)
        return indices, outputs[TOKENS] if output_name == TOKENS else compute_output_vectors(manifest, outputs)

    full_sizes = [size for size, row_count in batches if row_count == size]
    outputs_by_size = []
    for size in full_sizes:
        first_rows = []
        for first_case in range(len(cases)):
            _, actual = run_cases(size, first_case)
            first_rows.append(actual[0])
        outputs_by_size.append(first_rows)
    expected = np.median(outputs_by_size, axis=0)
    stored_values = np.frombuffer(stored, "<f2")[: expected.size]
    expected.reshape(-1)[: len(stored_values)] = stored_values

    lowest_cosine, min_cosine = 1.0, get_min_cosine(manifest, MIN_COSINE[manifest.precision])
    for size, row_count in batches:
        for first_case in range(0, len(cases), row_count):
            indices, actual = run_cases(row_count, first_case)
            squared_errors = np.square(actual - expected[indices]).sum(axis=1)
            squared_norms = np.square(expected[indices]).sum(axis=1).clip(1e-12)
            # This equals the cosine for unit vectors. Computed from the distance, it also detects an incorrect norm.
            cosine = float(1 - (squared_errors / squared_norms).max() / 2)
            if np.isnan(cosine) or cosine < min_cosine:
                raise CheckError(
                    f"The engine is wrong at batch size {size}: its {output_name} output has cosine {cosine:.5f} to "
                    f"the expected one, and {manifest.precision} needs {min_cosine}."
                )
            lowest_cosine = min(lowest_cosine, cosine)
    return expected, lowest_cosine


def _generate_test_frames(manifest: AnyManifest) -> Pixels:
    size = manifest.height, manifest.width
    images = draw_test_frames(manifest)
    # INT8 is not calibrated for black, white and noise frames, so two correct engines can differ on them.
    return (
        images if manifest.precision == "int8" else np.concatenate([images, generate_black_white_noise_frames(*size)])
    )


def _list_test_cases(manifest: AnyManifest, frame_count: int) -> list[_TestCase]:
    """Returns the self-test's four cases, two full windows, and a single-frame case for each remaining frame."""
    history = [index % 4 for index in range(manifest.window - 1)]
    cases = [
        _TestCase(0),
        _TestCase(1),
        _TestCase(2, (1,)),
        _TestCase(3, (0,)),
        _TestCase(0, tuple(history)),
        _TestCase(3, tuple(history[::-1])),
    ]
    return cases + [_TestCase(index) for index in range(4, frame_count)]


def _build_inputs(
    manifest: AnyManifest, frames: Pixels, cases: Sequence[_TestCase], tokens: "Floats | None"
) -> NamedArrays:
    """Returns one batch's graph inputs. Its windows index the new frames' tokens first, then the rows of `past`."""
    past_frames: list[int] = []
    windows = []
    for row, case in enumerate(cases):
        first_past_row = len(cases) + len(past_frames)
        past_rows = range(first_past_row, first_past_row + len(case.past_frames))
        windows.append([*past_rows, row])
        past_frames += case.past_frames
    past = tokens[past_frames] if past_frames and tokens is not None else None
    new_frames = frames[[case.new_frame for case in cases]]
    return build_graph_inputs(manifest, new_frames, windows, past)
