"""Implements the public functions `export`, `build` and `benchmark`."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec.structs import replace

from edgereid.api.arguments import StrPath, reject_reid_arguments, validate_argument, validate_output_path
from edgereid.api.detector_export import export_detector_model
from edgereid.api.reid_export import export_reid_model, parse_input_convention
from edgereid.deploy.benchmark import SCENE_SIZE, benchmark_embedder, benchmark_recognizer
from edgereid.deploy.build import build_verified_engine
from edgereid.deploy.cached_exports import get_or_export_cached_detector
from edgereid.deploy.model_metadata import infer_task
from edgereid.deploy.options import ExportOptions
from edgereid.models.catalog import reject_name_of_other_task
from edgereid.results import Benchmark, BuildResult, ExportResult
from edgereid_calibration.int8.range_method import RangeMethod
from edgereid_export.external.convention import Normalization, Triple
from edgereid_export.tensorrt.engine import NoBuilderError
from edgereid_runtime.backends.registry import get_model_suffix
from edgereid_runtime.embedding.backend_selection import BackendName
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import Pipeline, Precision, Target, Task
from edgereid_runtime.formats.plan import WORKSPACE_MIB
from edgereid_runtime.images.preprocessing import Color
from edgereid_runtime.system.extras import translate_import_errors

log = logging.getLogger(__name__)

_PixelCount = Annotated[int, msgspec.Meta(ge=1)]
_ImageSize = tuple[_PixelCount, _PixelCount]
_REID_OPTION_NAMES = ("pipeline", "max_drop", "dim", "like", "false_accept_rate", "calibration_crops", "seed")


def export(
    model: StrPath,
    output: StrPath | None = None,
    *,
    task: Task | None = None,
    precision: Precision = ExportOptions.precision,
    target: Target | None = None,
    pipeline: Pipeline | None = None,
    data: StrPath | None = None,
    max_drop: float | None = None,
    strict: bool = False,
    dim: int | None = None,
    like: StrPath | None = None,
    false_accept_rate: float = ExportOptions.false_accept_rate,
    calibration_crops: int = ExportOptions.calibration_crops,
    ranges: RangeMethod = ExportOptions.ranges,
    seed: int = ExportOptions.seed,
    simulate_infrared: Sequence[str | int] = (),
    normalize: Normalization | None = None,
    mean: Triple | None = None,
    std: Triple | None = None,
    color: Color | None = None,
    size: tuple[int, int] | None = None,
    frame_size: tuple[int, int] | None = None,
    embedding: str | None = None,
    overwrite: bool = False,
    engine: bool = True,
) -> ExportResult:
    """Exports a re-ID model or a person detector to an ONNX file, which is written only if it passes the parity check.

    A checkpoint needs the `train` extra, and an ONNX file needs the `export` extra.

    Args:
        model: A checkpoint, an external single-image ONNX model, an FP32 or FP16 export, or the name of a published
            model such as "intel-0287", which is downloaded on first use. A detector is a YOLOX or Ultralytics ONNX
            file, an export, or a name such as "yolox-nano".
        output: The .onnx file to write. By default model.onnx, detector.onnx, or deepstream.onnx for that pipeline.
        task: "reid" or "detection". By default it is inferred from the model. A detector takes only `precision`,
            `target`, `data`, `strict`, `ranges`, `size`, `frame_size`, `overwrite` and `engine`.
        precision: "fp32", "fp16" or "int8". INT8 needs `data`.
        target: The deployment target: "tensorrt", the default, or "cpu". Each has its own INT8 scheme.
        pipeline: "deepstream", to write a graph with DeepStream's input format, and its config files. It needs the
            "tensorrt" target. A sequence model is then exported for single frames.
        data: A data set or a directory of crops, for calibration and the parity check. With labels, a match threshold
            is also fitted. For a detector, it is a video or a directory of frames.
        max_drop: The maximum mAP drop, in percentage points. By default 0.1, or 0.5 for INT8.
        strict: Whether to fail unless the parity verdict is "proved".
        dim: A smaller embedding width to project to. It needs `data`, and creates a new embedding space.
        like: A previous export of these weights, whose projection and threshold are reused.
        false_accept_rate: The fraction of impostor (different-identity) pairs that the match threshold may accept.
        calibration_crops: The number of crops for INT8 calibration.
        ranges: The activation range estimator: "minmax", or "percentile", which clips outliers.
        seed: The seed of the calibration sample.
        simulate_infrared: Cameras to read as simulated infrared.
        normalize: An external model's input normalization: "imagenet", "unit" or "none".
        mean: Instead of `normalize`, the mean of R, G and B, for pixels of 0 to 1 or of 0 to 255.
        std: With `mean`, the standard deviation of R, G and B.
        color: An external model's channel order. By default "rgb".
        size: An external model's height and width, if its input size is dynamic.
        frame_size: The height and width of a detector's frames, to whose aspect ratio its input is fitted. By default
            that of `data`, or else the input keeps its size. The export accepts frames of any size.
        embedding: The name of the output that is an external model's embedding, if it has several.
        overwrite: Whether to replace an export of other weights, or a modified config file. By default they are backed
            up under numbered names.
        engine: Whether to also build the engine, if the target is "tensorrt" and TensorRT is installed.

    Returns:
        The file, its manifest with the parity verdict, any config files, and the engine if one was built.

    Raises:
        EdgeReidError: The model, the data or an argument cannot be used, or the download failed.
        CheckError: The export failed the parity check. Nothing was written.
    """
    _validate_pipeline(pipeline)
    model, like = Path(model), Path(like) if like else None
    target = ExportOptions.target if target is None else target
    options = ExportOptions(
        precision=precision,
        target=target,
        pipeline=pipeline,
        max_drop=max_drop,
        strict=strict,
        dim=dim,
        like=like,
        false_accept_rate=false_accept_rate,
        calibration_crops=calibration_crops,
        ranges=ranges,
        seed=seed,
        overwrite=overwrite,
    )
    _validate_export_options(options)
    convention = parse_input_convention(normalize, mean, std, color)
    validate_argument("embedding", embedding, str)
    validate_argument("task", task, Task)
    for name, value in (("size", size), ("frame_size", frame_size)):
        validate_argument(name, None if value is None else np.asarray(value).tolist(), _ImageSize)
    if _resolve_task(model, task, embedding) == "detection":
        reject_reid_arguments(
            model,
            **{name: getattr(options, name) != getattr(ExportOptions, name) for name in _REID_OPTION_NAMES},
            simulate_infrared=simulate_infrared,
            normalize=normalize,
            mean=mean,
            embedding=embedding,
        )
        output = Path("detector.onnx" if output is None else output)
        result = export_detector_model(model, output, options, None if data is None else Path(data), size, frame_size)
    elif frame_size is not None:
        raise EdgeReidError('`frame_size=...` applies only to a detector. Omit it, or pass `task="detection"`.')
    else:
        result = export_reid_model(model, output, options, data, simulate_infrared, convention, size, embedding)
    # The source model has been freed by now. On a Jetson, the builder needs that memory.
    return replace(result, engine=try_build_engine(result.path)) if engine and target == "tensorrt" else result


def _resolve_task(model: Path, task: Task | None, embedding: str | None) -> Task:
    """Returns `task`, or else the model's. Naming an `embedding` output makes any graph a re-ID model."""
    if task:
        reject_name_of_other_task(model, task)
    if task == "detection":
        return task
    if embedding is not None and model.is_file():
        return "reid"
    inferred_task = infer_task(model)
    if task and task != inferred_task:
        raise EdgeReidError(f'{model} is a detector, which gives boxes and no embeddings. Omit `task="reid"`.')
    return inferred_task


