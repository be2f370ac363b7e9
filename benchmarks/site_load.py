"""Records a real recognizer's mutations, and replays them at the real rate from many sync clients to one server.

Each simulated device is a process with a real sync client, and its own ids and camera names. It runs no model.
"""

import logging
import multiprocessing
import os
import pickle
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import replays

from edgereid import Embedder, Gallery, Recognizer
from edgereid_runtime.gallery.gallery import open_sync_client
from edgereid_runtime.gallery.repository import GalleryRepository
from edgereid_runtime.gallery.storage.schema import StoredIdentity
from edgereid_runtime.gallery.sync.client import SyncClient
from edgereid_runtime.gallery.sync.mutations import CreateIdentity, Mutation, PutVisit
from edgereid_runtime.gallery.sync.write_queue import Batch, WriteQueue
from edgereid_runtime.system.timing import Stopwatch

FPS, TEMPLATES_PER_IDENTITY = 10, 8
# The end of each phase, in seconds. The devices start at even intervals during the first.
RAMP_END_S, STEADY_END_S, PROPAGATION_END_S, OUTAGE_END_S, STREAM_END_S = 10, 50, 60, 72, 100

Stream = list[list[list[Mutation]]]  # for each frame, the arguments of its `enqueue_mutations` calls


class DeviceResult(NamedTuple):
    commits: list[tuple[float, float, bool]]  # each call's time, its commit lag, and whether it creates an identity
    snapshot_count: int
    received: dict[int, int]  # the digest of each identity that `poll_changes` has reported and not deleted


def record_stream(embedder: Embedder, market: Path, camera_count: int) -> Stream:
    """Runs one recognizer on `camera_count` cameras, each of which shows an eighth of Market-1501's test visits."""
    visits, start_time = replays.read_market_visits(market / "bounding_box_test"), time.time()
    cameras = [replays.render_visits_to_frames(visits[index::8], 0) for index in range(camera_count)]
    stream: Stream = [[]]
    enqueue_mutations = SyncClient.enqueue_mutations

    def record_mutations(client: SyncClient, mutations: Sequence[Mutation]) -> None:
        stream[-1].append(list(mutations))
        enqueue_mutations(client, mutations)

    with mock.patch.object(SyncClient, "enqueue_mutations", record_mutations), Recognizer(embedder) as recognizer:
        for _ in range(STREAM_END_S * FPS):
            for index, frame in enumerate(map(next, cameras)):
                recognizer.camera(str(index)).update(
                    frame.pixels, frame.boxes, frame.track_ids, color="rgb", time=start_time + frame.time
                )
            stream.append([])
    return stream[:-1]


def load_or_record_stream(embedder: Embedder, market: Path, camera_count: int, path: Path) -> Stream:
    if not path.exists():
        path.write_bytes(pickle.dumps(record_stream(embedder, market, camera_count)))
    stream: Stream = pickle.loads(path.read_bytes())
    return stream


def translate_mutation(mutation: Any, device: int, ids: dict[int, int | None]) -> Any:
    """Returns a recorded mutation with the device's own identity ids, camera names and tracklet keys."""
    fields = mutation._asdict()
    for name in fields.keys() & {"identity_id", "target_id"}:
        fields[name] = ids[fields[name]]
    if "camera" in fields:
        fields["camera"] = f"{device}/{mutation.camera}"
    if template := fields.get("template"):
        fields["template"] = template._replace(camera=f"{device}/{template.camera}")
    elif type(mutation).__name__.endswith("Visit"):
        fields["key"] ^= device << 48
    return type(mutation)(**fields)


def iter_translated_frames(
    stream: Stream, device: int, allocate_id: Callable[[], int | None]
) -> Iterator[list[list[Mutation]]]:
    ids: dict[int, int | None] = defaultdict(allocate_id)
    for calls in stream:
        yield [[translate_mutation(mutation, device, ids) for mutation in call] for call in calls]


