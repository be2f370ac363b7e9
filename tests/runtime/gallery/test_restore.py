"""pg_dump and pg_restore on a real server, while devices use the gallery."""

import itertools
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.galleries import wait_until
from support.postgres import find_postgres_bin_directory
from support.recognizer_harness import RecognizerHarness

from edgereid import EdgeReidError

psycopg = pytest.importorskip("psycopg", reason="needs the postgres extra")


def run_postgres_program(name, url, *arguments):
    process = subprocess.run(
        [find_postgres_bin_directory() / name, "-d", url, *arguments], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.fixture
def dump_path(tmp_path):
    return tmp_path / "site.dump"


@pytest.mark.parametrize("options", [[], ["--single-transaction"], ["--jobs=2"]], ids=str)
def test_pg_restore_completes_while_two_devices_write_and_no_id_is_reused(url, dump_path, options):
    new_ids, is_stopped = {"door": [], "hall": []}, threading.Event()

    def run_device(camera, first_appearance):
        with RecognizerHarness(url, time=time.time()) as harness:
            for appearance in itertools.takewhile(
                lambda _: not is_stopped.wait(0.01), itertools.count(first_appearance)
            ):
                harness.identify_tracks_and_close_camera({1: appearance}, frame_count=12, camera=camera)
                new_ids[camera] = [event.person.id for event in harness.events if event.kind == "arrival"]

    def wait_for_new_ids():
        counts = {camera: len(ids) for camera, ids in new_ids.items()}
        wait_until(lambda: all(len(ids) >= counts[camera] + 3 for camera, ids in new_ids.items()))

    with ThreadPoolExecutor(2) as pool:
        try:
            devices = [pool.submit(run_device, "door", 0)]
            wait_until(lambda: new_ids["door"])
            run_postgres_program("pg_dump", url, "-Fc", "-f", dump_path)
            devices.append(pool.submit(run_device, "hall", 10**6))  # the dump lacks this device's block of ids
            wait_for_new_ids()
            run_postgres_program("pg_restore", url, "--clean", *options, dump_path)
            with psycopg.connect(url, autocommit=True) as connection:
                query = "SELECT 1 FROM edgereid.people WHERE cameras LIKE %s AND id > 20000"
                wait_until(lambda: all(connection.execute(query, [f"%{camera}%"]).fetchone() for camera in new_ids))
            wait_for_new_ids()
        finally:
            is_stopped.set()
    for device in devices:
        device.result()
    all_ids = [*new_ids["door"], *new_ids["hall"]]
    assert len(set(all_ids)) == len(all_ids)


def test_reader_holds_no_table_lock_while_waiting_for_another_table_lock(server, url, open_gallery):
    gallery = open_gallery(url)
    with ThreadPoolExecutor(1) as pool, psycopg.connect(url) as restore:  # locks in pg_restore's order
        restore.execute("LOCK edgereid.views")
        names = pool.submit(gallery.names)
        activity = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'edgereid'"
        wait_until(lambda: server.execute(f"{activity} AND (wait_event_type = 'Lock' OR query = 'ROLLBACK')"))
        restore.execute("SET lock_timeout = '500ms'; LOCK edgereid.gallery, edgereid.boots")
    assert names.result() == {}


@pytest.mark.parametrize("sections", [["pre-data"], ["pre-data", "data"]], ids=["empty tables", "no indexes"])
def test_partly_restored_gallery_is_neither_read_nor_written(server, url, open_gallery, vectors, dump_path, sections):
    (gallery := open_gallery(url)).add("ann", vectors[0])
    run_postgres_program("pg_dump", url, "-Fc", "-f", dump_path)
    server.execute("DROP SCHEMA edgereid CASCADE", server.database)
    for section in sections:
        run_postgres_program("pg_restore", url, f"--section={section}", dump_path)
    for call in (lambda: gallery.remove("ann"), gallery.names, lambda: open_gallery(url)):
        with pytest.raises(EdgeReidError, match="partly restored"):
            call()
    for section in ["pre-data", "data", "post-data"][len(sections) :]:
        run_postgres_program("pg_restore", url, f"--section={section}", dump_path)
    assert gallery.names() == {"ann": 1}


def test_no_gallery_is_created_while_pg_restore_is_connected(server, url, open_gallery):
    # The connection is a test double for pg_restore, between its DROP SCHEMA and its CREATE SCHEMA.
    with psycopg.connect(url, application_name="pg_restore"), pytest.raises(EdgeReidError, match="pg_restore"):
        open_gallery(url)
    assert server.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'edgereid'", server.database) == []
