"""Protects objects that a child process inherits through `os.fork`, which copies locks and sockets but no threads."""

import concurrent.futures.thread  # noqa: F401
import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from edgereid_runtime.errors import EdgeReidError

T = TypeVar("T")

_retained: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()
_condition = threading.Condition()
_deferring_threads: list[int] = []  # one thread id for each open `defer_fork` block
_forking_threads: list[int] = []


class ForkGuard:
    """Detects that the object which holds it is used in a child of the process that created it."""

    def __init__(self) -> None:
        self._process_id = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Indicates whether this process is a forked child of the creating process."""
        return os.getpid() != self._process_id

    def check_not_forked_child(self, object_name: str) -> None:
        """Raises EdgeReidError in a forked child. Call it before acquiring any lock, which may be held indefinitely."""
        if self.is_inherited:
            raise EdgeReidError(
                f"This {object_name} was created in process {self._process_id} and cannot be used in its forked child "
                f'{os.getpid()}. Create it in the process that uses it, and use multiprocessing\'s "spawn" method.'
            )


def prevent_destruction_in_forked_child(resource: T) -> T:
    """Returns `resource`, which no forked child will destroy. Its destructor would join threads that a child lacks."""
    _retained[id(resource)] = resource
    return resource


@contextmanager
def defer_fork() -> Iterator[None]:
    """Makes `os.fork` in other threads wait until the block ends, so that no child inherits the block's locks."""
    thread_id = threading.get_ident()
    with _condition:
        _condition.wait_for(lambda: not _forking_threads or thread_id in _deferring_threads)
        _deferring_threads.append(thread_id)
    try:
        yield
    finally:
        with _condition:
            _deferring_threads.remove(thread_id)
            _condition.notify_all()


def _wait_for_deferrals_before_fork() -> None:
    with _condition:
        _forking_threads.append(threading.get_ident())
        _condition.wait_for(lambda: set(_deferring_threads) <= set(_forking_threads))


def _notify_parent_threads_after_fork() -> None:
    with _condition:
        _forking_threads.remove(threading.get_ident())
        _condition.notify_all()


def _reset_child_state_after_fork() -> None:
    global _condition
    _condition = threading.Condition()
    _forking_threads.clear()
    _deferring_threads[:] = [thread_id for thread_id in _deferring_threads if thread_id == threading.get_ident()]
    for resource in _retained.values():
        # Interpreter shutdown would release a reference that any Python object holds.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))


# `before` hooks run in reverse order of registration. Those of concurrent.futures and logging, imported above, must run
# after this one, because they acquire locks that a `defer_fork` block may need.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_deferrals_before_fork,
        after_in_parent=_notify_parent_threads_after_fork,
        after_in_child=_reset_child_state_after_fork,
    )
