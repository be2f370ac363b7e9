"""A Recognizer that a child process inherits through fork."""

import os

import pytest
from support.fork import run_forking_script


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_recognizer_update_raises_in_forked_child_and_still_works_in_parent(stored_model, tmp_path):
    script = """
        import itertools
        import numpy as np
        from edgereid import Recognizer
        from edgereid_runtime.images.generated import draw_test_images

        recognizer = Recognizer(Embedder(sys.argv[1], threads=2), sys.argv[2])
        door, frame = recognizer.camera("door"), draw_test_images(80, 40)[0]
        frame_indices = itertools.count()

        def run_updates():
            for shift in [0, 6, 12, *[0] * 12]:  # a static box would create no identity
                pixels, box = np.pad(frame, ((0, 0), (shift, 12 - shift), (0, 0))), [2 + shift, 4, 34 + shift, 76]
                people = door.update(pixels, [box], [1], color="rgb", time=next(frame_indices) / 10)
            return people

        def update_and_close():
            with recognizer:
                try:
                    run_updates()
                except EdgeReidError as error:
                    sys.exit("forked child" not in str(error))
            sys.exit("no error")

        expected = run_updates()
        run_in_child(update_and_close)
        assert run_updates() == expected != [None]
        recognizer.close()
    """
    run_forking_script(script, stored_model, tmp_path / "people.db")
