"""Runs cleanup code before a termination signal ends the process."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """Raises SystemExit in the block on SIGTERM or SIGHUP, then ends the process with that signal.

    It has no effect outside the main thread, or on a signal that the application handles or ignores.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        signal_number
        for signal_number in _SIGNALS
        if is_main_thread and signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    received_signals: list[int] = []

    def restore_handlers() -> None:
        for signal_number in signal_numbers:
            if signal.getsignal(signal_number) is handle_signal:
                signal.signal(signal_number, signal.SIG_DFL)

    def handle_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        if (
            len(received_signals) == 1
        ):  # `timeout` sends the signal twice, and the second must not interrupt the cleanup
            raise SystemExit(128 + signal_number)

    try:
        for signal_number in signal_numbers:
            signal.signal(signal_number, handle_signal)
        yield
    finally:
        restore_handlers()
        if received_signals:
            signal.raise_signal(received_signals[0])
