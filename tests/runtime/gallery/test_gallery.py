"""Search, validation, durability and concurrency of a gallery."""

import multiprocessing
import os
import sqlite3
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest
from support.galleries import wait_until

from edgereid import EdgeReidError, Embedder, Gallery, Recognizer
from edgereid_runtime.arrays import l2_normalize
from edgereid_runtime.gallery.crops import decode_crop
from edgereid_runtime.gallery.repository import GalleryRepository
from edgereid_runtime.gallery.storage.sqlite import MemoryStore
from edgereid_runtime.gallery.storage.writer import write_transaction
from edgereid_runtime.matching.dot_product import limit_blas_threads

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions, limits and signals")


@pytest.fixture
def file_gallery(path, open_gallery):
    return open_gallery(path)


@pytest.mark.parametrize("k", [1, 3, 9])
def test_search_matches_brute_force(gallery, vectors, k):
    stored = {f"person {n}": vectors[40 * n : 40 * n + 40] for n in range(7)}
    for name, rows in stored.items():
        gallery.add(name, rows)
    for query, matches in zip(vectors[280:], gallery.search(vectors[280:], k, threshold=-1), strict=True):
        expected = sorted(((max(rows @ query), name) for name, rows in stored.items()), reverse=True)[:k]
        assert [match.name for match in matches] == [name for _, name in expected]
        assert [match.score for match in matches] == pytest.approx([score for score, _ in expected], abs=1e-5)


