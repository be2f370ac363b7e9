"""Derives the final identity of each box from a recognizer's events."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from edgereid_runtime.arrays import Array
from edgereid_runtime.recognition.events import Event

UNDECIDED = -1


class FinalIds(NamedTuple):
    """Holds the final identity id of N boxes, or `UNDECIDED`, and whether an ID switch followed on each box's track."""

    ids: Array
    precedes_id_switch: Array


class EventLog:
    """Records events. Pass `handle_event` as the recognizer's `on_event`."""

    def __init__(self) -> None:
        self._track_events: dict[tuple[str, Hashable], list[Event]] = defaultdict(list)
        self._merge_targets: dict[int, int] = {}
        self._names: dict[int, str] = {}

    def handle_event(self, event: Event) -> None:
        """Records an event, and the name in it."""
        if (person := event.person) and person.name is not None:
            self._names.pop(person.id, None)  # reinserted last, so that the latest name takes precedence after a merge
            self._names[person.id] = person.name
        if event.camera is not None:
            self._track_events[event.camera, event.track].append(event)
        elif person and event.previous_id is not None:
            self._merge_targets.pop(person.id, None)  # a shared gallery can reverse a merge's direction
            self._merge_targets[event.previous_id] = person.id

    def get_names(self) -> dict[int, str]:
        """Returns the names of the identities that have one, by final id."""
        return {self.resolve_id(identity_id): name for identity_id, name in self._names.items()}

    def resolve_id(self, identity_id: int) -> int:
        """Returns an id after all merges, even if the identity has since expired."""
        while identity_id in self._merge_targets:
            identity_id = self._merge_targets[identity_id]
        return identity_id

    def compute_final_ids(self, camera: str, track_ids: Array, times: Array, live_ids: Array) -> FinalIds:
        """Returns the final ids of one camera's N boxes, given the `time` and the id of each box's update.

        Boxes that no event describes, such as those of a short occlusion, keep their track's previous id.
        """
        ids, precedes_id_switch = np.full(len(times), UNDECIDED), np.zeros(len(times), bool)
        for track_id, rows in group_row_indices_by_value(track_ids).items():
            track_times, first = times[rows], 0  # `first` is the first box since the track id was last reused
            for event in self._track_events[camera, track_id]:
                assert event.start_time is not None
                start, end = bisect_left(track_times, event.start_time), bisect_right(track_times, event.time)
                identity_id = self.resolve_id(event.person.id) if event.person else UNDECIDED
                ids[rows[start : end if event.kind == "reassignment" else None]] = identity_id
                if event.swapped:
                    precedes_id_switch[rows[first:start]] = True
                if event.kind == "departure":
                    ids[rows[end:]], first = UNDECIDED, end
        order = np.lexsort((live_ids == UNDECIDED, ids, times))
        is_duplicate = (np.diff(times[order]) == 0) & (np.diff(ids[order]) == 0)
        ids[order[1:][is_duplicate]] = UNDECIDED  # of two boxes in a frame, the one that had a live id keeps it
        return FinalIds(ids, precedes_id_switch)


def group_row_indices_by_value(values: Array) -> dict[int, Array]:
    """Maps each distinct value of an integer array to its row indices, in ascending order."""
    order = np.argsort(values, kind="stable")
    unique_values, start_indices = np.unique(values[order], return_index=True)
    return dict(zip(unique_values.tolist(), np.split(order, start_indices[1:]), strict=False))
