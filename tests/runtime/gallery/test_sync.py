"""Tests the consistency and outage guarantees of `SyncClient`."""

import os
import random
import shutil
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.galleries import build_identity_mutations, create_identity, simulate_full_disk, wait_until

from edgereid import EdgeReidError
from edgereid_runtime.gallery.gallery import open_sync_client
from edgereid_runtime.gallery.repository import GalleryRepository
from edgereid_runtime.gallery.storage.schema import Template
from edgereid_runtime.gallery.sync.change_buffer import ChangeSet
from edgereid_runtime.gallery.sync.mutations import (
    DeleteTemplate,
    ExpireIdentity,
    MergeIdentities,
    PutCameraStatistics,
    PutTemplate,
    UpdateLastSeen,
)
from edgereid_runtime.gallery.sync.worker import SyncWorker

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks and limits")


@pytest.fixture(autouse=True)
def extend_offline_timeout(monkeypatch):
    """Keeps a loaded machine from setting a client offline, after which `flush` returns before the commit."""
    monkeypatch.setattr("edgereid_runtime.gallery.sync.worker._OFFLINE_TIMEOUT_S", 30)


@pytest.fixture
def run_sync_cycle(monkeypatch):
    """Disables the worker threads, and returns a function that runs one client's cycle on the calling thread."""
    workers = []
    monkeypatch.setattr(SyncWorker, "_run_sync_loop", lambda worker: workers.append(worker))

    def run(client):
        assert client._worker._run_sync_cycle(), client._worker.last_error

    yield run
    for worker in workers:
        worker._store.close()


def open_client_and_poll_snapshot(gallery):
    """Returns a client whose initial snapshot has been polled."""
    client = open_sync_client(gallery)
    assert client.poll_changes().is_snapshot
    return client


def get_template_keys_by_id(people):
    return {person.id: {template.key for template in person.views} for person in people}


def test_mutations_reach_next_client_and_are_not_echoed_to_writer(gallery, vectors):
    client = open_client_and_poll_snapshot(gallery)
    assert [create_identity(client, vectors[n], lifetime=500) for n in range(4)] == [1, 2, 3, 4]
    template = Template(2, vectors[9].tobytes(), "yard", "infrared", 3.5, (3, 4))
    client.enqueue_mutations(
        [
            PutTemplate(2, template),
            MergeIdentities(2, 1),
            UpdateLastSeen(2, "yard", 7, 8, 600),
            DeleteTemplate(2, 1),
            PutCameraStatistics("yard", b"\0x"),
        ]
    )
    client.enqueue_mutations([ExpireIdentity(3, 101), ExpireIdentity(4, 200)])
    gallery.add("someone else", vectors[5])
    assert [person.name for person in client.poll_changes().people] == ["someone else"]
    assert client.poll_changes() is None
    gallery.remove("someone else")
    expected = 1, None, 7, 101, ("door", "yard"), (template,), (2,), 600, pytest.approx(570, abs=30)
    assert open_sync_client(gallery).poll_changes() == ChangeSet(True, [expected], [], {"yard": b"\0x"})


def test_put_template_replaces_same_key_and_keeps_crops(location, open_gallery, vectors):
    client = open_client_and_poll_snapshot(gallery := open_gallery(location, keep_crops=True))
    gallery.rename(identity_id := create_identity(client, vectors[0], crops=(b"jpeg",)), "ann")
    assert gallery.search(vectors[0], threshold=0.9) != [[]]
    client.enqueue_mutations([PutTemplate(identity_id, Template(identity_id, vectors[1].tobytes(), "door"))])
    assert [len(matches) for matches in gallery.search(vectors[:2], threshold=0.9)] == [0, 1]
    with closing(GalleryRepository(location)) as repository, repository.read_transaction() as reader:
        assert reader.load_crops(identity_id, 9) == [b"jpeg"]


def test_ids_are_consecutive_after_close_and_unique_across_clients(gallery):
    with closing(open_sync_client(gallery)) as client:
        assert [client.allocate_id() for _ in range(200)] == list(range(1, 201))
    first, second = open_sync_client(gallery), open_sync_client(gallery)
    ids = [client.allocate_id() for _ in range(150) for client in (first, second)]
    first.close()
    third = open_sync_client(gallery)
    ids += [client.allocate_id() for _ in range(150) for client in (second, third)]
    assert (min(ids), len(set(ids))) == (201, 600)


