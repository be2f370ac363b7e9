"""Checks at load that a backend reproduces the output vectors that were stored at export.

The test images and the calls are part of the stored format: changing them needs a new manifest version.
"""

import numpy as np

from edgereid_runtime.arrays import Floats, Pixels, compute_row_cosines
from edgereid_runtime.backends.protocol import Backend
from edgereid_runtime.errors import CheckError
from edgereid_runtime.formats.graph import TOKENS, build_graph_inputs, compute_output_vectors
from edgereid_runtime.formats.manifest import AnyManifest, DetectorManifest
from edgereid_runtime.images.generated import draw_test_images, draw_test_scenes

MIN_COSINE = 0.99
# Two correct runs of an INT8 graph can round independently, which doubles the cosine distance that INT8 has to FP32.
# On the test scenes that distance is up to 0.064 for YOLOX-s, since it moves the scores of borderline detections.
_INT8_DETECTOR_MIN_COSINE = 0.87


def get_min_cosine(manifest: AnyManifest, default: float) -> float:
    """Returns the cosine that a model's output vectors must reach: `default`, except for an INT8 detector."""
    is_int8_detector = isinstance(manifest, DetectorManifest) and manifest.precision == "int8"
    return _INT8_DETECTOR_MIN_COSINE if is_int8_detector else default


def draw_test_frames(manifest: AnyManifest) -> Pixels:
    """Returns the model's four test images [4, H, W, 3]: scenes for a detector, and crops for a re-ID model."""
    draw = draw_test_scenes if isinstance(manifest, DetectorManifest) else draw_test_images
    return draw(manifest.height, manifest.width)


def compute_self_test_vectors(backend: Backend) -> bytes:
    """Returns the output vectors of the test images as a manifest stores them, in little-endian float16 [4, E]."""
    return _run_test_images(backend).astype("<f2").tobytes()


def run_self_test(backend: Backend) -> None:
    """Raises CheckError unless each test image's output vector has the minimum cosine to the stored one."""
    expected_bytes = backend.manifest.self_test
    actual = _run_test_images(backend)
    if len(expected_bytes) != 2 * actual.size:
        raise CheckError(
            f"The model's self-test vectors have {len(expected_bytes)} bytes, but its output shape "
            f"{list(actual.shape)} needs {2 * actual.size}. Export it again."
        )
    with np.errstate(invalid="ignore"):
        min_cosine = compute_row_cosines(actual, np.frombuffer(expected_bytes, "<f2").reshape(actual.shape)).min()
    required_cosine = get_min_cosine(backend.manifest, MIN_COSINE)
    if not min_cosine >= required_cosine:
        raise CheckError(
            f"The self-test failed on {backend.name} ({backend.device}): cosine {min_cosine:.4f} to the output "
            f"stored at export, where {required_cosine} is needed. Export or build the model again. "
            "To load it regardless, pass `self_test=False`."
        )


def _run_test_images(backend: Backend) -> Floats:
    """Runs two test images in padded windows, then two more that each share a window with a `past` token."""
    manifest = backend.manifest
    frames = draw_test_frames(manifest)
    if backend.max_batch == 1:  # only a single-image model allows that, and it has no windows
        outputs = [backend.run(build_graph_inputs(manifest, frame[None], [[0]])) for frame in frames]
    else:
        outputs = [backend.run(build_graph_inputs(manifest, frames[:2], [[0], [1]]))]
        outputs.append(backend.run(build_graph_inputs(manifest, frames[2:], [[3, 0], [2, 1]], outputs[0].get(TOKENS))))
    return np.concatenate([compute_output_vectors(manifest, batch_outputs) for batch_outputs in outputs])
