"""Embeds the same sequences with a model and with its reference, for the parity check."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from edgereid.data.duplicates import compute_pixel_vectors
from edgereid.data.model_labeled import find_model_labeled_marker
from edgereid.evaluation.embedding import embed_with_prefetch
from edgereid.evaluation.evaluation_set import EvaluationSet
from edgereid.evaluation.metrics import EvaluationProtocol, compute_retrieval_scores
from edgereid_calibration.projection import decode_projection_matrix
from edgereid_runtime.arrays import Array, Floats, NamedArrays, Pixels, l2_normalize
from edgereid_runtime.backends.protocol import Backend, is_fp16_simulated_on_cpu
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.graph import EMBEDDING, FRAMES, build_graph_inputs
from edgereid_runtime.formats.manifest import Manifest, Precision, Projection
from edgereid_runtime.images.generated import draw_test_images, generate_black_white_noise_frames

_PRECISIONS_DESCENDING: list[Precision] = ["fp32", "fp16", "int8"]


@dataclass(frozen=True)
class Comparison:
    """Holds two models' embeddings of the same N sequences.

    Attributes:
        vectors: The model's embeddings, [N, E].
        reference_vectors: The reference's embeddings, which are wider if the model has a projection.
        aligned_reference_vectors: `reference_vectors` after the model's projection, if it has one, [N, E].
        is_infrared: Whether each sequence is infrared, [N].
        precision: The lower of the two models' precisions.
        protocols: The evaluation protocols by name. Unlabeled data have none.
        is_generated: Whether the sequences are generated test images instead of real crops.
        is_simulated: Whether a CPU simulated GPU arithmetic for either model.
        pixel_map: The baseline mAP of the sequences' raw pixels, without a model.
        is_model_labeled: Whether any sequence has a pseudo-label that no user has confirmed.
    """

    vectors: Floats
    reference_vectors: Floats
    aligned_reference_vectors: Floats
    is_infrared: Array
    precision: Precision
    protocols: Mapping[str, EvaluationProtocol] = field(default_factory=dict)
    is_generated: bool = False
    is_simulated: bool = False
    pixel_map: float | None = None
    is_model_labeled: bool = False


def compare_models(
    model: Embedder,
    reference: Embedder,
    evaluation_set: EvaluationSet | None,
    cached_reference_vectors: "Floats | None" = None,
) -> Comparison:
    """Embeds `evaluation_set`, or generated frames if it is None, with both models.

    `cached_reference_vectors`, from a previous comparison on the same set, skips the reference's inference.
    """
    if model.manifest.pipeline or reference.manifest.pipeline:  # a pipeline's graph embeds single frames
        model, reference = create_single_frame_embedder(model), create_single_frame_embedder(reference)
    manifest, reference_manifest = model.manifest, reference.manifest
    precision = max(manifest.precision, reference_manifest.precision, key=_PRECISIONS_DESCENDING.index)
    sequences: Sequence[Iterable[Pixels]]
    if evaluation_set:
        sequences = evaluation_set.items
    elif precision != "int8":
        sequences = generate_test_sequences(manifest) + generate_black_and_white_and_noise_images(manifest)
    elif (manifest.precision, manifest.target) == (reference_manifest.precision, reference_manifest.target):
        sequences = generate_test_sequences(manifest)  # one graph on two runtimes, such as an engine and its source
    else:
        raise EdgeReidError("INT8 parity cannot be checked on generated frames. Pass `data=...` with real crops.")
    if cached_reference_vectors is None or manifest.projection:
        reference_vectors, aligned_vectors = _embed_with_reference(reference, manifest, sequences)
    else:
        reference_vectors = aligned_vectors = cached_reference_vectors
    is_infrared = [item.infrared for item in evaluation_set.items] if evaluation_set else [False] * len(sequences)
    return Comparison(
        vectors=embed_with_prefetch(model, sequences),
        reference_vectors=reference_vectors,
        aligned_reference_vectors=aligned_vectors,
        is_infrared=np.array(is_infrared),
        precision=precision,
        protocols=evaluation_set.protocols if evaluation_set else {},
        is_generated=evaluation_set is None,
        is_simulated=is_fp16_simulated_on_cpu(model.backend) or is_fp16_simulated_on_cpu(reference.backend),
        pixel_map=_compute_pixel_baseline_map(evaluation_set),
        is_model_labeled=bool(evaluation_set and find_model_labeled_marker(evaluation_set.items)),
    )


def create_single_frame_embedder(model: Embedder) -> Embedder:
    """Returns a single-image model that embeds each frame as `model` embeds a one-frame clip."""
    return model if model.manifest.window == 1 else Embedder(_SingleFrameBackend(model.backend), self_test=False)


def generate_test_sequences(manifest: Manifest) -> list[list[Pixels]]:
    """Returns each test image as a still, then a short clip and a long clip of them, at the model's input size."""
    images = list(draw_test_images(manifest.height, manifest.width))
    return [*([image] for image in images), images[:3], images * 2]


