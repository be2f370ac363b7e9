"""Measures several devices, each in its own process, on one PostgreSQL server that it starts on loopback.

Usage: python benchmarks/site.py MODEL [--ward DIRECTORY] [--market DIRECTORY] [--devices N] [--cameras N]
"""

import argparse
import multiprocessing
import runpy
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import replays
import site_load

from edgereid import Embedder, Gallery, Recognizer

SPAWN = multiprocessing.get_context("spawn")
recognizers: list[Recognizer] = []  # holds one in each camera's process


def open_worker_recognizer(model: Path, url: str) -> None:
    recognizers.append(Recognizer(Embedder(model, threads=1), url))


def recognize_frame_in_worker(frame: replays.LabeledFrame) -> list[int | None]:
    camera = recognizers[0].camera(frame.camera)
    people = camera.update(frame.pixels, frame.boxes, frame.track_ids, color="rgb", time=frame.time)
    return [person.id if person else None for person in people]


def close_worker_recognizer() -> None:
    recognizers.pop().close()


def compare_single_and_multiprocess_accuracy(model: Path, server: Any, directory: Path) -> None:
    """Scores one process against one for each camera. The replay is unthrottled, so changes have less time to sync."""
    visits, embedder, idf1_scores = replays.read_ward_visits(directory), Embedder(model, threads=1), []
    with ExitStack() as stack:
        cameras = {visit.camera for visit in visits}
        executors = {camera: stack.enter_context(ProcessPoolExecutor(1, SPAWN)) for camera in cameras}
        for seed in replays.SEEDS:
            url, results = server.url(server.create_database()), []
            for future in [executor.submit(open_worker_recognizer, model, url) for executor in executors.values()]:
                future.result()
            for index, frame in enumerate(replays.render_visits_to_frames(visits, seed)):
                live_ids = executors[frame.camera].submit(recognize_frame_in_worker, frame).result()
                for track_id, label, live_id in zip(frame.track_ids, frame.labels, live_ids, strict=True):
                    results.append(replays.BoxResult(index, (frame.camera, track_id), label, live_id))
            for executor in executors.values():
                executor.submit(close_worker_recognizer).result()
            with Gallery(url, embedder) as gallery:
                reported_ids = {box.live_id for box in results}
                resolved_ids = {live_id: live_id and gallery.resolve(live_id) for live_id in reported_ids}
            multi_process = [box._replace(resolved_id=resolved_ids[box.live_id]) for box in results]
            single_process = replays.replay_through_recognizer(embedder, replays.render_visits_to_frames(visits, seed))
            idf1_scores.append([replays.compute_identity_metrics(run)[0] for run in (single_process, multi_process)])
    for name, scores in zip(("One process", "A process for each camera"), np.transpose(idf1_scores), strict=True):
        per_seed = ", ".join(f"{score:.1f}" for score in scores)
        print(f"| WARD final IDF1: {name} | {scores.mean():.1f} ({per_seed}) |", flush=True)


def run_shared_gallery_benchmarks() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ward", type=Path, help="compare three processes with one")
    parser.add_argument("--market", type=Path, help="load the server with the mutations of this data set")
    parser.add_argument("--devices", type=int, default=30)
    parser.add_argument("--cameras", type=int, default=8, choices=range(1, 9), help="for each device")
    parser.add_argument("--templates", type=int, default=100_000, help="stored at the start")
    parser.add_argument("--stream", type=Path, help="a file that caches the recorded mutations")
    arguments = parser.parse_args()
    server_class = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "support" / "postgres.py"))["LocalServer"]
    print("| Measure | Result |\n|---|---|")
    with closing(server_class()) as server, tempfile.TemporaryDirectory() as directory:
        if arguments.ward:
            compare_single_and_multiprocess_accuracy(arguments.model, server, arguments.ward)
        if arguments.market:
            embedder, path = Embedder(arguments.model, threads=1), arguments.stream or Path(directory, "stream")
            stream = site_load.load_or_record_stream(embedder, arguments.market, arguments.cameras, path)
            site_load.report_server_load(
                embedder, server, stream, arguments.devices, arguments.templates, Path(directory)
            )


if __name__ == "__main__":
    run_shared_gallery_benchmarks()
