"""Result types of the public API."""

from pathlib import Path

import msgspec

from edgereid_runtime.formats.manifest import Accuracy, DetectorManifest, Manifest, Precision


class TrainingResult(msgspec.Struct, frozen=True):
    """The result of `train`.

    Attributes:
        checkpoint: The file with the last step's weights.
        history: One row per step, with its `step`, `learning_rate` and losses. Rows of steps with an evaluation on the
            test split also have `map` and `rank1`, in percent.
        is_leader: Whether this is torchrun's main process (rank 0), which alone writes files and has the history.
    """

    checkpoint: Path
    history: list[dict[str, float]]
    is_leader: bool = True


class AdaptationResult(msgspec.Struct, frozen=True):
    """The result of `adapt`.

    Attributes:
        checkpoint: The adapted model's file.
        tracks: The number of tracks that were used.
        people: The estimated number of people in them who were seen more than once.
        source_map: The source model's mAP on held-out crops, in percent. It is scored against pseudo-labels, so only
            its difference from `adapted_map` is informative.
        adapted_map: The adapted model's mAP on the same crops.
    """

    checkpoint: Path
    tracks: int
    people: int
    source_map: float
    adapted_map: float


class BuildResult(msgspec.Struct, frozen=True):
    """The result of `build`: a TensorRT engine.

    Attributes:
        path: The .plan file. Its .plan.json is in the same directory.
        library: "tensorrt" or "tensorrt_rtx".
        library_version: The version that built the engine, which is also required to load it.
        gpu: The GPU that it was built and verified on, or None if it was built without a GPU and has not been run.
        max_batch: The maximum number of frames per call.
        lowest_cosine: The minimum cosine similarity to the ONNX file over all batch sizes, or None without a GPU.
    """

    path: Path
    library: str
    library_version: str
    gpu: str | None
    max_batch: int
    lowest_cosine: float | None


class ExportResult(msgspec.Struct, frozen=True):
    """The result of `export`: an ONNX file.

    Attributes:
        path: The ONNX file.
        manifest: Its metadata, with the result of the parity check in `parity`.
        speed_ratio: Its speedup over FP32 on this CPU. Measured only for FP16 and INT8 with the CPU target.
        engine: The engine that was built from it, or None.
        settings: The pipeline's configuration files, which were written beside it.
        single_frame_cost: For a sequence model that was exported for a pipeline, its accuracy on full windows
            (`reference`) and on means of single-frame embeddings (`model`). Measured only on labeled sequences.
    """

    path: Path
    manifest: Manifest | DetectorManifest
    speed_ratio: float | None = None
    engine: BuildResult | None = None
    settings: tuple[Path, ...] = ()
    single_frame_cost: Accuracy | None = None


class Scores(msgspec.Struct, frozen=True):
    """Retrieval metrics in percent, averaged over the protocol's trials.

    Attributes:
        map: The mean average precision (mAP).
        rank1: CMC rank-1: the percentage of queries whose top match is correct.
        rank5: The percentage of queries with a correct match in the top 5.
        rank10: The same for the top 10.
        rank20: The same for the top 20.
        minp: The mean inverse negative penalty (mINP): the precision at each query's last correct match.
        queries: The number of scored queries.
        skipped_queries: The number of queries that were skipped because they have no true match in the gallery.
        gallery: The number of gallery items that each query was compared with.
    """

    map: float
    rank1: float
    rank5: float
    rank10: float
    rank20: float
    minp: float
    queries: int
    skipped_queries: int
    gallery: int


class Evaluation(Scores, frozen=True):
    """The result of `evaluate`: the metrics over all queries, and the protocol that produced them.

    Attributes:
        protocol: A description of the query set and of the matches that count.
        ap_definition: A description of how average precision was computed.
        modalities: The metrics of "day", "night" and "cross" queries, if the data have both modalities.
        reranked: Whether all metrics are after k-reciprocal re-ranking, which `protocol` then also states.
    """

    protocol: str
    ap_definition: str
    modalities: dict[str, Scores]
    reranked: bool = False


class Percentiles(msgspec.Struct, frozen=True):
    """Latency percentiles in milliseconds.

    Attributes:
        p50: The median.
        p95: The 95th percentile.
        p99: The 99th percentile.
    """

    p50: float
    p95: float
    p99: float


class Benchmark(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `benchmark`: the speed of `Embedder.embed` on BGR crops, or of a `Recognizer` on frames.

    For a recognizer, a call processes one frame of one camera, and a sequence is a track.

    Attributes:
        model: The model file.
        backend: The inference library.
        device: "cpu", or the GPU's name.
        power_mode: A Jetson's power mode, if inference ran on its GPU.
        precision: The model's precision.
        arithmetic: The compute precision: "fp32", "fp16" or "bf16", prefixed with "int8 and" for an INT8 model.
        simulated: Whether the CPU simulated a GPU's arithmetic.
        sequences: The number of sequences per call, or the maximum if `varies`.
        varies: Whether the number of sequences per call varied from 1 to `sequences`.
        frames: The number of frames per sequence.
        calls: The number of timed calls.
        latency_ms: The end-to-end latency of a call.
        preprocessing_ms: The part of the latency outside the backend.
        inference_ms: The part of the latency inside the backend.
        sequences_per_second: The throughput in sequences.
        frames_per_second: The throughput in frames that the model encodes. A recognizer encodes only a few boxes.
        load_seconds: The time to load and self-test the model, and to select its backend.
        peak_memory_mb: The process's peak host memory, if the operating system reports it.
        fps: For a recognizer, the cameras' frame rate.
        stay: For a recognizer, each person's dwell time in seconds.
        cameras: For a recognizer, the mean number of such cameras that it can process in real time. It includes
            decoding, detection and tracking only with a detector.
        video: The file that was decoded, if one was given.
        decoding_fraction: With a detector, the fraction of the time that decoding takes.
        detection_fraction: With a detector, the fraction of the time that detection and tracking take.
    """

    model: str
    backend: str
    device: str
    power_mode: str | None
    precision: Precision
    arithmetic: str
    simulated: bool
    sequences: int
    varies: bool
    frames: int
    calls: int
    latency_ms: Percentiles
    preprocessing_ms: Percentiles
    inference_ms: Percentiles
    sequences_per_second: float
    frames_per_second: float
    load_seconds: float
    peak_memory_mb: float | None
    fps: float | None = None
    stay: float | None = None
    cameras: float | None = None
    video: str | None = None
    decoding_fraction: float | None = None
    detection_fraction: float | None = None