def test_rename_merge_removal_and_expiry_reach_other_client(gallery, location, open_gallery, vectors):
    client, other = open_client_and_poll_snapshot(gallery), open_client_and_poll_snapshot(open_gallery(location))
    first, second = create_identity(client, vectors[0]), create_identity(client, vectors[1])
    gallery.merge(first, second)
    gallery.rename(first, "ann")
    cache, deleted_ids = {}, set()

    def poll_other_client():
        if changes := other.poll_changes():
            cache.update({person.id: (person.name, person.merged_ids) for person in changes.people})
            deleted_ids.update(changes.deleted_ids)
        return {id_: state for id_, state in cache.items() if id_ not in deleted_ids}

    wait_until(lambda: poll_other_client() == {second: ("ann", (first,))})
    gallery.remove("ann")
    short_lived_id = create_identity(client, vectors[2], lifetime=0.3)
    wait_until(lambda: not poll_other_client() and short_lived_id in deleted_ids)
    wait_until(lambda: (changes := client.poll_changes()) and short_lived_id in changes.deleted_ids)


def test_sqlite_change_by_other_connection_is_returned_by_next_poll(path, open_gallery, vectors):
    client, other = open_client_and_poll_snapshot(open_gallery(path)), open_gallery(path)
    other.add("0", vectors[0])
    for number in range(1, 40):
        other.rename(str(number - 1), str(number))
        assert [person.name for person in client.poll_changes().people] == [str(number)]
        assert client.poll_changes() is None


def test_rejected_mutation_makes_client_reload_stored_state(gallery, vectors):
    client = open_client_and_poll_snapshot(gallery)
    ann, bea, deleted_id, recent_id = (create_identity(client, vectors[n]) for n in range(4))
    gallery.rename(ann, "ann")
    gallery.rename(bea, "bea")
    gallery.remove(deleted_id)
    client.poll_changes()
    client.enqueue_mutations(
        [
            MergeIdentities(ann, bea),
            *build_identity_mutations(deleted_id, vectors[2])[1:],
            ExpireIdentity(recent_id, 100.5),
            ExpireIdentity(ann, 999),
        ]
    )
    changes = wait_until(client.poll_changes)
    assert ([person.id for person in changes.people], changes.deleted_ids) == ([ann, bea, recent_id], [deleted_id])
    assert [person.id for person in gallery.people()] == [ann, bea, recent_id]


@pytest.mark.parametrize("is_opposite", [False, True])
def test_concurrent_merges_converge_to_one_id(gallery, location, open_gallery, vectors, is_opposite):
    clients = open_client_and_poll_snapshot(gallery), open_client_and_poll_snapshot(other := open_gallery(location))
    first, second = (create_identity(client, vector) for client, vector in zip(clients, vectors, strict=False))
    clients[0].enqueue_mutations([MergeIdentities(first, second)])
    clients[1].enqueue_mutations([MergeIdentities(second, first) if is_opposite else MergeIdentities(first, second)])
    other.people()
    (person,) = gallery.people()
    assert (person.vectors, gallery.resolve(first), gallery.resolve(second)) == (2, person.id, person.id)
    for client, assumed_id in zip(clients, (second, first if is_opposite else second), strict=True):
        if assumed_id != person.id:
            changes = wait_until(
                lambda client=client, merged_id=assumed_id: (
                    (changes := client.poll_changes()) and merged_id in changes.deleted_ids and changes
                )
            )
            assert [(stored.id, stored.merged_ids) for stored in changes.people] == [(person.id, (assumed_id,))]


@pytest.mark.parametrize(
    ("last_mutation", "expected_people"),
    [(MergeIdentities(2, 4), [(4, (1, 2, 3))]), (ExpireIdentity(2, 999), [])],
    ids=["merge", "expire"],
)
def test_identity_deleted_through_alias_is_reported_to_writer(
    gallery, vectors, run_sync_cycle, last_mutation, expected_people
):
    client, other = open_client_and_poll_snapshot(gallery), open_client_and_poll_snapshot(gallery)
    for vector in vectors[:4]:
        client.enqueue_mutations(build_identity_mutations(client.allocate_id(), vector))
    run_sync_cycle(client)
    other.enqueue_mutations([MergeIdentities(1, 2)])
    run_sync_cycle(other)
    # The first mutation resolves 1 to 2, and merges that into 3. So the second resolves 2 to 3, and deletes that.
    client.enqueue_mutations([MergeIdentities(1, 3), last_mutation])
    run_sync_cycle(client)
    changes = client.poll_changes()
    assert [(person.id, person.merged_ids) for person in changes.people] == expected_people
    assert changes.deleted_ids == [1, 2, 3]