def compute_digest(identity: StoredIdentity) -> int:
    return hash((identity.name, identity.last_seen, identity.merged_ids, *(view.key for view in identity.views)))


def run_device(url: str, stream: Stream, device: int, pipe: Connection, log_path: Path) -> None:
    """Replays `stream` from the start time that `pipe` sends, and logs each new id whose commit is acknowledged."""
    os.setsid()  # Linux shares CPU time among sessions, and each of the server's processes has its own
    logging.getLogger("edgereid").setLevel(logging.ERROR)
    calls: list[tuple[float, bool]] = []
    commits: list[tuple[int, float]] = []
    received: dict[int, int] = {}
    snapshot_count, remove_batch = 0, WriteQueue.remove_batch

    def record_commit(queue: WriteQueue, batch: Batch) -> None:
        commits.append((batch.sequence, time.monotonic()))
        print(*(item.identity_id for item in batch.mutations.values() if isinstance(item, CreateIdentity)), file=log)
        remove_batch(queue, batch)

    def poll_changes() -> None:
        nonlocal snapshot_count
        if changes := client.poll_changes():
            snapshot_count += changes.is_snapshot
            for identity_id in list(received) if changes.is_snapshot else changes.deleted_ids:
                received.pop(identity_id, None)
            received.update((identity.id, compute_digest(identity)) for identity in changes.people)

    with (
        mock.patch.object(WriteQueue, "remove_batch", record_commit),
        closing(GalleryRepository(url)) as repository,
        closing(SyncClient(repository.store)) as client,
        log_path.open("w", buffering=1) as log,
    ):
        poll_changes()
        pipe.send("ready")
        start_time = pipe.recv()
        for index, frame in enumerate(iter_translated_frames(stream, device, client.allocate_id)):
            time.sleep(max(0, start_time + index / FPS - time.monotonic()))
            poll_changes()
            for mutations in frame:
                creates_identity = any(isinstance(mutation, CreateIdentity) for mutation in mutations)
                calls.append((start_time + index / FPS, creates_identity))  # the due time, so that lateness is lag
                client.enqueue_mutations(mutations)
        while not commits or commits[-1][0] < len(calls):
            client.flush()
            time.sleep(0.1)
        pipe.send("committed")
        pipe.recv()
        client.fetch_changes(repository.store)
        poll_changes()
    lags = [
        (call_time, commits[bisect_left(commits, (sequence, 0))][1] - call_time, creates_identity)
        for sequence, (call_time, creates_identity) in enumerate(calls, 1)
    ]
    pipe.send(DeviceResult(lags, snapshot_count, received))


def populate_server_gallery(server: Any, database: str, embedder: Embedder, identity_count: int) -> None:
    """Stores identities with the ids from 1 on, each with 8 templates of random bytes and 8 visits in the last day."""
    Gallery(server.url(database), embedder).close()
    now, vector = time.time(), np.random.default_rng(0).bytes(4 * embedder.manifest.embedding_width)
    last_index = (identity_count + 1) * TEMPLATES_PER_IDENTITY - 1
    server.execute(
        f"""SET search_path = edgereid;
        INSERT INTO people SELECT id, NULL, 0, {now}, {now}, '["preloaded"]', 86400, 0, {now + 86400}
            FROM generate_series(1, {identity_count}) id;
        INSERT INTO views SELECT id, id / {TEMPLATES_PER_IDENTITY}, id, 'preloaded', 'day', 1, '', NULL, NULL,
            decode('{vector.hex()}', 'hex') FROM generate_series({TEMPLATES_PER_IDENTITY}, {last_index}) id;
        INSERT INTO visits SELECT person, camera, start, start + 5, 0, 1
            FROM (SELECT *, {now} - 10000 * (1 + id % {TEMPLATES_PER_IDENTITY}) - person % 5000 AS start FROM views) v;
        INSERT INTO tracklets SELECT row_number() OVER (), *, NULL FROM visits;
        UPDATE gallery SET next_person = {identity_count + 1}, next_view = {last_index + 1};
        ANALYZE""",
        database,
    )


