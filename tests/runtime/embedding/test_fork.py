"""An Embedder that a child process inherits through fork."""

import os

import pytest
from support.fork import run_forking_script

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_forked_child_exits_cleanly_after_using_closing_or_garbage_collecting_embedder(stored_model, backend):
    pytest.importorskip(backend)
    script = """
        path, backend = sys.argv[1:]
        embedder = Embedder(path, backend=backend, threads=2)
        sequences = [[np.eye(64, 32, dtype=np.uint8)]] * 4
        expected = embedder.embed(sequences)

        def embed_crops():
            try:
                assert np.array_equal(embedder.embed(sequences), expected) and backend == "onnxruntime"
            except EdgeReidError as error:
                assert "spawn" in str(error) and backend == "openvino"

        def close_embedder():
            embedder.close()

        def collect_embedder():
            del globals()["embedder"]
            gc.collect()

        def open_second_embedder():
            with Embedder(path, backend="onnxruntime", threads=2) as second:
                assert np.allclose(second.embed(sequences), expected, atol=0.05)

        for function in (embed_crops, close_embedder, collect_embedder, open_second_embedder):
            run_in_child(function)
        assert np.array_equal(embedder.embed(sequences), expected)
    """
    run_forking_script(script, stored_model, backend)


def test_gpu_embedder_raises_in_forked_child(stored_model):
    script = """
        embedder = Embedder(sys.argv[1], threads=1)
        embedder.backend.device = "test double for a GPU"

        def embed_crops():
            try:
                embedder.embed([[np.eye(64, 32, dtype=np.uint8)]])
            except EdgeReidError as error:
                sys.exit("forked child" not in str(error))
            sys.exit("no error")

        run_in_child(embed_crops)
    """
    run_forking_script(script, stored_model)