@pytest.mark.parametrize("seed", range(20))
def test_clients_converge_under_seeded_schedule(open_gallery, vectors, run_sync_cycle, seed):
    gallery, rng = open_gallery(None), random.Random(seed)
    caches = {open_client_and_poll_snapshot(gallery): {} for _ in range(3)}

    def poll_state(client):
        if changes := client.poll_changes():
            for id_ in changes.deleted_ids:
                caches[client].pop(id_, None)
            caches[client].update(get_template_keys_by_id(changes.people))
        return caches[client]

    for step in range(120):
        cache = caches[client := rng.choice(list(caches))]
        [action] = rng.choices(["sync", "fetch", "poll", "merge", "expire", "put"], [3, 1, 3, 8, 1, 1])
        if action == "sync":
            run_sync_cycle(client)
        elif action == "fetch":
            client.fetch_changes(client._poll_store)
        elif action == "poll":
            poll_state(client)
        elif len(cache) < 3:
            client.enqueue_mutations(build_identity_mutations(identity_id := client.allocate_id(), vectors[0]))
            cache[identity_id] = {identity_id}
        else:
            identity_id, target_id = rng.sample(sorted(cache), 2)
            if action == "merge":
                client.enqueue_mutations([MergeIdentities(identity_id, target_id)])
                cache[target_id] |= cache.pop(identity_id)
            elif action == "expire":  # it is rejected if `seen_until` is 0
                client.enqueue_mutations([ExpireIdentity(identity_id, seen_until=rng.choice([0, 999]))])
                del cache[identity_id]
            else:
                client.enqueue_mutations([PutTemplate(identity_id, Template(10**6 + step, vectors[1].tobytes()))])
                cache[identity_id].add(10**6 + step)
    for client in [*caches] * 3:
        run_sync_cycle(client)
    expected = get_template_keys_by_id(open_sync_client(gallery).poll_changes().people)
    assert [poll_state(client) for client in caches] == [expected] * 3


def test_concurrent_clients_read_their_own_writes_and_converge(location, open_gallery, vectors):
    def run_device(number):
        client, cache, written_keys, rng = open_sync_client(open_gallery(location)), {}, {}, random.Random(number)

        def poll_state():
            if changes := client.poll_changes():
                for id_ in list(cache) if changes.is_snapshot else changes.deleted_ids:
                    cache.pop(id_, None)
                for person in changes.people:
                    cache[person.id] = {template.key for template in person.views}
                    assert all(
                        written_keys.get(id_, set()) <= cache[person.id] for id_ in (person.id, *person.merged_ids)
                    )
            return cache

        for step in range(150):
            if len(poll_state()) < 3 or rng.random() < 0.1:
                client.enqueue_mutations(build_identity_mutations(identity_id := client.allocate_id(), vectors[0]))
                cache[identity_id] = {identity_id}
            elif rng.random() < 0.1:
                identity_id, target_id = rng.sample(sorted(cache), 2)
                client.enqueue_mutations([MergeIdentities(identity_id, target_id)])
                cache[target_id] |= cache.pop(identity_id)
            else:
                identity_id, key = rng.choice(sorted(cache)), 10**6 * (number + 1) + step
                client.enqueue_mutations([PutTemplate(identity_id, Template(key, vectors[1].tobytes(), "door"))])
                cache[identity_id].add(key)
                written_keys.setdefault(identity_id, set()).add(key)
            if step % 3 == 0:
                client.wait_until_durable()
        client.flush()
        assert not client.is_offline
        return poll_state

    with ThreadPoolExecutor(3) as pool:
        pollers = list(pool.map(run_device, range(3)))
    expected = get_template_keys_by_id(open_sync_client(open_gallery(location)).poll_changes().people)
    assert sum(map(len, expected.values())) > 350
    for poll_state in pollers:
        wait_until(lambda poll_state=poll_state: poll_state() == expected)


def test_enqueue_and_poll_do_not_block_on_locked_file(path, open_gallery, vectors):
    client = open_client_and_poll_snapshot(gallery := open_gallery(path))
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        client.enqueue_mutations(build_identity_mutations(client.allocate_id(), vectors[0]))
        assert client.poll_changes() is None
    assert len(gallery.people()) == 1


@linux_only
def test_full_disk_sets_client_offline_and_mutations_are_committed_later(path, open_gallery, vectors):
    gallery = open_gallery(path)
    gallery.add("ann", vectors[0])
    client = open_client_and_poll_snapshot(gallery)
    with simulate_full_disk():
        client.enqueue_mutations(build_identity_mutations(identity_id := client.allocate_id(), vectors[1]))
        client.wait_until_durable()
        assert client.is_offline
        late_client = open_sync_client(gallery)
        assert [person.name for person in late_client.poll_changes().people] == ["ann"] == list(gallery.names())
        assert late_client.allocate_id() is None
    wait_until(lambda: not client.is_offline)
    assert gallery.people()[-1].id == identity_id < wait_until(late_client.allocate_id)


@linux_only
def test_close_raises_if_queued_mutations_are_lost(path, open_gallery, vectors):
    client = open_client_and_poll_snapshot(open_gallery(path))
    with simulate_full_disk():
        client.enqueue_mutations(build_identity_mutations(client.allocate_id(), vectors[0]))
        with pytest.raises(EdgeReidError, match=r"Cannot use the gallery.*are lost"):
            client.close()


