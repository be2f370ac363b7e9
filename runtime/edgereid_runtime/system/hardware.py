"""Queries the host's CPU cores and a Jetson's power mode."""

import os
import re
import shutil
import subprocess
from pathlib import Path

_CPU_DIRECTORY = Path("/sys/devices/system/cpu")


def count_usable_cores() -> int:
    """Returns the number of physical cores, capped by this process's CPU affinity."""
    import psutil

    core_count: int = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(core_count, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else core_count


def count_offline_cores() -> int:
    """Returns the number of cores that are present but offline on Linux, as in a Jetson's lower power modes."""
    try:
        return _count_cores_in_cpu_list(_CPU_DIRECTORY / "present") - _count_cores_in_cpu_list(
            _CPU_DIRECTORY / "online"
        )
    except (OSError, ValueError):
        return 0


def read_jetson_power_mode() -> str | None:
    """Returns the name of a Jetson's nvpmodel power mode, such as "15W", or None on any other machine."""
    executable = shutil.which("nvpmodel") or shutil.which("nvpmodel", path="/usr/sbin")
    if not executable:
        return None
    output = subprocess.run([executable, "-q"], capture_output=True, text=True, check=False).stdout
    match = re.search(r"Power Mode:\s*(.+)", output)
    return match[1] if match else "unknown"


def _count_cores_in_cpu_list(path: Path) -> int:
    """Counts the cores in a sysfs CPU list, such as 0-3,6."""
    ranges = [text.split("-") for text in path.read_text().split(",")]
    return sum(int(bounds[-1]) - int(bounds[0]) + 1 for bounds in ranges)