def summarize_by_device(
    gallery: Gallery, since: float | None = None
) -> tuple[dict[str, list[str]], list[StoredIdentity]]:
    """Returns each device's templates and visits, without its ids and camera prefix, and all identities."""
    with closing(open_sync_client(gallery)) as client:
        snapshot = client.poll_changes()
    assert snapshot
    visits, summaries = defaultdict(list), defaultdict(list)
    for visit in gallery.list_visits(since=since):
        visits[visit.person_id].append((visit.camera.partition("/")[2], visit.start, visit.end))
    for person in (person for person in snapshot.people if person.cameras != ("preloaded",)):
        templates = sorted((view.key, hash(view.vector), view.weight) for view in person.views)
        summary = person.first_seen, person.last_seen, len(person.merged_ids), templates, sorted(visits[person.id])
        summaries[person.cameras[0].partition("/")[0]].append(repr(summary))
    return {device: sorted(people) for device, people in summaries.items()}, snapshot.people


def compute_expected_summary(embedder: Embedder, stream: Stream) -> list[str]:
    """Replays `stream` alone into an in-memory gallery."""
    with Gallery(None, embedder) as gallery:
        client = open_sync_client(gallery)
        for frame in iter_translated_frames(stream, 0, count(1).__next__):
            for mutations in frame:
                client.enqueue_mutations(mutations)
        client.flush()
        return summarize_by_device(gallery)[0]["0"]


def measure_propagation_delays(gallery: Gallery, client: SyncClient, end_time: float) -> list[float]:
    """Returns the seconds from each `rename` until `client`, which belongs to another connection, receives it."""
    delays: list[float] = []
    while time.monotonic() < end_time:
        name = f"name {len(delays)}"
        with Stopwatch() as stopwatch:
            gallery.rename(1, name)
            while not ((changes := client.poll_changes()) and any(person.name == name for person in changes.people)):
                time.sleep(0.01)
        delays.append(stopwatch.seconds)
        time.sleep(np.random.default_rng(len(delays)).uniform(0.1, 0.5))
    return delays


def sum_cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    cpu_seconds = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            cpu_seconds += sum(process.cpu_times()[:4])
    return cpu_seconds


def read_counters(server: Any, devices: Sequence[psutil.Process]) -> Any:
    """Returns the time, the count of write transactions, and the CPU seconds of the server and of the devices."""
    [(transaction_count,)] = server.execute("SELECT txid_current()")
    return np.array([time.monotonic(), transaction_count, *map(sum_cpu_seconds, (server.list_processes(), devices))])


def format_quantiles(seconds: Sequence[float]) -> str:
    return ", ".join(f"{value:.2f} s" for value in np.quantile(seconds, [0.5, 0.99]))