def test_restore_does_not_reuse_ids_that_another_client_reserved(path, open_gallery, vectors):
    first = open_client_and_poll_snapshot(open_gallery(path))
    backup = shutil.copyfile(path, path.with_name("backup.db"))
    with closing(open_client_and_poll_snapshot(open_gallery(path))) as second:
        used_id = create_identity(second, vectors[0])
    wait_until(first.poll_changes)
    create_identity(first, vectors[1])
    backup.replace(path)
    wait_until(lambda: (changes := first.poll_changes()) and changes.is_snapshot)
    assert first.allocate_id() > used_id


@pytest.mark.parametrize("polls_first", [False, True])
def test_stale_mutations_and_ids_are_discarded_when_file_is_replaced(path, open_gallery, vectors, polls_first):
    client = open_client_and_poll_snapshot(gallery := open_gallery(path))
    identity_id = create_identity(client, vectors[0])
    with open_gallery(other := path.with_name("other.db")) as replacement:
        replacement.add("ann", vectors[1])
        replacement.add("bea", vectors[2])
    os.replace(shutil.copyfile(other, path.with_name("copy.db")), path)  # noqa: PTH105
    if not polls_first:
        client.enqueue_mutations([PutTemplate(identity_id, Template(7, vectors[3].tobytes(), "door"))])
        client.wait_until_durable()
    changes = wait_until(client.poll_changes)
    assert (changes.is_snapshot, [person.name for person in changes.people]) == (True, ["ann", "bea"])
    assert create_identity(client, vectors[4]) > 2
    assert [person.vectors for person in gallery.people()] == [1, 1, 1]


@linux_only
def test_identity_reported_deleted_under_clock_skew_is_restored_after_clock_correction(
    clocks, path, open_gallery, vectors, run_sync_cycle
):
    client = open_client_and_poll_snapshot(open_gallery(path))
    client.enqueue_mutations(build_identity_mutations(identity_id := client.allocate_id(), vectors[0], lifetime=3600))
    run_sync_cycle(client)
    clocks.simulate_reboot(clocks.date + 10**8)  # not atomic, so no worker thread may run
    run_sync_cycle(client)
    assert client.poll_changes().deleted_ids == [identity_id]
    clocks.date -= 10**8
    run_sync_cycle(client)
    assert [person.id for person in client.poll_changes().people] == [identity_id]


@linux_only
def test_ttl_of_delayed_update_counts_from_enqueue_time(clocks, path, open_gallery, vectors, run_sync_cycle):
    client, other = (
        open_client_and_poll_snapshot(gallery := open_gallery(path)),
        open_client_and_poll_snapshot(open_gallery(path)),
    )
    _, refreshed_id = ids = client.allocate_id(), client.allocate_id()
    for identity_id in ids:
        client.enqueue_mutations(build_identity_mutations(identity_id, vectors[0], lifetime=100))
    run_sync_cycle(client)
    client.enqueue_mutations([UpdateLastSeen(identity_id, "door", 0, 0, 100) for identity_id in ids])
    clocks.advance_seconds(60)
    other.enqueue_mutations([UpdateLastSeen(refreshed_id, "yard", 60, 60, 100)])
    run_sync_cycle(other)
    run_sync_cycle(client)
    clocks.advance_seconds(50)
    assert [person.id for person in gallery.people()] == [refreshed_id]


@linux_only
def test_file_size_is_bounded_when_expiry_rate_equals_creation_rate(clocks, path, open_gallery, vectors, monkeypatch):
    monkeypatch.setattr("edgereid_runtime.gallery.storage.writer._MAX_CHANGE_LOG_ROWS", 500)
    client, sizes = open_client_and_poll_snapshot(open_gallery(path)), []
    for _ in range(60):
        # The purge happens with or before the first write. Keeping that write small makes the peak size deterministic.
        for part in (vectors[:1], vectors[1:20]):
            client.enqueue_mutations(
                [
                    mutation
                    for vector in part
                    for mutation in build_identity_mutations(client.allocate_id(), vector, lifetime=10)
                ]
            )
            client.wait_until_durable()
        clocks.advance_seconds(1)
        sizes.append(path.stat().st_size)
    assert 3 * sizes[0] < sizes[-1] <= 1.05 * sizes[20]


def test_invalid_mutation_does_not_block_later_mutations(gallery, vectors):
    client = open_client_and_poll_snapshot(gallery)
    client.enqueue_mutations(build_identity_mutations(client.allocate_id(), vectors[0], camera="\ud800"))
    assert wait_until(client.poll_changes) == ChangeSet(True, [], [], {})
    client.enqueue_mutations(build_identity_mutations(identity_id := wait_until(client.allocate_id), vectors[0]))
    assert [person.id for person in gallery.people()] == [identity_id]
