"""Keeps freed memory in the process during CPU training."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_RETAINING_SETTINGS = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
# Any setting turns off glibc's dynamic thresholds, so these are the values at which they would have settled.
_NORMAL_SETTINGS = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Makes glibc reuse freed activations. By default it unmaps them, so that each step faults in every page again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in _RETAINING_SETTINGS.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in _NORMAL_SETTINGS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