def build(
    model: StrPath,
    output: StrPath | None = None,
    *,
    max_batch: int | None = None,
    workspace: int = WORKSPACE_MIB,
    gpu: int = 0,
    self_test: bool = True,
) -> BuildResult:
    """Builds a TensorRT engine on its target GPU, and writes it only if its outputs are correct at every batch size.

    Args:
        model: An .onnx file that `export` wrote.
        output: The .plan file to write. By default, `model` with the suffix .plan.
        max_batch: The maximum number of frames per batch. By default 32, or the model's window if that is longer,
            and 8 for a detector.
        workspace: The builder's scratch memory, in MiB.
        gpu: The index of the GPU to build for.
        self_test: Whether the engine must also pass the self-test that runs when it is loaded.

    Returns:
        The engine's path, the TensorRT version, and the minimum cosine similarity to `model`.

    Raises:
        EdgeReidError: No TensorRT builder is available, or it rejects the model.
        CheckError: The engine gives incorrect outputs. It was not written.
    """
    for name, value, minimum in (("max_batch", max_batch, 1), ("workspace", workspace, 1), ("gpu", gpu, 0)):
        validate_argument(name, value, int, ge=minimum)
    model = Path(model)
    if get_model_suffix(model) != ".onnx":
        raise EdgeReidError(f"build takes the .onnx file that `edgereid export` writes, not {model}.")
    output = Path(output) if output else model.with_suffix(".plan")
    validate_output_path(output, ".plan", model)
    with translate_import_errors():
        return build_verified_engine(
            model, output, max_batch=max_batch, gpu=gpu, workspace=workspace, self_test=self_test
        )


def try_build_engine(model: Path) -> BuildResult | None:
    """Builds the engine with default settings or, if no TensorRT builder is available, logs the command to run."""
    try:
        return build(model)
    except NoBuilderError:
        log.info(f"TensorRT cannot build here. On the device, run: edgereid build {shlex.quote(str(model))}")
        return None


