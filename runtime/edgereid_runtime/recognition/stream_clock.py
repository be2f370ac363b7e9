"""Measures elapsed time from the caller's timestamps, for expiry in recordings that play faster than real time."""

import time
from collections import deque

from edgereid_runtime.gallery.storage.clock import get_uptime_seconds

WINDOW_SIZE = 16  # distinct timestamps that must confirm a jump
MAX_STEP_S = 60  # a larger step is a jump
MAX_JUMP_S = 365 * 86400  # a larger jump is a change of epoch
MAX_DATE_DRIFT_S = 1.0


class StreamClock:
    """Accumulates the time by which timestamps advance. Since expiry deletes data, it underestimates.

    A step counts once the next timestamp confirms it, and a jump once `WINDOW_SIZE` do. A change of epoch, a jump
    backward and a jump of the system date add no time.

    Attributes:
        elapsed: The confirmed elapsed seconds. It never decreases.
    """

    def __init__(self) -> None:
        self.elapsed = 0.0
        self._confirmed = 0.0  # the timestamp that corresponds to `elapsed`
        self._window: deque[float] = deque(maxlen=WINDOW_SIZE)
        self._boot_date = time.time() - get_uptime_seconds()

    def advance(self, timestamp: float) -> float:
        """Records an update's timestamp, and returns an upper bound on the elapsed time at that update."""
        window, previous_boot_date, self._boot_date = self._window, self._boot_date, time.time() - get_uptime_seconds()
        if not window or self._boot_date - previous_boot_date > MAX_DATE_DRIFT_S:
            window.extend([timestamp] * WINDOW_SIZE)
            self._confirmed = timestamp
        elif timestamp != window[-1]:
            window.append(timestamp)
        confirmed, highest = min(timestamp, window[-2], min(window) + MAX_STEP_S), max(window)
        if 0 < confirmed - self._confirmed <= MAX_JUMP_S:
            self.elapsed += confirmed - self._confirmed
        if confirmed > self._confirmed or highest < self._confirmed - MAX_STEP_S:
            self._confirmed = confirmed
        return self.elapsed + max(0, highest - self._confirmed)
