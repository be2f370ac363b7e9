"""Measures a Recognizer's memory and latency over a simulated week, and its durability under SIGKILL.

Usage: python benchmarks/week.py MODEL DIRECTORY [VISIT_COUNT]

The people are synthetic, and the model is real. Each visit is a track of 8 frames beside three others, and 20% of the
visits are returns from the last 300. The gallery is a file in DIRECTORY.
"""

import multiprocessing
import sys
import time
from collections.abc import Iterator
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil

from edgereid import Embedder, Person, Recognizer
from edgereid.data.synthetic import HEIGHT, WIDTH, render_synthetic_tracklet
from edgereid.data.synthetic_frames import paste_crops

DAY_S, DAY_COUNT = 86400, 7
VISIT_COUNT = int(sys.argv[3]) if sys.argv[3:] else 50_000
TRACKS_PER_FRAME, FRAMES_PER_TRACK, KILL_COUNT = 4, 8, 20
SLOT_WIDTH = WIDTH + 4


def iter_timed_camera_updates(
    recognizer: Recognizer, first_group: int = 0
) -> Iterator[tuple[float, float, list[Person | None]]]:
    """Yields the simulated timestamp of each update, its CPU seconds, and its result."""
    rng = np.random.default_rng(first_group)
    camera = recognizer.camera("door")
    for group in count(first_group):
        track_ids = range(TRACKS_PER_FRAME * group, TRACKS_PER_FRAME * (group + 1))
        labels = [
            track_id - TRACKS_PER_FRAME * int(rng.integers(1, 75)) if rng.random() < 0.2 else track_id
            for track_id in track_ids
        ]
        sequences = [render_synthetic_tracklet(abs(label), 2, rng) for label in labels]
        for index in range(FRAMES_PER_TRACK):
            frame, boxes, _ = paste_crops(
                np.zeros((HEIGHT + 4, TRACKS_PER_FRAME * SLOT_WIDTH, 3), np.uint8),
                [(slot, crops[index % 2], 2 + slot * SLOT_WIDTH, 2) for slot, crops in enumerate(sequences)],
            )
            timestamp = group * TRACKS_PER_FRAME * DAY_COUNT * DAY_S / VISIT_COUNT + index / 10
            start = time.process_time()
            people = camera.update(frame, boxes, track_ids, color="rgb", time=timestamp)
            yield timestamp, time.process_time() - start, people


def report_simulated_week_resource_usage(model: Path, gallery_path: Path) -> None:
    print("| Day | Identities | Memory (MB) | File (MB) | Mean update (CPU ms) | p99 (ms) |\n|---|---|---|---|---|---|")
    with Recognizer(model, gallery_path) as recognizer:
        day, durations = 1, []
        for timestamp, seconds, _ in iter_timed_camera_updates(recognizer):
            durations.append(seconds)
            if timestamp >= day * DAY_S:
                sizes = f"{psutil.Process().memory_info().rss / 1e6:.0f} | {gallery_path.stat().st_size / 1e6:.1f}"
                latencies = f"{1e3 * np.mean(durations):.2f} | {1e3 * np.percentile(durations, 99):.1f}"
                print(f"| {day} | {len(recognizer.gallery.people())} | {sizes} | {latencies} |", flush=True)
                day, durations = day + 1, []
            if day > DAY_COUNT:
                return


def recognize_and_send_new_ids(model: Path, gallery_path: Path, run_index: int, sender: Connection) -> None:
    with Recognizer(Embedder(model, backend="onnxruntime"), gallery_path, forget_after=None) as recognizer:
        for _, _, people in iter_timed_camera_updates(recognizer, 1000 * run_index):
            sender.send([person.id for person in people if person and not person.returning])


def report_crash_durability(model: Path, gallery_path: Path) -> None:
    rng, context = np.random.default_rng(0), multiprocessing.get_context("spawn")
    ids_by_run: list[set[int]] = []
    for run_index in range(KILL_COUNT):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=recognize_and_send_new_ids, args=(model, gallery_path, run_index, sender))
        process.start()
        receiver.poll(None)
        time.sleep(rng.uniform(0, 0.5))
        process.kill()
        process.join()
        ids_by_run.append(set())
        while receiver.poll():
            ids_by_run[-1].update(receiver.recv())
    reported_ids = set().union(*ids_by_run)
    with Recognizer(model, gallery_path) as recognizer:
        lost_count = sum(recognizer.gallery.resolve(identity_id) is None for identity_id in reported_ids)
    reused_count = sum(map(len, ids_by_run)) - len(reported_ids)
    print(f"\n{len(reported_ids)} new ids reported, {KILL_COUNT} kills: {lost_count} lost, {reused_count} reused.")


if __name__ == "__main__":
    model, directory = map(Path, sys.argv[1:3])
    directory.mkdir()
    report_simulated_week_resource_usage(model, directory / "week.db")
    report_crash_durability(model, directory / "killed.db")
