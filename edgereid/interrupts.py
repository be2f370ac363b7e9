"""Exits without a traceback on Ctrl-C while the CLI imports its modules."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Exits with status 130 on SIGINT inside the block. No cleanup runs, so the block must hold no resources."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread receives signals
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, _handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _handle_interrupt(*_: object) -> None:
    os.write(2, b"Interrupted.\n")
    os._exit(130)
