"""Compares the visits that `recognize` stores for five views of PETS 2009 S2.L1 with the labeled tracks.

Usage: python benchmarks/visit_accuracy.py FRAMES LABELS OUTPUT

FRAMES holds the directories View_00N, and LABELS their track files and people.csv, which is model-labeled. OUTPUT is a
new directory for the gallery and the report. A person's true time in view is the duration of the frames in which any
view has a box of them.
"""

import csv
import sys
from collections import Counter, defaultdict
from pathlib import Path

from edgereid import Gallery, recognize

FPS, START_TIME = 7, "2026-05-17T12:34:00"


def read_csv_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def compare_visits_with_labels(frames: Path, labels: Path, output: Path) -> None:
    output.mkdir()
    recognize(
        recordings=[(frames / tracks.stem, tracks) for tracks in sorted(labels.glob("View_*.txt"))],
        output=output / "people.csv",
        gallery=output / "people.db",
        report=output / "report.html",
        keep_crops=True,
        start=START_TIME,
        fps=FPS,
    )
    people = {(row["view"], row["track"]): row["person"] for row in read_csv_rows(labels / "people.csv")}
    true_frames, box_counts = defaultdict(set), defaultdict[str, Counter[str]](Counter)
    for row in read_csv_rows(output / "people.csv"):
        person = people[row["camera"], row["track"]]
        true_frames[person].add(row["frame"])
        if row["final_id"]:
            box_counts[person][row["final_id"]] += 1
    with Gallery(output / "people.db") as gallery:
        visits = gallery.list_visits()
    print(
        f"{len({visit.person_id for visit in visits})} people counted, of {len(true_frames)}, in {len(visits)} visits"
    )
    print("| Person | Main id | True seconds | Reported seconds | Error |\n|---|---|---|---|---|")
    for person, frame_numbers in sorted(true_frames.items()):
        identity_id = int(max(box_counts[person], key=box_counts[person].__getitem__, default=0))
        seconds = covered_until = 0.0
        for visit in visits:
            if visit.person_id == identity_id and visit.end > covered_until:
                seconds += visit.end - max(visit.start, covered_until)
                covered_until = visit.end
        expected = len(frame_numbers) / FPS
        print(f"| {person} | {identity_id} | {expected:.1f} | {seconds:.1f} | {seconds / expected - 1:+.0%} |")


if __name__ == "__main__":
    compare_visits_with_labels(*map(Path, sys.argv[1:]))
