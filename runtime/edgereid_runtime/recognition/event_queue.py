"""Delivers events in order, once the gallery has committed the identities that they refer to."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

from edgereid_runtime.recognition.events import Event


class EventQueue:
    """Queues events. `add_event` and `release_events` need the recognizer's lock, and delivery must not hold it.

    Attributes:
        uncommitted_ids: The new ids that a crash could still lose, and that must not be reported yet.
    """

    def __init__(self, on_event: Callable[[Event], object] | None) -> None:
        self.uncommitted_ids: set[int] = set()
        self._on_event = on_event
        self._events: deque[Event] = deque()
        self._released: deque[Event] = deque()
        self._delivery_lock = threading.RLock()
        self._is_delivering = False

    def add_event(self, event: Event) -> None:
        """Queues an event."""
        if self._on_event:
            self._events.append(event)

    def release_events(self) -> None:
        """Makes events available for delivery, up to the first whose id is not stored yet."""
        while self._events and self._is_ready(self._events[0]):
            self._released.append(self._events.popleft())

    def deliver_events(self) -> None:
        """Calls `on_event` with each released event, unless a call is in progress, whose thread then does so.

        If the callback raises, the later events remain queued.
        """
        while self._on_event and self._released and not self._is_delivering and self._delivery_lock.acquire(False):
            try:
                self._is_delivering = True
                if self._released:
                    self._on_event(self._released.popleft())
            finally:
                self._is_delivering = False
                self._delivery_lock.release()

    def deliver_all_events(self, waits_for_callbacks: bool) -> None:
        """Like `deliver_events`, but raises only after the last event. It may wait for other threads' callbacks."""
        errors = []
        with self._delivery_lock if waits_for_callbacks else nullcontext():
            while self._released and not self._is_delivering:
                try:
                    self.deliver_events()
                except Exception as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def _is_ready(self, event: Event) -> bool:
        return (event.person.id if event.person else event.previous_id) not in self.uncommitted_ids
