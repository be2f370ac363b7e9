"""A gallery on a real server: outages, passwords and encryption."""

import logging
import sys
import time
import traceback
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support.galleries import build_identity_mutations, create_identity, wait_until
from support.postgres import FaultInjectingProxy
from support.recognizer_harness import RecognizerHarness

from edgereid import EdgeReidError, Gallery
from edgereid_runtime.gallery.gallery import open_sync_client
from edgereid_runtime.gallery.sync.mutations import UpdateLastSeen
from edgereid_runtime.gallery.sync.worker import SyncWorker

pytest.importorskip("psycopg", reason="needs the postgres extra")


@pytest.fixture(autouse=True)
def clear_libpq_environment(monkeypatch):
    for name in ("HOST", "HOSTADDR", "SERVICE", "SSLMODE", "SSLROOTCERT", "OPTIONS", "TARGETSESSIONATTRS"):
        monkeypatch.delenv(f"PG{name}", raising=False)


@pytest.fixture
def log_lines(monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(handler.format(record))
    monkeypatch.setattr(logging.getLogger("edgereid"), "handlers", [handler])
    return lines


@pytest.fixture
def fault_injecting_proxy(server, url, monkeypatch):
    """A proxy whose faults alone trigger the real timeouts, so that a loaded machine does not."""
    from edgereid_runtime.gallery.storage import postgres

    proxy = FaultInjectingProxy(server.port)
    abort_if_timed_out, has_timed_out = postgres._Connection.abort_if_timed_out, SyncWorker.has_timed_out

    def abort_if_stalled(connection):
        with suppress(OSError):  # it is closed
            if not proxy.is_black_hole and connection._socket.getsockname()[1] in proxy.stalled_ports:
                abort_if_timed_out(connection)

    monkeypatch.setattr(postgres, "_QUERY_TIMEOUT_S", 1)
    monkeypatch.setattr(postgres._Connection, "abort_if_timed_out", abort_if_stalled)
    monkeypatch.setattr(SyncWorker, "has_timed_out", lambda worker: proxy.is_black_hole and has_timed_out(worker))
    proxy.url = server.url(server.database, proxy.port)
    with closing(proxy):
        yield proxy


def test_server_crash_loses_no_data_and_queued_writes_are_replayed(
    server, url, open_gallery, vectors, log_lines, monkeypatch
):
    monkeypatch.setattr("edgereid_runtime.gallery.sync.worker._OFFLINE_TIMEOUT_S", 30)  # only the crash is an outage
    client = open_sync_client(gallery := open_gallery(url))
    people = [create_identity(client, vector) for vector in vectors[:5]]
    server.kill()
    try:
        people += [create_identity(client, vector) for vector in vectors[5:200]]
        client.poll_changes()
        with pytest.raises(EdgeReidError, match="Cannot use the gallery"):
            gallery.people()
    finally:
        server.start()
    wait_until(lambda: [person.id for person in gallery.people()] == people)
    assert ["is back" in line for line in log_lines] == [False, True]
    assert server.password not in str(log_lines)


def test_outage_expires_departed_identities_and_keeps_visible_ones(server, url, monkeypatch):
    monkeypatch.setattr("edgereid_runtime.gallery.sync.write_queue._MAX_BATCH_MUTATIONS", 1)
    with RecognizerHarness(url, forget_after=1.5) as harness:
        identity_cache = harness.recognizer._pipeline.cache

        def process_frame(tracks):
            people = harness.recognizer.camera("door").update(*harness.render_frame(tracks), color="rgb")
            time.sleep(0.03)
            return all(people) and [person.id for person in people]

        resident_id, _ = wait_until(lambda: process_frame({1: 1, 2: 2}))
        server.execute(f"ALTER DATABASE {server.database} ALLOW_CONNECTIONS false")
        try:
            server.execute(
                f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{server.database}'"
            )
            _, visitor_id = wait_until(lambda: process_frame({1: 1, 3: (3, 2)}))
            wait_until(lambda: process_frame({1: 1}) and not identity_cache.get(visitor_id))
            assert len(identity_cache) == 1
        finally:
            server.execute(f"ALTER DATABASE {server.database} ALLOW_CONNECTIONS true")
        # Frames continue until the queue is replayed, which on a busy machine takes longer than the TTL.
        select = "SELECT 1 FROM edgereid.people OFFSET 1"
        wait_until(lambda: process_frame({1: 1}) and not server.execute(select, server.database))
        assert [person.id for person in harness.recognizer.gallery.people()] == [resident_id] == process_frame({1: 1})


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks")
def test_offline_device_expires_identity_by_uptime_and_reloads_it_on_reconnect(clocks, fault_injecting_proxy):
    with RecognizerHarness(fault_injecting_proxy.url, forget_after=600) as harness:
        pipeline = harness.recognizer._pipeline

        def process_frame(tracks):
            clocks.advance_seconds(0.1)
            return all(harness.recognizer.camera("door").update(*harness.render_frame(tracks), color="rgb"))

        wait_until(lambda: process_frame({1: 1}))
        harness.recognizer.camera("door").close()
        fault_injecting_proxy.is_black_hole = True
        wait_until(lambda: pipeline._client.poll_changes() or pipeline._client.is_offline)
        clocks.date += 10**6
        assert (process_frame({}), len(pipeline.cache)) == (True, 1)
        clocks.advance_seconds(601)  # which the server's clock does not follow
        assert (process_frame({}), len(pipeline.cache)) == (True, 0)
        fault_injecting_proxy.is_black_hole = False
        wait_until(lambda: process_frame({}) and len(pipeline.cache))
        assert len(harness.recognizer.gallery.people()) == 1


def test_commit_with_lost_response_is_not_repeated(fault_injecting_proxy, url, open_gallery, vectors, log_lines):
    client, other = open_sync_client(open_gallery(fault_injecting_proxy.url)), open_gallery(url)
    client.poll_changes()
    fault_injecting_proxy.drops_next_commit_response = True
    client.enqueue_mutations(build_identity_mutations(person := client.allocate_id(), vectors[0]))
    assert not client.wait_until_durable()
    wait_until(lambda: other.remove(person))
    wait_until(client.wait_until_durable)
    assert ["does not answer" in line for line in log_lines] == [True]
    fault_injecting_proxy.is_black_hole = False
    assert wait_until(client.poll_changes).deleted_ids == [person]
    assert other.people() == []


def test_template_ids_of_commit_with_lost_response_are_not_reused(fault_injecting_proxy, url, open_gallery, vectors):
    client, other = open_sync_client(open_gallery(fault_injecting_proxy.url)), open_gallery(url)
    fault_injecting_proxy.drops_next_commit_response = True
    for vector in vectors[:2]:
        create_identity(client, vector)
    fault_injecting_proxy.is_black_hole = False
    wait_until(lambda: len(other.people()) == 2)
    assert [person.vectors for person in other.people()] == [1, 1]


def test_full_write_queue_drops_crops_before_oldest_batches(
    fault_injecting_proxy, url, open_gallery, vectors, monkeypatch, server
):
    monkeypatch.setattr("edgereid_runtime.gallery.sync.write_queue._MAX_BATCH_MUTATIONS", 100)
    monkeypatch.setattr("edgereid_runtime.gallery.sync.write_queue._MAX_QUEUE_BYTES", 200 * (900 + vectors[0].nbytes))
    client, other = open_sync_client(open_gallery(fault_injecting_proxy.url, keep_crops=True)), open_gallery(url)
    client.poll_changes()
    fault_injecting_proxy.is_black_hole = True
    regular = create_identity(client, vectors[0])
    for second in range(5000):  # these coalesce into one mutation
        client.enqueue_mutations([UpdateLastSeen(regular, "door", second, second, None)])
    for vector in vectors:
        client.enqueue_mutations(build_identity_mutations(last := client.allocate_id(), vector, crops=(bytes(300),)))
    fault_injecting_proxy.is_black_hole = False
    changes, stored = wait_until(client.poll_changes), [person.id for person in other.people()]
    assert (changes.is_snapshot, [person.id for person in changes.people]) == (True, stored)
    assert 150 <= len(stored) <= 201
    assert stored[-150:] == list(range(last - 149, last + 1))
    assert server.execute("SELECT count(*) FROM edgereid.crops", server.database)[0][0] < 100


def test_missing_foreign_or_newer_gallery_is_refused(server, url, open_gallery, get_export, cli):
    assert "no gallery" in cli("gallery", "list", url, expect=2).stderr
    open_gallery(url).close()
    for change, message in [
        ("UPDATE edgereid.gallery SET space = 'other'", "embedding space"),
        ("UPDATE edgereid.format SET version = 1000", "Upgrade edgereid"),
        ("DROP TABLE edgereid.format", "not an edgereid gallery"),
    ]:
        server.execute(change, server.database)
        with pytest.raises(EdgeReidError, match=message):
            open_gallery(url)


@pytest.mark.parametrize(
    "invalid_url",
    [
        "postgresql://edge:hunter2@{at}/postgres",
        "postgresql://{at}/postgres?user=edge&password=hunter2",
        "postgresql://edge:a@hunter2@{at}/postgres",
        "postgresql://edge:a/hunter2@{at}/postgres",
        "postgresql://edge:hunter2%zz@{at}/postgres",
        "postgresql://edge:hunter2 x@{at}/postgres?nonsense=1",
        "postgresql://127.0.0.1:hunter2/postgres",
        "postgresql+psycopg://edge:hunter2@{at}/postgres",
        " postgresql://edge:hunter2@{at}/postgres",
        "host=127.0.0.1 password=hunter2",
        "host=127.0.0.1 dbname=hunter2 user=edge",
        "postgresql//edge:hunter2@{at}/postgres",
        "postgresql:edge:hunter2@{at}/postgres",
        "edge:hunter2@{at}/postgres",
        "postgresql://edge@{at}/postgres&password=hunter2",
        "postgresql://edge@{at}/postgres;password=hunter2",
    ],
)
def test_errors_do_not_contain_password(server, embedder, cli, invalid_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invalid_url = invalid_url.format(at=f"127.0.0.1:{server.port}")
    for location in (invalid_url, Path(invalid_url)):
        with pytest.raises(EdgeReidError) as caught:
            Gallery(location, embedder)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + repr(caught.value.__cause__)
    assert "hunter2" not in cli("gallery", "list", invalid_url, expect=2).output
    assert list(tmp_path.iterdir()) == []


def test_url_in_wrong_argument_does_not_leak_password(url, server, cli):
    for arguments in (["list", "people.db", url], ["add", "people.db", url, "ann", "walk"], [url]):
        assert server.password not in cli("gallery", *arguments, expect=2).output
    for arguments in (
        [url],
        ["info", url],
        ["info", url.partition("//")[2]],
        ["recognize", "m.onnx", "v.avi", "t", url],
    ):
        assert server.password not in cli(*arguments, expect=2).output
    assert "not a URL" in cli("gallery", "list", "people.db", "--page", url, expect=2).stderr
    assert "USER:PASSWORD@HOST" in cli("gallery", "list", f"{url}@", expect=2).stderr


def test_doctor_does_not_print_password(url, server, cli, monkeypatch):
    from edgereid.doctor.probes import PROBES

    # A test double replaces the machine probes. The model check is real.
    monkeypatch.setattr("edgereid.cli.doctor.run_in_subprocess", lambda _: {"error": "not probed"})
    report = cli("doctor", url, "--json", expect=1).output
    assert server.password not in report
    assert ":***@" in report
    assert report.count("not probed") >= len(PROBES)


def test_non_utf8_database_is_refused(server, open_gallery):
    server.execute("CREATE DATABASE latin ENCODING 'LATIN1' LC_COLLATE 'C' LC_CTYPE 'C' TEMPLATE template0")
    with pytest.raises(EdgeReidError, match=r"encoding LATIN1.*createdb"):
        open_gallery(server.url("latin"))


@pytest.mark.parametrize(
    ("url_suffix", "variables", "sslmode"),
    [
        ("localhost/db", {}, None),
        ("127.0.0.1,[::1]/db", {}, None),
        ("/db?host=/run/postgresql", {}, None),
        ("db.example/db?hostaddr=127.0.0.1", {}, None),
        ("db.example/db", {}, "verify-full"),
        ("localhost.example/db", {}, "verify-full"),
        ("localhost,db.example/db", {}, "verify-full"),
        ("localhost/db?host=db.example", {}, "verify-full"),
        ("localhost/db?hostaddr=192.0.2.1", {}, "verify-full"),
        ("localhost,db.example/db?hostaddr=127.0.0.1,", {}, "verify-full"),
        ("/db", {"PGHOST": "db.example"}, "verify-full"),
        ("localhost/db", {"PGHOSTADDR": "192.0.2.1"}, "verify-full"),
        ("db.example/db", {"PGSSLMODE": "disable"}, "verify-full"),
        ("db.example/db", {"PGSSLMODE": "verify-full"}, None),
        ("db.example/db?sslrootcert=system", {}, "verify-full"),
        ("db.example/db?sslmode=disable", {}, "disable"),
        ("db.example/db?sslmode=prefer", {}, "prefer"),
        ("db.example/db?requiressl=0", {}, "verify-full"),
    ],
)
def test_remote_host_defaults_to_verify_full_unless_url_sets_sslmode(url_suffix, variables, sslmode, monkeypatch):
    from edgereid_runtime.gallery.storage.dsn import PostgresDsn

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert PostgresDsn(f"postgresql://{url_suffix}").parameters.get("sslmode") == sslmode  # it opens no connection


def test_server_without_tls_is_refused_for_non_loopback_host(url, open_gallery):
    url = url.replace("127.0.0.1", "127.1")  # the same server, in a short form that is not recognized as loopback
    with pytest.raises(EdgeReidError, match="sslmode=disable"):
        open_gallery(url)
    with pytest.raises(EdgeReidError, match="service file"):
        open_gallery(f"{url}?service=site")
    assert open_gallery(f"{url}?sslmode=disable").people() == []