@pytest.mark.parametrize("vectors_per_name", [100, 3000])
def test_search_of_large_gallery_matches_brute_force(embedder, vectors, vectors_per_name):
    gallery = Gallery(None, embedder)
    rng = np.random.default_rng(1)
    stored = l2_normalize(
        rng.standard_normal((9000 // vectors_per_name, vectors_per_name, vectors.shape[1]), np.float32)
    )
    for name, rows in enumerate(stored):
        gallery.add(str(name), rows)
    queries = np.vstack([vectors[:8], stored[0, :1], stored[-1, -1:]])
    for query, matches in zip(queries, gallery.search(queries, k=3, threshold=-1), strict=True):
        assert [int(match.name) for match in matches] == np.argsort(-(stored @ query).max(axis=1))[:3].tolist()


def test_unknown_and_zero_queries_have_no_matches(gallery, vectors):
    assert gallery.search(vectors[:2]) == [[], []]
    gallery.add("known", vectors[0])
    known, stranger = gallery.search(vectors[:2])
    assert ([match.name for match in known], stranger) == (["known"], [])
    assert gallery.search(0 * vectors[:1], threshold=-1) == [[]]


def test_threshold_rises_with_gallery_size_and_search_warns_once_above_capacity(path, create_fake_embedder, vectors):
    gallery = Gallery(path, create_fake_embedder([(0.01, 0.5), (0.001, 0.8)]))
    lookalike = 0.7 * vectors[0] + 0.714 * vectors[-1]
    gallery.add("known", vectors[0])
    assert gallery.search(lookalike) != [[]]
    gallery.add("others", vectors[1:10])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert gallery.search(lookalike) == [[]]
        assert not caught
        gallery.add("one too many", vectors[10])
        gallery.search(lookalike)
        gallery.search(lookalike)
    assert ["outgrown the 10 vectors" in str(warning.message) for warning in caught] == [True]


def test_invalid_vectors_and_names_are_refused(gallery, vectors):
    for name, rows, message in [
        ("a", vectors[0, :5], "shape"),
        ("a", vectors[None], "shape"),
        ("a", [vectors[0], vectors[1] * np.nan], "Row 1 .* NaN"),
        ("a", vectors[0] * 0, "zeros"),
        ("", vectors[0], "name.*got ''"),
        (7, vectors[0], "name"),
    ]:
        with pytest.raises(EdgeReidError, match=message):
            gallery.add(name, rows)
    assert gallery.names() == {}


def test_names_are_escaped_and_unicode_normalized(gallery, vectors):
    for name in ("x'); DROP TABLE entries; --", "../é", "../e\u0301"):
        gallery.add(name, vectors[0])
    assert gallery.names() == {"../é": 2, "x'); DROP TABLE entries; --": 1}


def test_other_precision_is_accepted_and_other_embedding_space_is_refused(path, get_export, stored_model, crops):
    fp32, int8 = Embedder(get_export()), Embedder(get_export("int8"))
    Gallery(path, fp32).add("known", fp32.embed([crops[:1]], color="rgb"))
    assert Gallery(path, int8).search(int8.embed([crops[:1]], color="rgb"))[0][0].name == "known"
    with pytest.raises(EdgeReidError, match="embedding space"):
        Gallery(path, Embedder(stored_model))


@pytest.mark.parametrize("sql", [None, "CREATE TABLE notes (text)"])
def test_non_gallery_file_is_refused_and_left_unmodified(path, embedder, sql):
    path.write_text("" if sql else "some notes, long enough to have a header" * 9)
    if sql:
        with closing(sqlite3.connect(path)) as database:
            database.execute(sql)
    before = path.read_bytes()
    with pytest.raises(EdgeReidError, match=r"not a database|not an edgereid gallery"):
        Gallery(path, embedder)
    assert path.read_bytes() == before


def test_schema_version_1_opens_and_unknown_newer_version_is_refused(path, embedder, vectors):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(f"""
            PRAGMA application_id = 1701996900; PRAGMA user_version = 1;
            CREATE TABLE space (name TEXT); INSERT INTO space VALUES ('{embedder.manifest.space}');
            CREATE TABLE entries (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, expires REAL, vector BLOB);
            INSERT INTO entries VALUES (1, 'known', NULL, x'{vectors[0].astype("<f4").tobytes().hex()}');
        """)
        assert Gallery(path, embedder).search(vectors[0])[0][0].name == "known"
        database.execute("PRAGMA user_version = 1000")
    with pytest.raises(EdgeReidError, match="Upgrade edgereid"):
        Gallery(path, embedder)


@posix_only
def test_file_is_readable_by_owner_only(file_gallery, path):
    assert path.stat().st_mode & 0o777 == 0o600


def read_all_files_in_parent_directory(path):
    return b"".join(file.read_bytes() for file in path.parent.iterdir())


def test_remove_overwrites_name_and_vector_bytes(file_gallery, path, vectors):
    for index in range(60):
        file_gallery.add("secret name" if index % 3 == 0 else f"kept {index}", vectors[index])
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT vector FROM views JOIN people ON people.id = person WHERE name = 'secret name'"
        blobs = [row[0] for row in database.execute(query)]
    fragments = [b"secret name", *(blob[start : start + 16] for blob in blobs for start in (0, 2000, len(blob) - 16))]
    assert sum(fragment in read_all_files_in_parent_directory(path) for fragment in fragments) > 50
    file_gallery.search(vectors[0], threshold=0.9)
    assert file_gallery.remove("secret name") == 20
    assert not any(fragment in read_all_files_in_parent_directory(path) for fragment in fragments)
    assert [len(matches) for matches in file_gallery.search(vectors[:2], threshold=0.9)] == [0, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks")
def test_expired_vectors_are_erased_for_every_reader(clocks, file_gallery, path, embedder, vectors):
    file_gallery.add("resident", vectors[0])
    Gallery(path, embedder, expire_after=60).add("visitor", vectors[1])
    clocks.advance_seconds(59)
    assert file_gallery.search(vectors[1], threshold=0.9) != [[]]
    clocks.advance_seconds(2)
    assert file_gallery.search(vectors[1], threshold=0.9) == [[]]
    assert file_gallery.names() == {"resident": 1}
    assert b"visitor" not in read_all_files_in_parent_directory(path)


def run_repository_code_in_subprocess(path, code):
    script = f"""
from {GalleryRepository.__module__} import GalleryRepository, write_transaction
repository = GalleryRepository({str(path)!r})
def add(name, vectors):
    with write_transaction(repository.store) as writer:
        writer.enroll_vectors(name, vectors, [], None)"""
    return subprocess.run([sys.executable, "-c", f"{script}\n{code}"], capture_output=True, text=True)


def test_changes_by_another_process_become_visible(file_gallery, path, vectors):
    file_gallery.add("leaves", vectors[0])
    file_gallery.search(vectors[0], threshold=0.9)
    run_repository_code_in_subprocess(
        path, f"repository.remove_person('leaves'); add('comes', [{vectors[1].tobytes()!r}])"
    ).check_returncode()
    assert [[match.name for match in matches] for matches in file_gallery.search(vectors[:2], threshold=0.9)] == [
        [],
        ["comes"],
    ]


def test_gallery_is_thread_safe(gallery, vectors):
    def add_and_find(index):
        gallery.add(str(index), vectors[index])
        return gallery.search(vectors[index], threshold=0.9)[0][0].name

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add_and_find, range(40))) == [str(index) for index in range(40)]


@posix_only
def test_full_disk_raises_and_preserves_file(file_gallery, path, vectors):
    file_gallery.add("kept", vectors[:3])
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({path.stat().st_size + 9000},) * 2)"
    result = run_repository_code_in_subprocess(path, f"{limit}; add('lost', [bytes(4096)] * 50)")
    assert f"EdgeReidError: Cannot use the gallery {path}" in result.stderr
    assert file_gallery.names() == {"kept": 3}


