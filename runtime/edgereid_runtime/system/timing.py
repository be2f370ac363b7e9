"""Measures wall-clock durations, in seconds. It needs only the standard library."""

import time
from collections.abc import Callable, Sequence
from typing import Any


class Stopwatch:
    """A context manager that adds the duration of each `with` block to `seconds`."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> "Stopwatch":
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._start


def time_call(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> float:
    """Returns the duration of one call of `function`."""
    with Stopwatch() as stopwatch:
        function(*args, **kwargs)
    return stopwatch.seconds


def time_interleaved(functions: Sequence[Callable[[], object]], round_count: int) -> list[list[float]]:
    """Returns `round_count` durations for each function. Calls alternate, so that a change in load affects all."""
    rounds = [[time_call(function) for function in functions] for _ in range(round_count)]
    return [list(durations) for durations in zip(*rounds, strict=True)]