def generate_black_and_white_and_noise_images(manifest: Manifest) -> list[list[Pixels]]:
    """Returns a black still, a white still and a noise still, at the model's input size."""
    return [[frame] for frame in generate_black_white_noise_frames(manifest.height, manifest.width)]


def _compute_pixel_baseline_map(evaluation_set: EvaluationSet | None) -> float | None:
    if not (evaluation_set and evaluation_set.protocols):
        return None
    return compute_retrieval_scores(evaluation_set.protocols["all"], compute_pixel_vectors(evaluation_set.items)).map


def _embed_with_reference(
    reference: Embedder, manifest: Manifest, sequences: Sequence[Iterable[Pixels]]
) -> tuple[Floats, Floats]:
    """Returns the reference's embeddings in its own embedding space, and in that of `manifest`."""
    projection, width, reference_width = (
        manifest.projection,
        manifest.embedding_width,
        reference.manifest.embedding_width,
    )
    if projection and not reference.manifest.projection and len(projection.matrix) == 2 * reference_width * width:
        backend = _ProjectionBackend(reference, projection)
        return backend.split_full_and_projected(embed_with_prefetch(Embedder(backend, self_test=False), sequences))
    if reference_width != width:
        raise EdgeReidError(
            f"The model's embedding width is {width}, but the reference's is {reference_width}. "
            "Either they are different models, or the one exported with `dim=...` must come first."
        )
    vectors = embed_with_prefetch(reference, sequences)
    return vectors, vectors


class _SingleFrameBackend:
    """Adapts a sequence model's backend to the single-image interface."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.name, self.device, self.max_batch = backend.name, backend.device, backend.max_batch
        # A threshold is valid only for the window length that it was fitted on.
        self.manifest = msgspec.structs.replace(backend.manifest, window=1, threshold=None)

    def run(self, inputs: NamedArrays) -> NamedArrays:
        frames = inputs[FRAMES]
        windows = [[row] for row in range(len(frames))]
        return {EMBEDDING: self._backend.run(build_graph_inputs(self._backend.manifest, frames, windows))[EMBEDDING]}

    def close(self) -> None:
        """Does nothing, since the caller owns the wrapped backend."""


class _ProjectionBackend:
    """Concatenates a backend's embedding with its projection, so that one inference pass yields both."""

    def __init__(self, model: Embedder, projection: Projection) -> None:
        self._backend = backend = model.backend
        self._matrix = decode_projection_matrix(projection, model.manifest.embedding_width)
        self.name, self.device, self.max_batch = backend.name, backend.device, backend.max_batch
        self.manifest = msgspec.structs.replace(model.manifest, embedding_width=sum(self._matrix.shape))

    def run(self, inputs: NamedArrays) -> NamedArrays:
        vectors = self._backend.run(inputs)[EMBEDDING]
        return {EMBEDDING: np.hstack([vectors, l2_normalize(vectors @ self._matrix)])}

    def split_full_and_projected(self, vectors: Floats) -> tuple[Floats, Floats]:
        """Returns the full-width part and the projected part of concatenated embeddings, each L2-normalized."""
        width = len(self._matrix)
        return l2_normalize(vectors[:, :width]), l2_normalize(vectors[:, width:])

    def close(self) -> None:
        """Does nothing, since the caller owns the wrapped backend."""
