"""Scores a Recognizer with default settings on public data, beside a fixed cosine threshold.

Usage: python benchmarks/recognition.py MODEL DATA CACHE [--pets-video FILE] [--pets-views DIRECTORY]
           [--wildtrack-crops DIRECTORY] [--market DIRECTORY] [--sets NAME...]

The first run embeds every box into CACHE, and later runs need no model calls. MODEL is a single-image model. The sets
whose names start with "tune-" are for choosing settings, and run only if they are named.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from evaluation_replay import Boxes, run_fixed_threshold_peer, run_recognizer, score_box_ids
from evaluation_sets import NO_PERSON, PETS_FPS, DataPaths, load_box_features

from edgereid import Embedder
from edgereid.recordings.final_ids import group_row_indices_by_value
from edgereid_runtime.arrays import Array

Loader = Callable[[str], Boxes]

PETS_BOX_COUNT = 4650  # in the ground truth of view 1
SLOT_WIDTH, STAGE_HEIGHT, SLOT_COUNT = 400, 480, 64
STILL_DURATION_S = 0.2  # a Market-1501 still is shown twice, this far apart, and moves by a third of its width
GROUP_INTERVAL_S = 15


def select_boxes(boxes: Boxes, rows: Array) -> Boxes:
    return {name: column[rows] for name, column in boxes.items()}


def filter_boxes(boxes: Boxes, predicate: Callable[[Boxes], Array]) -> Boxes:
    return select_boxes(boxes, predicate(boxes))


def concatenate_boxes(*parts: Boxes) -> Boxes:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def stage_boxes(boxes: Boxes) -> Boxes:
    """Places each track of a set of crops in a free slot of its camera's frame."""
    slot_end_times: dict[tuple[str, int], float] = defaultdict(float)
    corners = boxes["corners"].astype(float)
    for rows in sorted(group_row_indices_by_value(boxes["track_id"]).values(), key=lambda rows: boxes["time"][rows[0]]):
        camera, times = boxes["camera"][rows[0]], boxes["time"][rows]
        slot = next(slot for slot in count() if slot_end_times[camera, slot] <= times.min())
        slot_end_times[camera, slot] = times.max() + 0.01
        corners[rows] += [slot * SLOT_WIDTH + 10, 10] * 2
    return boxes | {
        "corners": corners,
        "frame_size": np.tile([STAGE_HEIGHT, SLOT_COUNT * SLOT_WIDTH], (len(corners), 1)),
    }


def shuffle_tracks(boxes: Boxes, seed: int = 0) -> Boxes:
    """Gives the tracks a random order, in groups of up to four different people who share a frame."""
    rng, times = np.random.default_rng(seed), boxes["time"].astype(float)
    tracks = list(group_row_indices_by_value(boxes["track_id"]).values())
    open_groups: dict[str, tuple[float, set[str], int]] = {}  # by camera: the start time, people and size
    next_start = 0.0
    for rows in (tracks[index] for index in rng.permutation(len(tracks))):
        camera, label = boxes["camera"][rows[0]], boxes["label"][rows[0]]
        start, labels, size = open_groups.get(camera, (0, set(), 0))
        if label in labels or len(labels) == size:
            start, labels, size = open_groups[camera] = next_start, set(), int(rng.integers(1, 5))
            next_start += GROUP_INTERVAL_S
        labels.add(label)
        times[rows] = (times[rows] - times[rows].min()).round(2) + start
    return boxes | {"time": times}


def animate_stills(boxes: Boxes) -> Boxes:
    """Shows each still in two frames, on a grid of `STILL_DURATION_S`, so that a single still is a moving track."""
    ticks = (boxes["time"] / STILL_DURATION_S).round()
    doubled = concatenate_boxes(
        boxes | {"time": ticks}, boxes | {"time": ticks + 1, "corners": boxes["corners"] + [21, 0] * 2}
    )
    _, rows = np.unique(np.column_stack([doubled["track_id"], doubled["time"]]), axis=0, return_index=True)
    return select_boxes(doubled | {"time": doubled["time"] * STILL_DURATION_S}, rows)


def load_pets_views(load: Loader, last_view: str = "pets-view-8") -> Boxes:
    return concatenate_boxes(*map(load, [f"pets-view-{number}" for number in (1, 5, 6, 7)]), load(last_view))


def load_market(load: Loader, source: str, is_shuffled: bool, label_stride: int = 1) -> Boxes:
    boxes = animate_stills(filter_boxes(load(source), lambda boxes: boxes["label"].astype(int) % label_stride == 0))
    return stage_boxes(shuffle_tracks(boxes) if is_shuffled else boxes)


def load_market_with_few_returns(load: Loader) -> Boxes:
    """Keeps every twelfth track of the training split, so that most people are seen once."""
    boxes = filter_boxes(load("market-train"), lambda boxes: boxes["track_id"] % 12 == 0)
    return stage_boxes(shuffle_tracks(animate_stills(boxes)))


