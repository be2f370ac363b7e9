"""A Gallery that a child process inherits through fork."""

import os

import pytest
from support.fork import run_forking_script

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_forked_child_searches_writes_and_closes_inherited_gallery(stored_model, location):
    script = """
        gallery = Gallery(sys.argv[2], embedder := Embedder(sys.argv[1], threads=2))
        vectors = np.random.default_rng(0).standard_normal((300, embedder.manifest.embedding_width))
        gallery.add("parent", vectors)

        def search():
            assert {matches[0].name for matches in gallery.search(vectors, threshold=0.9)} == {"parent"}

        def add_and_close():
            gallery.add("child", -vectors[0])
            gallery.close()

        def collect():
            del globals()["gallery"]
            gc.collect()

        search()  # starts the thread pool
        for function in (search, add_and_close, collect):
            run_in_child(function)
        assert gallery.names() == {"child": 1, "parent": 300}
    """
    run_forking_script(script, stored_model, location)


def test_fork_during_write_transaction_loses_no_parent_or_child_write(stored_model, location):
    script = """
        gallery = Gallery(sys.argv[2], embedder := Embedder(sys.argv[1], threads=1))
        vector = np.ones(embedder.manifest.embedding_width)
        is_writing, has_forked = threading.Event(), threading.Event()
        os.register_at_fork(after_in_parent=has_forked.set)

        def write():
            with gallery._lock_and_sync_repository() as repository, repository.store.transaction(write=True) as sql:
                sql.execute("UPDATE gallery SET keeps_crops = 1")
                is_writing.set()
                has_forked.wait(0.3)

        def add():
            gallery.add("inherited", vector)
            Gallery(sys.argv[2], embedder).add("reopened", vector)

        (writer := threading.Thread(target=write)).start()
        is_writing.wait()
        run_in_child(add)
        writer.join()
        assert (gallery.names(), gallery.keep_crops) == ({"inherited": 1, "reopened": 1}, True)
    """
    run_forking_script(script, stored_model, location)