def enroll_vectors_until_killed(path, prefix, acknowledgement_fd):
    repository = GalleryRepository(path)
    for number in range(10**6):
        with write_transaction(repository.store) as writer:
            writer.enroll_vectors(f"{prefix}-{number}", [os.urandom(4096)] * 2, [], None)
        os.write(acknowledgement_fd, f"{prefix}-{number}\n".encode())


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_killed_writer_loses_no_acknowledged_write(path, embedder, tmp_path):
    Gallery(path, embedder).close()
    rng = np.random.default_rng(0)
    with (log := tmp_path / "acknowledged").open("ab") as file:
        for attempt in range(100):
            size = log.stat().st_size
            writer = multiprocessing.get_context("fork").Process(
                target=enroll_vectors_until_killed, args=(path, attempt, file.fileno())
            )
            writer.start()
            while log.stat().st_size == size and writer.is_alive():
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.02))
            writer.kill()
            writer.join()
    stored, acknowledged = Gallery(path, embedder).names(), log.read_text().split()
    assert len(acknowledged) >= 100
    assert set(acknowledged) <= stored.keys()
    assert set(stored.values()) == {2}
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("threads", [1, 3])
def test_search_uses_embedder_thread_count_and_close_stops_threads(create_fake_embedder, tmp_path, threads):
    def get_thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    embedder = create_fake_embedder(threads=threads)
    with limit_blas_threads():  # after another test's fork, BLAS restarts its own threads here
        before = get_thread_ids()
    with Gallery(tmp_path / "people.db", embedder) as gallery:
        gallery.add(
            "crowd", crowd := np.random.default_rng(0).standard_normal((500, embedder.manifest.embedding_width))
        )
        gallery.search(crowd, threshold=0.9)
        assert (threads > 1) <= len(get_thread_ids() - before) <= threads - 1
    wait_until(lambda: not get_thread_ids() - before)  # the kernel reaps them after `join` returns
    with pytest.raises(EdgeReidError, match="closed"):
        gallery.search(np.ones(embedder.manifest.embedding_width))


def test_search_works_after_main_thread_exits(stored_model, path):
    script = f"""
import numpy, threading
from edgereid import Embedder, Gallery
gallery = Gallery({str(path)!r}, embedder := Embedder({str(stored_model)!r}, threads=2))
gallery.add("crowd", crowd := numpy.random.default_rng(0).standard_normal((300, embedder.manifest.embedding_width)))
def search_after_exit():
    threading.main_thread().join()
    print(len(gallery.search(crowd, threshold=0.9)))
threading.Thread(target=search_after_exit).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "300\n"


def test_gallery_accepts_store_object(embedder, vectors):
    gallery = Gallery(MemoryStore(embedder.manifest.space), embedder)
    gallery.add("known", vectors[:2])
    assert [[match.name for match in matches] for matches in gallery.search(vectors[1:3])] == [["known"], []]


def test_gallery_without_model_renames_merges_removes_and_erases_crops(location, open_gallery, vectors):
    searcher = open_gallery(location, keep_crops=True)
    for index, name in enumerate(["ann", "bea", "cat"]):
        searcher.add(name, vectors[index], [[np.full((8, 4, 3), 100 * index, np.uint8)]])
    with Gallery(location) as gallery:
        assert (gallery.space, gallery.keep_crops) == (searcher.space, True)
        gallery.rename("ann", "anne")
        gallery.merge("bea", "anne")
        assert (gallery.remove("cat"), gallery.names(), gallery.resolve(2)) == (1, {"anne": 2}, 1)
        crop_values = [[decode_crop(jpeg).max() for jpeg in jpegs] for jpegs in gallery.load_crops([1, 2, 3])]
        assert (crop_values, len(gallery.load_crops([1], limit=1)[0])) == ([[0, 100], [0, 100], []], 1)
        gallery.erase_crops()
        assert ([person.id for person in gallery.people()], gallery.load_crops([1])) == ([1], [[]])
    assert [[match.name for match in matches] for matches in searcher.search(vectors[:3])] == [["anne"], ["anne"], []]


def test_gallery_without_model_refuses_add_search_and_recognizer(file_gallery, path, stored_model, vectors):
    with Gallery(path) as gallery:
        for operation in (
            lambda: gallery.add("ann", vectors[0]),
            lambda: gallery.search(vectors[0], threshold=0.5),
            lambda: gallery.find_people(vectors[0]),
            lambda: Recognizer(stored_model, gallery),
        ):
            with pytest.raises(EdgeReidError, match=r"requires a model.*without an `embedder`"):
                operation()


def test_opening_missing_gallery_without_model_raises_and_creates_nothing(location):
    for _ in range(2):
        with pytest.raises(EdgeReidError, match="There is no gallery at"):
            Gallery(location, keep_crops=True)
    assert isinstance(location, str) or list(location.parent.iterdir()) == []
    with pytest.raises(EdgeReidError, match="requires an `embedder`"):
        Gallery(None)


@pytest.mark.parametrize(
    "name",
    ["me@home.db", "10:30.db", "./10:30@door.db", "postgresql/people.db", "postgres.db", "C:a.db", r"C:\me@home\a.db"],
)
def test_file_name_resembling_url_is_treated_as_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EdgeReidError, match="There is no gallery at"):
        Gallery(name)
