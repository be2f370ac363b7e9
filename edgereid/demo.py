"""Runs the demo: trains a small model, exports it in each precision, and recognizes people in two videos with it."""

import logging
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from edgereid.api.recognition import recognize
from edgereid.data.dataset import Tracklet
from edgereid.data.layouts import read_dataset
from edgereid.data.synthetic import render_synthetic_walk, write_synthetic_dataset
from edgereid.data.synthetic_video import PERSON_COUNT, Sprites, SyntheticRecordings, write_synthetic_recordings
from edgereid.deploy.benchmark import time_embed_calls
from edgereid.deploy.export import export_source
from edgereid.deploy.options import ExportOptions
from edgereid.deploy.sources import open_source
from edgereid.evaluation.split import DataSplit, split_dataset
from edgereid.recordings.summary import RecognitionResult
from edgereid.training.recipes.loading import load_recipe
from edgereid.training.run import run_training
from edgereid.training.run_files import RunFiles
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.formats.manifest import Precision

log = logging.getLogger(__name__)

_MAX_WALK_FRAME_COUNT = 50
# A small model with random initialization, so that the demo is fast and downloads nothing.
_SYNTHETIC_DATA_SETTINGS = {
    "weights": "none",
    "model.height": 64,
    "model.width": 32,
    "data.people": 16,
    "data.instances": 1,
    "data.crop_padding": 2,
    "data.erasing": 0,
    "optimizer.learning_rate": 1e-3,
    "schedule.length": 200,
}


class DemoRow(msgspec.Struct):
    """Holds the metrics of the demo's model in one precision.

    `cosine` is the mean cosine similarity to PyTorch's embeddings. `idf1` scores the final ids in the demo's videos,
    whose people the model was not trained on.
    """

    model: str
    size_mb: float
    map: float
    idf1: float
    cosine: float
    sequences_per_second: float


def run_demo(
    output_directory: Path, data: Path | None, max_steps: int | None = None
) -> tuple[list[DemoRow], RecognitionResult]:
    """Returns one row for the PyTorch model and one for each export, and the FP32 export's result on the videos.

    Only that result's files are kept, in `output_directory`.
    """
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        checkpoint, split = _train_model(directory, data, max_steps)
        log.info("Rendering two videos, with track files in place of a detector.")
        walks = (
            [[render_synthetic_walk(identity_id)] for identity_id in range(PERSON_COUNT)]
            if data is None
            else _read_walks(split.labeled_tracklets)
        )
        videos = write_synthetic_recordings(directory, walks)
        rows = _export_and_measure(checkpoint, replace(split, labeled_tracklets=[]), videos)  # fits no match threshold
        result = recognize(
            directory / "fp32.onnx",
            videos.recordings,
            output_directory / "people.csv",
            annotate=output_directory,
            truth=videos.truth,
        )
    return rows, result


def _train_model(directory: Path, data: Path | None, max_steps: int | None) -> tuple[Path, DataSplit]:
    settings: dict[str, object] = {"run.evaluations": 0}
    if data is None:
        log.info("Generating a synthetic dataset in visible light and simulated infrared.")
        data, settings = directory / "people", settings | _SYNTHETIC_DATA_SETTINGS
        write_synthetic_dataset(data, train=160, test=40, frames=8)
    dataset, checkpoint = read_dataset(data), directory / "ckpt.pt"
    split = split_dataset(dataset)  # rejects data that cannot be evaluated before training starts
    run_training(dataset, load_recipe("hcstnet-small", settings), RunFiles(checkpoint), max_steps)
    return checkpoint, split


def _read_walks(tracklets: list[Tracklet]) -> list[list[Sprites]]:
    """Returns up to three tracklets of each of the first identities, as opaque sprites."""
    by_person = defaultdict(list)
    for tracklet in tracklets:
        by_person[tracklet.person].append(tracklet.get_clip(0, _MAX_WALK_FRAME_COUNT))
    return [
        [[Image.fromarray(crop).convert("RGBA") for crop in tracklet] for tracklet in group[:3]]
        for group in list(by_person.values())[:PERSON_COUNT]
    ]


def _export_and_measure(checkpoint: Path, split: DataSplit, videos: SyntheticRecordings) -> list[DemoRow]:
    source = open_source(checkpoint)
    rows: list[DemoRow] = []
    precision: Precision
    for precision in ("fp32", "fp16", "int8"):
        log.info(f"Exporting and verifying {precision.upper()}.")
        path = checkpoint.with_name(f"{precision}.onnx")
        parity = export_source(source, path, ExportOptions(precision, "cpu"), split).parity
        assert parity is not None
        change = parity.accuracy["all"].map
        if not rows:
            rows.append(_measure_demo_row("PyTorch", checkpoint, change.reference, 1.0, videos))
        name = precision.upper() + (" (simulated)" if parity.simulated else "")
        rows.append(_measure_demo_row(name, path, change.model, parity.mean_cosine, videos))
    return rows


def _measure_demo_row(name: str, path: Path, mean_ap: float, cosine: float, videos: SyntheticRecordings) -> DemoRow:
    scores = recognize(path, videos.recordings, path.with_suffix(".csv"), truth=videos.truth).final
    assert scores is not None
    with Embedder(path) as embedder:
        median_seconds = np.median(time_embed_calls(embedder, [1], embedder.manifest.window, seconds=1).total)
    return DemoRow(name, path.stat().st_size / 1e6, mean_ap, scores.idf1, cosine, float(1 / median_seconds))
