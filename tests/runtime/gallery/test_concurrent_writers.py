"""Devices write to one server in parallel, and commit in groups."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from support.galleries import build_identity_mutations, create_identity, wait_until

from edgereid_runtime.gallery.gallery import open_sync_client
from edgereid_runtime.gallery.storage.concurrent_writer import ConcurrentWriter, WriteScope, scoped_write_transaction
from edgereid_runtime.gallery.storage.factory import open_store
from edgereid_runtime.gallery.storage.schema import Template
from edgereid_runtime.gallery.sync.mutations import (
    DeleteTemplate,
    ExpireIdentity,
    MergeIdentities,
    PutTemplate,
    PutVisit,
    UpdateLastSeen,
    apply_mutations,
)


@pytest.fixture(autouse=True)
def extend_offline_timeout(monkeypatch):
    """Keeps a loaded machine from setting a client offline, after which `flush` returns before the commit."""
    monkeypatch.setattr("edgereid_runtime.gallery.sync.worker._OFFLINE_TIMEOUT_S", 30)


@pytest.fixture
def open_client(url, open_gallery):
    def open_client_and_poll_snapshot():
        client = open_sync_client(open_gallery(url))
        assert client.poll_changes().is_snapshot
        return client

    return open_client_and_poll_snapshot


@contextmanager
def hold_transaction(url, identity_ids, mutations):
    """Applies `mutations` in a concurrent transaction, which commits when the block ends."""
    with (
        closing(open_store(url, None)) as store,
        scoped_write_transaction(store, WriteScope(None, identity_ids)) as writer,
    ):
        assert isinstance(writer, ConcurrentWriter)
        writer.sql.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        apply_mutations(writer, [(mutation, 0) for mutation in mutations])
        yield


def wait_for_blocked_writer(server, lock_type):
    wait_until(lambda: server.execute(f"SELECT 1 FROM pg_locks WHERE NOT granted AND locktype = '{lock_type}'"))


def poll_last_seen_times(client):
    return {person.id: person.last_seen for person in wait_until(client.poll_changes).people}


def test_poller_receives_both_changes_when_later_writer_commits_first(url, open_client, vectors):
    writer = open_client()
    first, second = (create_identity(writer, vector) for vector in vectors[:2])
    poller = open_client()
    with hold_transaction(url, [first], [UpdateLastSeen(first, "door", 0, 500, None)]):
        writer.enqueue_mutations([UpdateLastSeen(second, "hall", 0, 600, None)])
        assert poll_last_seen_times(poller) == {second: 600}
    assert poll_last_seen_times(poller) == {first: 500}


def test_update_that_waited_for_merge_keeps_other_update_of_target(server, url, open_client, open_gallery, vectors):
    client, gallery = open_client(), open_gallery(url)
    source, target = (create_identity(client, vector) for vector in vectors[:2])
    with hold_transaction(url, [source, target], [MergeIdentities(source, target)]):
        client.enqueue_mutations([UpdateLastSeen(source, "hall", 0, 500, None)])
        wait_for_blocked_writer(server, "transactionid")
        # The merge commits, and the next writer of `target` is ahead of the client, which has not locked it.
        pool = ThreadPoolExecutor(1)

        def update_target():
            with hold_transaction(url, [target], [UpdateLastSeen(target, "yard", 0, 400, None)]):
                wait_for_blocked_writer(server, "advisory")

        update = pool.submit(update_target)
        wait_until(lambda: len(server.execute("SELECT 1 FROM pg_locks WHERE NOT granted")) == 2)
    with pool:
        update.result()
    client.flush()
    assert [(person.id, person.cameras) for person in gallery.people()] == [(target, ("door", "hall", "yard"))]


def test_removal_waits_for_concurrent_writer_and_leaves_no_row(server, url, open_client, open_gallery, vectors):
    identity_id, gallery = create_identity(open_client(), vectors[0]), open_gallery(url)
    with ThreadPoolExecutor(1) as pool, hold_transaction(url, [identity_id], [PutVisit(identity_id, 1, "door", 0, 5)]):
        removal = pool.submit(gallery.remove, identity_id)
        wait_for_blocked_writer(server, "advisory")
    assert removal.result() == 1
    for table in ("people", "views", "tracklets", "visits"):
        assert server.execute(f"SELECT 1 FROM edgereid.{table}", server.database) == []


def test_purge_skips_expired_identity_that_another_writer_is_extending(server, url, open_client, open_gallery, vectors):
    client, gallery = open_client(), open_gallery(url)
    extended_id, _ = (create_identity(client, vector, lifetime=3600) for vector in vectors[:2])
    client.close()
    server.execute("UPDATE edgereid.people SET expires = 0", server.database)
    with hold_transaction(url, [extended_id], [UpdateLastSeen(extended_id, "door", 0, 500, 3600)]):
        assert gallery.people() == []
    assert server.execute("SELECT id FROM edgereid.people", server.database) == [(extended_id,)]
    assert [person.vectors for person in gallery.people()] == [1]


def test_writers_of_shared_identities_lose_no_row_and_do_not_deadlock(server, url, open_client, vectors, monkeypatch):
    monkeypatch.setattr("edgereid_runtime.gallery.sync.write_queue._MAX_BATCH_MUTATIONS", 1)
    clients, cameras = [open_client() for _ in range(4)], ["door", "hall"]
    shared_ids = [create_identity(clients[0], vector) for vector in vectors[:12]]

    def run_device(number):
        client, rng = clients[number], random.Random(number)
        for step in range(6):
            key, expired_id = 1000 * (number + 1) + step, client.allocate_id()
            mutations = [
                *build_identity_mutations(expired_id, vectors[0]),
                PutVisit(expired_id, 10 * key, "exit", 0, 1),
            ]
            for offset, identity_id in enumerate(rng.sample(shared_ids, 3), 1):
                template = Template(10 * key + offset, vectors[0].tobytes(), "door")
                start = rng.randrange(200)
                mutations.append(PutTemplate(identity_id, template))
                mutations.append(PutVisit(identity_id, template.key, rng.choice(cameras), start, start + 1))
            mutations += [MergeIdentities(*rng.sample(shared_ids, 2))] if step % 3 == 2 else []
            client.enqueue_mutations([*mutations, ExpireIdentity(expired_id, 999)])
            client.flush()
            assert not client.is_offline

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_device, range(4)))

    def select(query):
        return server.execute(f"SELECT {query}".replace("FROM ", "FROM edgereid."), server.database)

    assert select("count(*) FROM views WHERE person IN (SELECT id FROM people)") == [(12 + 4 * 6 * 3,)]
    assert select("count(*) FROM tracklets WHERE person IN (SELECT id FROM people)") == [(4 * 6 * 3,)]
    assert select("max(total) FROM counts WHERE camera = 'exit'") == [(4 * 6,)]
    expected_visits = []
    for person, camera, start, end in select("person, camera, start_time, end_time FROM tracklets ORDER BY 1, 2, 3"):
        if expected_visits and expected_visits[-1][:2] == (person, camera) and start - expected_visits[-1][3] <= 5:
            start = expected_visits.pop()[2]
        expected_visits.append((person, camera, start, end))
    assert select("person, camera, start_time, end_time FROM visits ORDER BY 1, 2, 3") == expected_visits


def test_updates_share_one_commit_until_new_identity_is_enqueued(server, open_gallery, url, vectors, monkeypatch):
    monkeypatch.setattr("edgereid_runtime.gallery.sync.write_queue._MAX_COMMIT_DELAY_S", 3600)
    client = open_sync_client(gallery := open_gallery(url))
    client.poll_changes()
    identity_id = create_identity(client, vectors[0])
    for number in range(3):
        client.enqueue_mutations([PutVisit(identity_id, number, "door", 100 * number, 100 * number + 1)])
        generation = client._worker.session.change_buffer.generation
        wait_until(lambda generation=generation: client._worker.session.change_buffer.generation > generation)
    assert server.execute("SELECT 1 FROM edgereid.visits", server.database) == []
    create_identity(client, vectors[1])
    assert server.execute("SELECT count(*) FROM edgereid.visits GROUP BY xmin::text", server.database) == [(3,)]
    assert len(gallery.people()) == 2


def test_poll_reloads_everything_after_concurrent_writers_trim_its_revision(
    server, url, open_client, vectors, monkeypatch
):
    monkeypatch.setattr("edgereid_runtime.gallery.storage.writer._MAX_SERVER_CHANGE_LOG_ROWS", 3)
    writer, poller = open_client(), open_client()
    ids = [writer.allocate_id() for _ in range(3)]
    writer.enqueue_mutations([mutation for id_ in ids for mutation in build_identity_mutations(id_, vectors[0])])
    changes = wait_until(poller.poll_changes)
    assert (changes.is_snapshot, [person.id for person in changes.people]) == (True, ids)
    assert server.execute("SELECT count(*) FROM edgereid.changes", server.database) == [(3,)]


def test_poll_transfers_only_changed_templates_and_equals_snapshot(url, open_client, open_gallery, vectors):
    writer, poller = open_client(), open_client()
    identity_id = create_identity(writer, vectors[0])
    [(unchanged,)] = [person.views for person in wait_until(poller.poll_changes).people]

    def put_template(key, index):
        return PutTemplate(identity_id, Template(key, vectors[index].tobytes(), "hall"))

    for mutations in (
        [put_template(50, 1), put_template(60, 2), put_template(70, 3)],
        [put_template(50, 4), DeleteTemplate(identity_id, 60)],
    ):
        writer.enqueue_mutations(mutations)
        people = wait_until(poller.poll_changes).people
        assert people == open_sync_client(open_gallery(url)).poll_changes().people
        assert people[0].views[0] is unchanged
    assert [view.vector for view in people[0].views] == [vectors[index].tobytes() for index in (0, 4, 3)]
