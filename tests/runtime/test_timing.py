"""The timing helpers, on a fake clock."""

from types import SimpleNamespace

import pytest

from edgereid_runtime.system import timing


@pytest.fixture
def advance_clock(monkeypatch):
    steps = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(steps)))
    return steps.append


def test_stopwatch_accumulates_only_time_inside_blocks(advance_clock):
    stopwatch = timing.Stopwatch()
    for seconds in 1, 2:
        with stopwatch:
            advance_clock(seconds)
        advance_clock(10)
    assert stopwatch.seconds == 3


def test_time_interleaved_alternates_calls_and_groups_durations_by_function(advance_clock):
    durations = iter(range(1, 7))
    assert timing.time_interleaved([lambda: advance_clock(next(durations))] * 2, 3) == [[1, 3, 5], [2, 4, 6]]
