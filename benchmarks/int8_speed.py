"""Compares the CPU time of exports of one model, such as FP32 and INT8, on both CPU backends and one thread.

Usage: python benchmarks/int8_speed.py FP32_MODEL INT8_MODEL... [--rounds 9]

Each call embeds 8 generated crops, as one clip for a sequence model. Calls alternate, so a change in load affects all.
"""

import argparse
import statistics
import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import get_args

import numpy as np

from edgereid import EdgeReidError, Embedder
from edgereid_runtime.embedding.backend_selection import BackendName

CROP_COUNT = 8


def compare_exports(paths: list[Path], rounds: int) -> None:
    crops = np.random.default_rng(0).integers(0, 256, (CROP_COUNT, 256, 128, 3), np.uint8)
    calls = {}
    for path, backend in product(paths, get_args(BackendName)):
        try:
            embedder = Embedder(path, backend=backend, threads=1)
        except EdgeReidError as error:  # OpenVINO is missing, or refuses an older INT8 export
            print(error)
        else:
            calls[path, backend] = partial(embedder.embed, [crops], color="rgb")
    durations: dict[tuple[Path, str], list[float]] = {key: [] for key in calls}
    for _, (key, call) in product(range(rounds), calls.items()):
        start = time.process_time()
        call()
        durations[key].append(time.process_time() - start)
    medians = {key: statistics.median(seconds) for key, seconds in durations.items()}
    baseline = min(seconds for (path, _), seconds in medians.items() if path == paths[0])
    print(f"model | backend | ms | speedup over {paths[0].name} on its faster backend")
    for (path, backend_name), seconds in medians.items():
        print(f"{path.name} | {backend_name} | {1000 * seconds:.1f} | {baseline / seconds:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=9)
    compare_exports(**vars(parser.parse_args()))
