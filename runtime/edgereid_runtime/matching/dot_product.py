"""Computes matrix products on a thread pool that does not busy-wait.

After a product, numpy's BLAS threads spin for 0.1 s on the cores that the next frame needs. So BLAS is limited to the
calling thread, and large products are split across a pool whose idle threads sleep.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from edgereid_runtime.arrays import Floats
from edgereid_runtime.system.fork import ForkGuard, defer_fork
from edgereid_runtime.system.hardware import count_usable_cores

_MIN_PARALLEL_MULTIPLICATIONS = 2**20  # below this, waking a thread takes longer than the product
_BLOCK_ROWS = 4096
_BLAS_LOCK = threading.Lock()  # the limit is process-wide, so the thread that sets it must also restore it


class ParallelDotProduct:
    """Computes `rows @ others.T` on `threads` threads. Call it inside `limit_blas_threads`."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads or count_usable_cores()
        self._create_pool()

    def __call__(self, rows: Floats, others: Floats) -> Floats:
        """Returns float32 [N, M] for `rows` [N, E] and `others` [M, E]."""
        if self._fork_guard.is_inherited:  # the pool would queue work for the parent's threads
            self._create_pool()
        products = np.empty((len(rows), len(others)), np.float32)
        starts = iter(
            range(0, len(others), _BLOCK_ROWS)
        )  # shared, so that a thread that starts late takes fewer blocks

        def compute_blocks() -> None:
            """Computes blocks of the products until `starts` is exhausted."""
            for start in starts:
                block = slice(start, start + _BLOCK_ROWS)
                np.matmul(rows, others[block].T, out=products[:, block])

        worker_count = self._threads - 1 if len(rows) * others.size >= _MIN_PARALLEL_MULTIPLICATIONS else 0
        futures = []
        with suppress(RuntimeError):  # once the main thread has returned, a pool rejects new tasks
            futures = [self._pool.submit(compute_blocks) for _ in range(worker_count)]
        compute_blocks()
        for future in futures:
            future.result()
        return products

    def close(self) -> None:
        """Stops the thread pool."""
        if not self._fork_guard.is_inherited:
            self._pool.shutdown()

    def _create_pool(self) -> None:
        self._pool = ThreadPoolExecutor(max(1, self._threads - 1), "edgereid-search")
        self._fork_guard = ForkGuard()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limits numpy's BLAS to one thread during the block. It holds a process-wide lock, and is not reentrant."""
    with defer_fork(), _BLAS_LOCK, _get_blas_controller().limit(limits=1):
        yield


@cache
def _get_blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