def benchmark(
    model: StrPath,
    *,
    sequences: int = 1,
    frames: int | None = None,
    vary: bool = False,
    tracks: int | None = None,
    fps: float = 25,
    stay: float = 5,
    detector: StrPath | None = None,
    video: StrPath | None = None,
    seconds: float = 3,
    device: str | None = None,
    backend: BackendName | None = None,
    threads: int | None = None,
    self_test: bool = True,
) -> Benchmark:
    """Times `Embedder.embed`, from BGR crops to vectors, or with `tracks` a `Recognizer`.

    Args:
        model: A .plan, .onnx or .pt file.
        sequences: The number of sequences per call, up to 4,096.
        frames: The number of frames per sequence, up to 4,096. By default, the model's window.
        vary: Whether the batch size varies from 1 to `sequences`, as with a changing number of tracks.
        tracks: The number of simultaneous tracks per camera, up to 256. A `Recognizer` with a gallery file is then
            timed on a synthetic scene without occlusions or lost tracks.
        fps: With `tracks`, the camera's frame rate, up to 240.
        stay: With `tracks`, the seconds until a new identity replaces each track, up to 600. New tracks are the most
            expensive, so a shorter duration lowers the number of cameras.
        detector: With `tracks`, a detector's name or file. Each frame is then decoded, and 5 per second go through the
            detector, the tracker and the recognizer.
        video: With `detector`, a file from your camera, which is decoded in a loop. By default, the synthetic scene in
            MPEG-4, which decodes faster than a real camera's H.264.
        seconds: The measurement duration, after warm-up. At least 10 calls are timed.
        device: "cpu", "cuda" or "cuda:N". By default an engine runs on the first GPU, and other formats on the CPU.
        backend: The CPU runtime for an .onnx file: "onnxruntime" or "openvino". By default, the faster one.
        threads: The number of CPU threads. By default, one per core.
        self_test: Whether to check, on loading, that the model reproduces the embeddings stored at export.

    Returns:
        The latency breakdown, the throughput, the backend, its arithmetic and, with `tracks`, the number of cameras.

    Raises:
        EdgeReidError: The model cannot be run here.
        CheckError: The model fails its self-test.
    """
    validate_argument("sequences", sequences, int, ge=1, le=4096)
    validate_argument("frames", frames, int, ge=1, le=4096)
    validate_argument("seconds", seconds, float, ge=0, le=86400)
    validate_argument("tracks", tracks, int, ge=1, le=256)
    validate_argument("fps", fps, float, ge=0.01, le=240)
    validate_argument("stay", stay, float, gt=0, le=600)
    embedder_options = {"device": device, "backend": backend, "threads": threads, "self_test": self_test}
    if detector is not None and tracks is None:
        raise EdgeReidError("`detector=...` is timed as part of a camera, so it needs `tracks=...`.")
    if video is not None and detector is None:
        raise EdgeReidError("`video=...` is decoded for a detector, so it needs `detector=...`.")
    if video is not None and not Path(video).is_file():  # the value is not quoted, since a URL may have a password
        raise EdgeReidError("`video=...` must be an existing file. For a live camera, record a few seconds of it.")
    if tracks is None:
        return benchmark_embedder(Path(model), sequences, frames, vary, seconds, **embedder_options)
    if sequences != 1 or frames or vary:
        raise EdgeReidError(
            f"`tracks={tracks}` determines the batches. Omit `sequences=...`, `frames=...` and `vary=True`."
        )
    detector_path = None if detector is None else get_or_export_cached_detector(detector, SCENE_SIZE)
    video_path = None if video is None else Path(video)
    return benchmark_recognizer(Path(model), tracks, fps, stay, seconds, detector_path, video_path, **embedder_options)


def _validate_pipeline(pipeline: object) -> None:
    if pipeline == "ultralytics":
        raise EdgeReidError(
            '`pipeline="ultralytics"` was removed, since Ultralytics 8.4.277 ignores a re-ID model in its tracker '
            "settings. Export without it, and pass the tracker's boxes and ids to a Recognizer, as "
            "examples/recognize_ultralytics.py does."
        )
    validate_argument("pipeline", pipeline, Pipeline)


def _validate_export_options(options: ExportOptions) -> None:
    validate_argument("precision", options.precision, Precision)
    validate_argument("target", options.target, Target)
    validate_argument("ranges", options.ranges, RangeMethod)
    validate_argument("max_drop", options.max_drop, float, ge=0, le=100)
    validate_argument("false_accept_rate", options.false_accept_rate, float, ge=1e-6, le=0.5)
    validate_argument("dim", options.dim, int, ge=1)
    validate_argument("calibration_crops", options.calibration_crops, int, ge=1)
    validate_argument("seed", options.seed, int, ge=0)
    if options.pipeline and options.target != "tensorrt":
        raise EdgeReidError(f'`pipeline="{options.pipeline}"` runs on TensorRT. Omit `target="{options.target}"`.')
    if options.dim and options.like:
        raise EdgeReidError(f"`dim={options.dim}` conflicts with `like=...`, which sets the projection. Omit one.")
