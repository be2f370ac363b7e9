"""Times visit queries and the report with a million stored visits, and their effect on a running recognizer.

Usage: python benchmarks/visit_queries.py MODEL [--days N] [--postgres]

The visits are synthetic: 10,000 people a day, none of whom has expired. They are inserted in bulk.
"""

import argparse
import logging
import logging.handlers
import multiprocessing
import random
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from datetime import date, datetime, timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

from week import iter_timed_camera_updates

from edgereid import Embedder, Gallery, Recognizer
from edgereid.reports.visit_report import write_visit_report
from edgereid_runtime.gallery.storage.factory import create_gallery
from edgereid_runtime.gallery.storage.schema import build_insert_or_upsert_sql
from edgereid_runtime.gallery.storage.visit_schema import TRACKLET_COLUMNS, VISIT_COLUMNS
from edgereid_runtime.gallery.visits import VisitRow

FIRST_DATE, PEOPLE_PER_DAY = date(2026, 5, 1), 10_000
ROUTES = (("door", "aisle", "till", "door"), ("door", "cafe", "door"), ("door", "aisle", "door"))
UPDATE_INTERVAL_S = 0.1


def generate_visits(day: int) -> Iterator[VisitRow]:
    rng = random.Random(day)
    midnight = datetime.combine(FIRST_DATE + timedelta(days=day), datetime.min.time()).timestamp()
    utc_offset = time.localtime(midnight).tm_gmtoff
    for index, hour in enumerate(sorted(rng.triangular(8, 20, 13) for _ in range(PEOPLE_PER_DAY))):
        start = midnight + 3600 * hour
        for camera in ROUTES[index % len(ROUTES)]:
            end = start + rng.lognormvariate(2 if camera == "door" else 4.5, 0.9)
            yield VisitRow(1 + day * PEOPLE_PER_DAY + index, camera, start, end, utc_offset)
            start = end + rng.uniform(6, 30)


def create_filled_gallery(location: str, space: str, day_count: int) -> None:
    with create_gallery(location, space) as writer:
        writer.next_identity_id = 1 + day_count * PEOPLE_PER_DAY
        insert_person = "INSERT INTO people (id, enrolled, cameras) VALUES (?, 0, '[]')"
        writer.sql.executemany(insert_person, ([identity_id] for identity_id in range(1, writer.next_identity_id)))
        for day in range(day_count):
            writer.sql.executemany(build_insert_or_upsert_sql("visits", VISIT_COLUMNS), generate_visits(day))
            writer.sql.execute(
                f"""INSERT INTO tracklets ({TRACKLET_COLUMNS}) SELECT {day * 10**6} + row_number() OVER (),
                {VISIT_COLUMNS}, NULL FROM visits WHERE person > {day * PEOPLE_PER_DAY}"""
            )


def run_recognizer(model: Path, location: str, connection: Connection) -> None:
    """Updates a camera until it receives None. It answers any other message with its statistics since the last one."""
    logging.getLogger("edgereid").addHandler(handler := logging.handlers.BufferingHandler(10**6))
    with Embedder(model, threads=1) as embedder, Recognizer(embedder, location) as recognizer:
        durations = []
        for _, seconds, _ in iter_timed_camera_updates(recognizer):
            durations.append(1000 * seconds)
            if connection.poll(UPDATE_INTERVAL_S):
                if connection.recv() is None:
                    return
                outage_count = sum("changes are queued" in record.getMessage() for record in handler.buffer)
                connection.send(f"{len(durations)} updates, slowest {max(durations):.0f} ms, {outage_count} outages")
                durations.clear()
                handler.flush()


def print_timing(title: str, operation: Callable[[], object], repeat_count: int) -> None:
    wall_times, cpu_times = [], []
    for _ in range(repeat_count):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        operation()
        wall_times.append(1000 * (time.perf_counter() - wall_start))
        cpu_times.append(1000 * (time.process_time() - cpu_start))
    print(f"| {title} | {median(wall_times):,.1f} ms, of which client CPU {median(cpu_times):,.1f} ms |", flush=True)


def measure_queries(model: Path, location: str, day_count: int, page: Path) -> None:
    day = FIRST_DATE + timedelta(days=day_count // 2)
    since = datetime(day.year, day.month, day.day, 13)
    until, rng = since + timedelta(hours=1), random.Random(0)
    with Gallery(location) as gallery:
        print_timing("One person", lambda: gallery.list_visits(rng.randint(1, day_count * PEOPLE_PER_DAY)), 21)
        title = f"The busiest hour, {len(gallery.list_visits(since=since, until=until)):,} visits"
        print_timing(title, lambda: gallery.list_visits(since=since, until=until), 21)
        print_timing("The report of one day", lambda: write_visit_report(page, gallery, day, day), 3)
        print(f"| Its size | {page.stat().st_size / 1e6:.1f} MB |")

        context = multiprocessing.get_context("spawn")
        connection, child_connection = context.Pipe()
        (process := context.Process(target=run_recognizer, args=(model, location, child_connection))).start()
        child_connection.close()
        workloads: dict[str, Callable[[], object]] = {
            "at its start": lambda: time.sleep(10),
            "without queries": lambda: time.sleep(20),
            "during a report": lambda: write_visit_report(page, gallery, day, day),
            "during a list of all visits": lambda: print(f"| All visits | {len(gallery.list_visits()):,} |"),
        }
        for title, workload in workloads.items():
            workload()
            connection.send(title)
            print(f"| Recognizer, {title} | {connection.recv()} |", flush=True)
        connection.send(None)
        process.join()


def run_visit_benchmarks() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--postgres", action="store_true", help="use a temporary local server instead of a file")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        location = str(directory / "people.db")
        if arguments.postgres:
            support = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "support" / "postgres.py"))
            location = stack.enter_context(closing(support["LocalServer"]())).url()
        with Embedder(arguments.model) as embedder:
            create_filled_gallery(location, embedder.manifest.space, arguments.days)
        print("| Measure | Result |\n|---|---|")
        measure_queries(arguments.model, location, arguments.days, directory / "report.html")


if __name__ == "__main__":
    run_visit_benchmarks()
