"""Compares the CPU time and IDF1 of `edgereid recognize` on a video alone with those of video_peers.py.

Usage: python benchmarks/video_speed.py PEER_PYTHON REID.onnx YOLOX.onnx VIDEO [--fps N] [--truth PETS_DIRECTORY]
           [--ultralytics YOLO.onnx] [--rounds N]

The peer's REID.onnx is an export of `intel-0287`, or Intel's file, which is slower in FP32. YOLOX.onnx is a 416-pixel
YOLOX, and PEER_PYTHON has video_peers.txt installed.
Each side is a process with one inference thread, and is timed from start to exit. Ours runs before and after each peer,
so that a ratio compares neighbors in time.
"""

import argparse
import csv
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from evaluation_replay import run_fixed_threshold_peer, score_box_ids
from evaluation_sets import NO_PERSON, match_ground_truth_labels
from recordings import measure_process

from edgereid.deploy.cached_exports import get_or_export_cached_detector, get_or_export_cached_model
from edgereid.recordings.final_ids import UNDECIDED, group_row_indices_by_value
from edgereid_runtime.arrays import Array
from edgereid_runtime.tracking.frame_tracker import DEFAULT_DETECTION_RATE
from edgereid_runtime.video.files import scan_video

PEER_SCRIPT = Path(__file__).with_name("video_peers.py")


def read_our_rows(path: Path) -> Array:
    """Returns rows of frame number, final id, x1, y1, x2, y2."""
    columns = "frame", "final_id", "left", "top", "width", "height"
    with path.open(encoding="utf-8-sig") as file:
        rows = np.array([[float(row[name] or UNDECIDED) for name in columns] for row in csv.DictReader(file)])
    rows[:, 4:6] += rows[:, 2:4]
    return rows


def read_peer_rows(path: Path, max_frame_gap: float) -> Array:
    """Returns rows as `read_our_rows` does. It links tracks by their vectors, and interpolates skipped frames."""
    output = np.load(path)
    rows = output["rows"].reshape(-1, 6)
    track_ids = rows[:, 1].copy()
    if "vectors" in output and len(rows):
        cameras = np.zeros(len(rows))
        boxes = {"camera": cameras, "track_id": track_ids, "time": rows[:, 0], "vector": output["vectors"]}
        rows[:, 1] = run_fixed_threshold_peer(boxes)
    interpolated = [
        np.linspace(first, second, gap + 1)[1:-1]
        for indices in group_row_indices_by_value(track_ids).values()
        for first, second in zip(rows[indices], rows[indices[1:]], strict=False)
        if (gap := int(second[0] - first[0])) <= max_frame_gap
    ]
    return np.vstack([rows, *interpolated]).round(3)


def compute_idf1(rows: Array, truth_directory: Path) -> float:
    """Matches boxes to PETS's ground truth at an IoU of 0.5, and scores their ids. An undecided box is absent."""
    truth = np.loadtxt(truth_directory / "tracks.txt", delimiter=",")
    truth[:, 4:6] += truth[:, 2:4]
    with (truth_directory / "people.csv").open() as file:
        label_by_track = {int(row["track"]): row["person"] for row in csv.DictReader(file)}
    labels = np.array(match_ground_truth_labels(rows, truth, label_by_track))
    missed_box_count = len(truth) - int((labels != NO_PERSON).sum())
    return score_box_ids({"label": labels}, rows[:, 1].astype(int), missed_box_count).idf1


def format_table_row(name: str, seconds: Sequence[float], ratios: Sequence[float], rows: Array, truth: Path) -> str:
    ratio = f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})" if ratios else ""
    idf1 = f"{compute_idf1(rows, truth):.1f}" if truth else ""
    return f"| {name} | {statistics.median(seconds):.1f} | {ratio} | {len(rows):,} | {idf1} |"


def report_comparison(arguments: argparse.Namespace, directory: Path) -> None:
    video, _ = scan_video(arguments.video)
    fps = arguments.fps or video.fps
    peers = {
        f"Peer pipeline, {rate:.0f} detections per second": (
            ["pipeline", arguments.detector, arguments.model, fps, rate],
            np.ceil(fps / rate - 1e-6),
        )
        for rate in (fps, DEFAULT_DETECTION_RATE)
    }
    detector = arguments.ultralytics or arguments.detector
    if arguments.ultralytics:
        peers = {"Ultralytics track": (["ultralytics", detector], 1)}
    our_output, model = directory / "people.csv", get_or_export_cached_model("intel-0287")
    our_command = [sys.executable, "-m", "edgereid", "recognize", model, arguments.video, "--detector", detector]
    our_command += ["--fps", fps, "--threads=1", "--overwrite", "-o", our_output]
    get_or_export_cached_detector(detector, (video.height, video.width))  # only a user's first run exports it
    our_seconds = [measure_process(our_command).cpu_seconds]
    seconds: dict[str, list[float]] = {name: [] for name in peers}
    ratios: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(arguments.rounds):
        for name, (peer_arguments, _) in peers.items():
            command = [arguments.peer_python, PEER_SCRIPT, directory / f"{name}.npz", arguments.video, *peer_arguments]
            seconds[name].append(measure_process(command).cpu_seconds)
            our_seconds.append(measure_process(our_command).cpu_seconds)
            ratios[name].append(seconds[name][-1] / statistics.mean(our_seconds[-2:]))
    print("| Implementation | CPU time (s) | Relative to ours | Boxes | IDF1 |\n|---|---|---|---|---|")
    print(format_table_row("edgereid recognize", our_seconds, [], read_our_rows(our_output), arguments.truth))
    for name, (_, max_frame_gap) in peers.items():
        rows = read_peer_rows(directory / f"{name}.npz", max_frame_gap)
        print(format_table_row(name, seconds[name], ratios[name], rows, arguments.truth))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("peer_python", "model", "detector", "video"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--fps", type=float, help="The rate as filmed, which is 7 for PETS.")
    parser.add_argument("--truth", type=Path, help="The directory with PETS's tracks.txt and people.csv.")
    parser.add_argument("--ultralytics", type=Path, help="Compare with Ultralytics instead, both on this detector.")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as directory:
        # CI and YOLO_OFFLINE disable the peers' telemetry and downloads.
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CI="true", ORT_DISABLE_TELEMETRY="1")
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=directory)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        report_comparison(parser.parse_args(), Path(directory))


if __name__ == "__main__":
    main()
