"""Implements the public functions `evaluate` and `verify`."""

from collections.abc import Sequence
from pathlib import Path

from edgereid.api.arguments import (
    StrPath,
    normalize_camera_names,
    reject_reid_arguments,
    validate_argument,
    validate_output_path,
)
from edgereid.data.layouts import read_dataset
from edgereid.deploy.detector_verify import verify_detector
from edgereid.deploy.model_metadata import is_exported_detector
from edgereid.evaluation.evaluation_set import ProtocolOptions, SysuGalleries, SysuSearch, SysuShots, score_model
from edgereid.evaluation.protocols import build_evaluation_set
from edgereid.evaluation.verify import check_file_parity_and_overflow, read_evaluation_set
from edgereid.reports.parity_report import render_parity_report
from edgereid.results import Evaluation
from edgereid_runtime.detection.detector import Detector
from edgereid_runtime.embedding.backend_selection import BackendName, get_reference_backend_name
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.formats.manifest import BoxParity, Parity
from edgereid_runtime.system.extras import translate_import_errors
from edgereid_runtime.system.files import atomic_write


def evaluate(
    model: StrPath,
    data: StrPath,
    *,
    frames: int | None = None,
    rerank: bool = False,
    search: SysuSearch = ProtocolOptions.search,
    shots: SysuShots = ProtocolOptions.shots,
    galleries: SysuGalleries = ProtocolOptions.galleries,
    simulate_infrared: Sequence[str | int] = (),
    device: str | None = None,
    backend: BackendName | None = None,
    threads: int | None = None,
    self_test: bool = True,
) -> Evaluation:
    """Computes a model's mAP, CMC and mINP on a data set's test identities.

    Args:
        model: A checkpoint, an .onnx export or a .plan engine. Only a checkpoint needs torch.
        data: The directory of a labeled data set.
        frames: The number of leading frames to use from each sequence. By default all, or one for SYSU-MM01.
        rerank: Whether to apply k-reciprocal re-ranking (k1=20, k2=6, lambda=0.3). It uses all queries at once, which a
            live gallery cannot, so compare its scores only with other re-ranked ones. It benefits data sets with many
            items per identity, and can lower the scores of those with few.
        search: For SYSU-MM01, whether the gallery has "all" cameras or the "indoor" ones.
        shots: For SYSU-MM01, whether the gallery has 1 or 10 images per identity and camera.
        galleries: For SYSU-MM01, whether to use the "seeded" galleries or the "official" ones.
        simulate_infrared: Cameras to read as simulated infrared.
        device: "cpu", "cuda" or "cuda:N". By default an engine runs on the first GPU, and other formats on the CPU.
        backend: The runtime for `model` if it is an .onnx file: "openvino", or by default "onnxruntime", whose results
            are the same on every CPU.
        threads: The number of CPU threads. By default, one per core.
        self_test: Whether to check, on loading, that the model reproduces the embeddings stored at export.

    Returns:
        The scores, overall and for each modality, with the protocol that was used.

    Raises:
        EdgeReidError: The model or the data cannot be used.
        CheckError: The model fails its self-test, or outputs a non-finite value.
    """
    validate_argument("frames", frames, int, ge=1)
    validate_argument("rerank", rerank, bool)
    validate_argument("search", search, SysuSearch)
    validate_argument("shots", shots, SysuShots)
    validate_argument("galleries", galleries, SysuGalleries)
    backend = backend or get_reference_backend_name(model)
    with (
        Embedder(model, device=device, backend=backend, threads=threads, self_test=self_test) as embedder,
        translate_import_errors(),
    ):
        dataset = read_dataset(Path(data)).with_simulated_infrared(normalize_camera_names(simulate_infrared))
        evaluation_set = build_evaluation_set(dataset, ProtocolOptions(frames, search, shots, galleries))
        return score_model(embedder, evaluation_set, rerank=bool(rerank))


def verify(
    model: StrPath,
    against: StrPath,
    data: StrPath | None = None,
    *,
    max_drop: float | None = None,
    report: StrPath | None = None,
    simulate_infrared: Sequence[str | int] = (),
    device: str | None = None,
    backend: BackendName | None = None,
    threads: int | None = None,
    self_test: bool = True,
) -> Parity | BoxParity:
    """Runs the parity check of `export` between a model and its reference.

    Args:
        model: A checkpoint, an .onnx export or a .plan engine. Only a checkpoint needs torch.
        against: The reference model, in any of those formats. `device` and `backend` do not apply to it. For a
            detector, it may also be the YOLOX or Ultralytics file.
        data: A data set or a directory of crops, or for a detector a video or a directory of frames. Without it,
            generated frames check only that the graph is intact.
        max_drop: The maximum mAP drop, in percentage points. By default 0.1, or 0.5 for INT8.
        report: An .html file to write, with charts and example crops.
        simulate_infrared: Cameras to read as simulated infrared.
        device: "cpu", "cuda" or "cuda:N". By default an engine runs on the first GPU, and other formats on the CPU.
        backend: The runtime for `model` if it is an .onnx file: "openvino", or by default "onnxruntime", whose results
            are the same on every CPU.
        threads: The number of CPU threads. By default, one per core.
        self_test: Whether to check, on loading, that the model reproduces the embeddings stored at export.

    Returns:
        The parity record, whose `verdict` is "proved", "unproved" or "failed". A failed verdict raises nothing.
        It is a `BoxParity` for a detector.

    Raises:
        EdgeReidError: A model or the data cannot be used.
        CheckError: A model fails its self-test, or outputs a non-finite value.
    """
    validate_argument("max_drop", max_drop, float, ge=0, le=100)
    if report:
        validate_output_path(Path(report), ".html")
    backend = backend or get_reference_backend_name(model)
    if is_exported_detector(Path(model)):
        reject_reid_arguments(model, max_drop=max_drop is not None, report=report, simulate_infrared=simulate_infrared)
        with Detector(model, device=device, backend=backend, threads=threads, self_test=self_test) as detector:
            return verify_detector(Path(model), detector, Path(against), None if data is None else Path(data))
    with (
        Embedder(model, device=device, backend=backend, threads=threads, self_test=self_test) as candidate,
        Embedder(against, backend=get_reference_backend_name(against), threads=threads) as reference,
    ):
        evaluation_set = None
        if data is not None:
            evaluation_set = read_evaluation_set(
                [candidate, reference], Path(data), normalize_camera_names(simulate_infrared)
            )
        parity, comparison = check_file_parity_and_overflow(Path(model), candidate, reference, evaluation_set, max_drop)
    if report:
        title = f"{Path(model).name} against {Path(against).name}"
        page = render_parity_report(title, candidate.manifest, parity, comparison, evaluation_set)
        with atomic_write(Path(report), private=True) as temporary_path:
            temporary_path.write_text(page, "utf-8", errors="replace")
    return parity