def load_ward(load: Loader, is_test: bool, is_degraded: bool = False) -> Boxes:
    boxes = load("ward")
    if is_degraded:
        boxes = concatenate_boxes(filter_boxes(boxes, lambda boxes: boxes["camera"] != "3"), load("ward-3-degraded"))
    return stage_boxes(shuffle_tracks(filter_boxes(boxes, lambda boxes: (boxes["label"].astype(int) > 35) == is_test)))


def load_wildtrack_residents(load: Loader, first_rank: int) -> Boxes:
    """Keeps ten of the people with the most tracks in the first half, as a site of few people and many returns."""
    boxes = filter_boxes(load("wildtrack"), lambda boxes: boxes["time"] < 100)
    counts = Counter(
        label
        for label, _, _ in dict.fromkeys(zip(*(boxes[name] for name in ("label", "camera", "track_id")), strict=True))
    )
    labels = [label for label, _ in counts.most_common()[first_rank::3][:10]]
    return filter_boxes(boxes, lambda boxes: np.isin(boxes["label"], labels))


def load_pets_at_night(load: Loader) -> Boxes:
    night = load("pets-bytetrack-night")
    return concatenate_boxes(filter_boxes(load("pets-bytetrack"), lambda day: day["time"] < night["time"].min()), night)


SETS: dict[str, Callable[[Loader], Boxes]] = {
    "pets": lambda load: load("pets-tracks"),
    "pets-five-views": load_pets_views,
    "pets-degraded-view": partial(load_pets_views, last_view="pets-view-8-degraded"),
    "pets-bytetrack": lambda load: load("pets-bytetrack"),
    "pets-ocsort": lambda load: load("pets-ocsort"),
    "pets-bytetrack-night": load_pets_at_night,
    "pets-1-fps": lambda load: filter_boxes(
        load("pets-tracks"), lambda boxes: (boxes["time"] * PETS_FPS).round() % PETS_FPS == 0
    ),
    "wildtrack": lambda load: load("wildtrack"),
    "market": partial(load_market, source="market-test", is_shuffled=False),
    "market-shuffled": partial(load_market, source="market-test", is_shuffled=True),
    "ward": partial(load_ward, is_test=True),
    "one-by-one": lambda load: load("one-by-one"),
    "tune-wildtrack": lambda load: filter_boxes(load("wildtrack"), lambda boxes: boxes["time"] < 100),
    **{f"tune-residents-{rank}": partial(load_wildtrack_residents, first_rank=rank) for rank in range(3)},
    "tune-market": partial(load_market, source="market-train", is_shuffled=False),
    "tune-market-shuffled": partial(load_market, source="market-train", is_shuffled=True),
    "tune-market-small": partial(load_market, source="market-train", is_shuffled=True, label_stride=8),
    "tune-market-few-returns": load_market_with_few_returns,
    "tune-ward": partial(load_ward, is_test=False),
    "tune-ward-degraded": partial(load_ward, is_test=False, is_degraded=True),
}


def evaluate_set(name: str, embedder: Embedder, load: Loader) -> str:
    """Returns the table row of a set."""
    boxes = SETS[name](load)
    boxes = select_boxes(boxes, np.argsort(boxes["time"], kind="stable"))
    has_detector = (boxes["label"] == NO_PERSON).any()
    missed_count = PETS_BOX_COUNT - int((boxes["label"] != NO_PERSON).sum()) if has_detector else 0
    *all_ids, crop_count = run_recognizer(embedder, boxes)
    live, final, peer = (score_box_ids(boxes, ids, missed_count) for ids in (*all_ids, run_fixed_threshold_peer(boxes)))
    cells = [f"{scores.idf1:.1f}, {scores.ids}, {scores.wrong:.1f}%" for scores in (live, final, peer)]
    return f"| {name} | {final.people} | {' | '.join(cells)} | {crop_count / len(boxes['time']):.0%} |"


def run_recognition_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "data", "cache", "--pets-video", "--pets-views", "--wildtrack-crops", "--market":
        parser.add_argument(name, type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=[name for name in SETS if "tune-" not in name])
    arguments = parser.parse_args()
    paths = DataPaths(*(getattr(arguments, name) for name in DataPaths._fields))
    print("| Set | People | Live: IDF1, ids, wrong | Final | Fixed threshold | Boxes embedded |\n" + "|---" * 6 + "|")
    with Embedder(arguments.model) as embedder:
        load = partial(load_box_features, embedder=embedder, paths=paths, cache_directory=arguments.cache)
        for name in arguments.sets:
            print(evaluate_set(name, embedder, load), flush=True)


if __name__ == "__main__":
    run_recognition_benchmark()