def report_server_load(
    embedder: Embedder, server: Any, stream: Stream, device_count: int, template_count: int, directory: Path
) -> None:
    """Prints the server's load in the steady state, then kills a device and the server, and checks for losses."""
    server.execute(f"ALTER SYSTEM SET max_connections = {max(100, 2 * device_count + 20)}")
    server.kill()
    server.start()
    url = server.url(database := server.create_database())
    populate_server_gallery(server, database, embedder, identity_count := template_count // TEMPLATES_PER_IDENTITY)
    context, devices, pipes = multiprocessing.get_context("fork"), [], []
    for device in range(device_count):
        pipe, device_pipe = context.Pipe()
        arguments = url, stream, device, device_pipe, directory / f"{device}.log"
        devices.append(context.Process(target=run_device, args=arguments, daemon=True))
        devices[-1].start()
        device_pipe.close()
        pipes.append(pipe)
    for pipe in pipes:
        pipe.recv()
    processes = [psutil.Process(device.pid) for device in devices]

    def sleep_until(seconds: float) -> None:
        time.sleep(max(0, start_time + seconds - time.monotonic()))

    with Gallery(url, embedder) as gallery, Gallery(url, embedder) as observer:
        gallery.rename(1, "observed")
        (client := open_sync_client(observer)).poll_changes()
        # As on a site that has run for longer than its TTL, identities expire at the rate at which they are created.
        mutations = [mutation for frame in stream for call in frame for mutation in call]
        creation_rate = device_count * sum(isinstance(item, CreateIdentity) for item in mutations) / STREAM_END_S
        expiry = f"{time.time() + RAMP_END_S} + id / {creation_rate}"
        last_id = min(creation_rate * (OUTAGE_END_S - RAMP_END_S), identity_count)
        server.execute(f"UPDATE edgereid.people SET expires = {expiry} WHERE id BETWEEN 2 AND {last_id}", database)
        start_time = time.monotonic()
        for device, pipe in enumerate(pipes):
            pipe.send(start_time + RAMP_END_S * device / device_count)
        sleep_until(RAMP_END_S)
        counters = read_counters(server, processes)
        sleep_until(STEADY_END_S)
        seconds, transaction_count, server_cpu_s, device_cpu_s = read_counters(server, processes) - counters
        print(f"| Mutations per second | {device_count * len(mutations) / STREAM_END_S:.0f} |")
        print(f"| Identities created, and expired, per second | {creation_rate:.0f} |")
        print(f"| Write transactions per second | {transaction_count / seconds:.0f} |")
        print(f"| Server CPU | {server_cpu_s / seconds:.1%} of a core |")
        print(f"| Sync client CPU, per device | {device_cpu_s / seconds / device_count:.1%} of a core |", flush=True)
        delays = measure_propagation_delays(gallery, client, start_time + PROPAGATION_END_S)
        print(f"| Propagation of a rename: median, p99 | {format_quantiles(delays)} |", flush=True)
        devices[0].kill()
        server.kill()
        sleep_until(OUTAGE_END_S)
        server.start()
        restart_s = time.monotonic() - start_time
        for pipe in pipes[1:]:
            pipe.recv()
        for pipe in pipes[1:]:
            pipe.send("finish")
        results: list[DeviceResult] = [pipe.recv() for pipe in pipes[1:]]
        first_time = next(mutation.start for mutation in mutations if isinstance(mutation, PutVisit))
        summaries, people = summarize_by_device(gallery, since=first_time - 60)

    times, lags, is_create = np.array([commit for result in results for commit in result.commits]).T
    times -= start_time
    is_steady = (times > RAMP_END_S) & (times < STEADY_END_S)
    print(f"| Commit lag of a new id: median, p99 | {format_quantiles(lags[is_steady & (is_create == 1)])} |")
    print(f"| Commit lag of other changes: median, p99 | {format_quantiles(lags[is_steady & (is_create == 0)])} |")
    recovery_s = (times + lags)[times < restart_s].max() - restart_s
    print(f"| From the restart until the outage's changes are committed | {recovery_s:.1f} s |")
    stored_ids = {identity_id for person in people for identity_id in (person.id, *person.merged_ids)}
    committed_ids = {int(word) for path in directory.glob("*.log") for word in path.read_text().split()}
    print(f"| Committed ids lost | {len(committed_ids - stored_ids)} of {len(committed_ids)} |")
    expected = compute_expected_summary(embedder, stream)
    differing_count = sum(summaries[str(device)] != expected for device in range(1, device_count))
    print(f"| Devices whose templates or visits differ from a serial replay | {differing_count} of {len(results)} |")
    stored, stale_count = {person.id: compute_digest(person) for person in people}, 0
    for device, result in enumerate(results, 1):
        own_ids = {person.id for person in people if person.cameras[0].startswith(f"{device}/")}
        stale_count += len({identity_id for identity_id, _ in stored.items() ^ result.received.items()} - own_ids)
    print(f"| Changes that a device missed | {stale_count} |")
    print(f"| Full reloads | {sum(result.snapshot_count - 1 for result in results)} |")
