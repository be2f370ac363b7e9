"""Defines the manifest of a re-ID model."""

from typing import Annotated, Literal

import msgspec

from edgereid_runtime.formats.manifest_fields import VERSION, Precision, Quantization, Target, Width, uses_fp16

Pipeline = Literal["deepstream"]
StoredPipeline = Literal["deepstream", "ultralytics"]  # files from earlier versions must keep opening
Side = Annotated[int, msgspec.Meta(ge=16, le=1024)]
Window = Annotated[int, msgspec.Meta(ge=1, le=256)]


class Change(msgspec.Struct, frozen=True):
    """Compares one score of a model with the same score of its reference.

    Attributes:
        reference: The reference's score, in percent.
        model: The model's score, in percent.
        interval: The bounds of the 95% confidence interval of `model - reference` over identities, in
            percentage points. A drop is negative.
    """

    reference: float
    model: float
    interval: tuple[float, float]


class Accuracy(msgspec.Struct, frozen=True):
    """Compares the re-ID accuracy of a model and its reference, on one group of queries.

    Attributes:
        people: The number of identities whose queries have a true match.
        map: The mean average precision of both models.
        rank1: The rank-1 accuracy of both models.
    """

    people: int
    map: Change
    rank1: Change


class Parity(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the result of a parity check between a model and its reference, such as its source checkpoint.

    Attributes:
        verdict: "proved" if labeled data show, with 95% confidence, that mAP drops by at most `max_drop`. "failed" if
            the model has a defect, such as too low a cosine or a clear drop beyond that budget. Anything in between is
            "unproved".
        reason: The reason for the verdict.
        data: What the models were compared on: "labelled" crops, "unlabelled" crops or "generated" frames.
        sequences: The number of sequences that both models embedded.
        lowest_cosine: The lowest cosine between the two models' embeddings of one sequence.
        mean_cosine: The mean of those cosines.
        neighbour_agreement: The fraction of sequences whose nearest neighbor is unchanged. It is measured
            among at most 4,096 of them.
        simulated: Whether a CPU emulated a GPU's arithmetic for either model.
        max_drop: The accuracy budget: the maximum mAP loss, in percentage points.
        protocol: A description of the evaluation protocol. It is empty without labeled data.
        accuracy: The scores of each group of queries: "all", and "day", "night" and "cross" where the data have them.
            It is empty without labeled data.
    """

    verdict: Literal["proved", "unproved", "failed"]
    reason: str
    data: Literal["labelled", "unlabelled", "generated"]
    sequences: int
    lowest_cosine: float
    mean_cosine: float
    neighbour_agreement: float
    simulated: bool
    max_drop: float
    protocol: str = ""
    accuracy: dict[str, Accuracy] = {}


class Lighting(msgspec.Struct, frozen=True, omit_defaults=True):
    """Models how lighting shifts a model's embeddings, so that the match threshold can adapt to it.

    It covers L lighting conditions, recorded and simulated. It holds no real person's embedding.

    Attributes:
        directions: The R orthonormal nuisance directions of lighting, as little-endian float16
            [R, embedding_width].
        classifier: A linear classifier [L, R + 1] that predicts an embedding's lighting condition. Each row holds
            weights for its coordinates along `directions`, and then a bias.
        limits: The cosine thresholds after `directions` are projected out of both embeddings. It has a row for each
            condition, and a column for each rate of `Threshold.curve`.
        background_cohort: The embeddings of drawn people under varied lighting, as little-endian float16
            [N, embedding_width]. Older exports have none, so a search computes them when it needs them.
    """

    directions: bytes
    classifier: list[list[float]]
    limits: list[list[float]]
    background_cohort: bytes = b""


class Threshold(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Holds the cosine threshold above which two embeddings match.

    Export fits it on the test identities, and `Gallery.search` applies it. All rates are fractions from 0 to 1.

    Attributes:
        curve: Pairs of a per-comparison false-accept rate and its raw cosine threshold. The target rate comes first,
            followed by stricter ones for larger galleries. These thresholds hold only in the lighting of the fitting
            data, so a search uses `lighting` if it is present.
        frames: The maximum length of the sequences that it was fitted on.
        people: The number of identities that it was fitted on.
        modalities: The pair types that it was fitted on, out of "day", "cross" and "night".
        false_accept_rate: The fraction of impostor pairs that match, in the worst of `modalities`. It is
            cross-validated over identities.
        true_accept_rate: The fraction of genuine pairs that match, cross-validated likewise.
        lighting: The lighting model, or None if the file stores none.
    """

    curve: Annotated[list[tuple[Annotated[float, msgspec.Meta(gt=0)], float]], msgspec.Meta(min_length=1)]
    frames: int
    people: int
    modalities: list[str]
    false_accept_rate: float
    true_accept_rate: float
    lighting: Lighting | None = None

    @property
    def similarity(self) -> float:
        """The raw cosine threshold for the target false-accept rate, for comparing two embeddings directly.

        It holds only in the lighting of the data that it was fitted on.
        """
        return self.curve[0][1]


class Projection(msgspec.Struct, frozen=True):
    """Holds a copy of the matrix with which the graph reduces the embedding dimension.

    The graph already applies it. The copy maps a reference model, or a later export, into the same embedding space.

    Attributes:
        source_space: The embedding space of the model before the projection.
        matrix: The matrix, as little-endian float16 [source width, embedding_width]. A full vector is multiplied by it,
            and L2-normalized.
    """

    source_space: str
    matrix: bytes


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """Describes a model: its sizes, its precision, and what export measured and fitted.

    Every export stores one, and `Embedder.manifest` gives it. A checkpoint's has nothing measured or fitted.

    Attributes:
        version: The version of this record's format. A file of a newer version is refused.
        model: The architecture and its backbone, or "external" and the name of the original file.
        parameters: The number of weights in the source model.
        height: The height to which each crop is resized, from 16 to 1,024 pixels.
        width: The width to which each crop is resized, from 16 to 1,024 pixels.
        window: The maximum number of frames per clip, up to 256. It is 1 for a single-image model, whose graph
            only turns frames into embeddings.
        token_width: The dimension of a token, which is the encoder's output for one frame.
        embedding_width: The dimension of an embedding, after any projection.
        space: The hash that identifies the embedding space. Vectors can be compared only within one space.
        precision: The arithmetic of the graph: "fp32", "fp16" or "int8".
        target: The deployment target, "tensorrt" or "cpu". INT8 has a different form for each.
        stranger_distance: The typical daytime impostor cosine distance, for a published or adapted model, where it was
            measured. A `Recognizer` uses it as a prior until it has its own statistics. Other files leave it unset.
        pipeline: The pipeline that the graph was made for: "deepstream", or "ultralytics" in a file from an earlier
            version. Such a graph takes float32 RGB frames [N, 3, H, W] from 0 to 1. For any other graph it is
            `msgspec.UNSET`, which is false.
        quantisation: Which layers are in INT8, or None for another precision.
        projection: The dimensionality reduction, or None if the embedding has its full width.
        parity: The parity check against the source model, or None for a checkpoint.
        threshold: The match threshold, or None if none was fitted.
        self_test: The embeddings of four test images, which the model must reproduce on loading, as little-endian
            float16 [4, embedding_width].
        batch_check: The embeddings of the further cases that `build` checks at every batch size, in the same form.
            Older exports have none.
    """

    version: int = VERSION
    model: str
    parameters: int
    height: Side
    width: Side
    window: Window
    token_width: Width
    embedding_width: Width
    space: str
    precision: Precision = "fp32"
    target: Target = "cpu"
    pipeline: StoredPipeline | msgspec.UnsetType = msgspec.UNSET  # not None, so that other files store no such key
    stranger_distance: Annotated[float, msgspec.Meta(gt=0, le=2)] | msgspec.UnsetType = msgspec.UNSET
    quantisation: Quantization | None = None
    projection: Projection | None = None
    parity: Parity | None = None
    threshold: Threshold | None = None
    self_test: bytes = b""
    batch_check: bytes = b""

    @property
    def computes_in_fp16(self) -> bool:
        """Whether the graph uses FP16, which a CPU can only emulate.

        That includes INT8 for TensorRT, which has FP16 around its INT8 layers.
        """
        return uses_fp16(self.precision, self.target)

    @property
    def track_window(self) -> int:
        """The number of most recent frames that a track's embedding aggregates.

        That is `window`, except for a single-image model, whose vectors of 8 frames are averaged.
        """
        return self.window if self.window > 1 else 8
