"""Limits the address space, to check that invalid input is rejected before a large allocation."""

import contextlib
import sys

import psutil
import pytest


@contextlib.contextmanager
def limit_address_space_growth(megabytes=400):
    """Allows the process to map at most `megabytes` more than it has mapped already."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's limit on address space")
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + megabytes * 2**20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
