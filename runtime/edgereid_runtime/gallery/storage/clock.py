"""Implements gallery time, the monotonic clock by which rows expire on devices whose date can be wrong.

Gallery time advances with the machine's uptime, so a change of the date does not affect it. It stops while the machine
is off, and only the date measures that gap. A row that has expired by the date alone is hidden, and reappears if the
date is corrected. It is deleted when it expires in gallery time, or when the next boot confirms the date.
"""

import platform
import sys
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

_MIN_VALID_DATE_S = 1_577_836_800  # 2020: an earlier date means that the clock was never set
_MIN_BOOT_DURATION_S = 60
_MIN_DATE_JUMP_S = 60
_CONFIRMATION_GAP_S = 3600  # a clock that restarts at the same wrong date on each boot has not advanced this far
_PERSIST_INTERVAL_S = 600  # a power loss delays deletion by at most this


class Boot(NamedTuple):
    """Holds the clock state of one boot, in seconds. It is a row of the table `boots`, by column name."""

    number: int  # increases with each boot
    name: str  # the boot id
    machine: str  # the host name
    started: float  # the gallery time at an uptime of 0
    time: float  # the gallery time of this state
    date: float  # the system date of this state
    best_date: float  # `date` if it is valid, else the last valid date plus the gallery time since

    @classmethod
    def from_date(cls, date: float, name: str = "") -> "Boot":
        """Returns boot 0 of a clock whose gallery time equals `date`."""
        return cls(number=0, name=name, machine="", started=0, time=date, date=date, best_date=date)


BOOT_COLUMNS = ", ".join(Boot._fields)


def get_current_boot(last: Boot) -> Boot:
    """Returns this machine's current clock state, continued from `last`, the most recently persisted one."""
    boot_id, machine, uptime, date = get_boot_id(), platform.node(), get_uptime_seconds(), time.time()
    if last.name == boot_id:
        number, started = last.number, last.started
        now = max(last.time, started + uptime)
    else:
        # All of this machine's uptime has elapsed since `last`. Another machine may have booted long before `last`,
        # and host names are not unique, so a valid date bounds the elapsed time.
        elapsed_by_date = max(_MIN_BOOT_DURATION_S, date - last.date) if date > _MIN_VALID_DATE_S else uptime
        elapsed = min(uptime, elapsed_by_date) if last.machine == machine else 0
        now = last.time + elapsed
        number, started = last.number + 1, now - uptime
    best_date = date if date > _MIN_VALID_DATE_S else last.best_date + now - last.time
    return Boot(number, boot_id, machine, started, now, date, best_date)


def has_date_advanced_after_reboot(now: Boot, last: Boot) -> bool:
    """Returns whether a later boot's date has advanced from `last.date`, which shows that it was not in the future."""
    return now.name != last.name and last.date > _MIN_VALID_DATE_S and now.date - last.date > _CONFIRMATION_GAP_S


def should_persist_boot(now: Boot, last: Boot) -> bool:
    """Returns whether to persist `now`: after a reboot, a date jump, or 10 minutes since `last`."""
    date_jump = (now.date - now.time) - (last.date - last.time)
    return now.name != last.name or now.time - last.time > _PERSIST_INTERVAL_S or abs(date_jump) > _MIN_DATE_JUMP_S


def compute_expiry_cutoffs(boots: Sequence[Boot]) -> dict[int, float]:
    """Returns, by boot number, the `expires` value up to which rows count as expired. `boots[-1]` is the current."""
    *earlier_boots, now = boots
    cutoffs = {boot.number: now.time for boot in boots}
    for boot in earlier_boots:
        if boot.date > _MIN_VALID_DATE_S:
            time_by_date = boot.time + now.best_date - boot.date
            cutoffs[boot.number] = max(now.time, time_by_date)
    return cutoffs


def get_uptime_seconds() -> float:
    """Returns the seconds since the machine booted, including time in suspend."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    else:  # noqa: RET505 - mypy narrows platforms only through else
        return time.monotonic()


@cache
def get_boot_id() -> str:
    """Returns an id that is the same in every process until the machine reboots."""
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    else:  # noqa: RET505
        import psutil

        return str(round(psutil.boot_time()))
