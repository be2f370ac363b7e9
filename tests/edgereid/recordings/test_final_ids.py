"""How scripted events determine the final id of each box."""

import numpy as np
import pytest

from edgereid import Event, Person
from edgereid.recordings.final_ids import UNDECIDED, EventLog


def build_event(kind, start_time, time, identity_id, track=1, **details):
    person = identity_id and Person(identity_id, None, False)
    return Event(kind, time, None if kind == "merge" else "door", track, person, start_time=start_time, **details)


ARRIVAL = build_event("arrival", 0, 1, 7)
SWAP = build_event("correction", 2, 3, 8, previous_id=7, swapped=True)
CASES = {
    "decided": ([ARRIVAL, build_event("departure", 0, 3, 7)], [7, 7, 7, 7], 0),
    "track id reused": (
        [build_event("departure", 0, 1, None), build_event("arrival", 2, 3, 8), build_event("departure", 2, 3, 8)],
        [UNDECIDED, UNDECIDED, 8, 8],
        0,
    ),
    "corrected": ([ARRIVAL, build_event("correction", 0, 2, 8, previous_id=7)], [8, 8, 8, 8], 0),
    "ID switch": ([ARRIVAL, SWAP, build_event("departure", 2, 3, 8)], [7, 7, 8, 8], 2),
    "merged": ([ARRIVAL, SWAP, build_event("merge", None, 3, 5, previous_id=7)], [5, 5, 8, 8], 2),
    "reassigned": ([ARRIVAL, SWAP, build_event("reassignment", 0, 1, 9, previous_id=7)], [9, 9, 8, 8], 2),
    "ended undecided": (
        [ARRIVAL, build_event("departure", 2, 3, None, previous_id=7, swapped=True)],
        [7, 7, UNDECIDED, UNDECIDED],
        2,
    ),
}


def compute_final_ids(events, track_ids, times, live_ids):
    log = EventLog()
    for event in events:
        log.handle_event(event)
    return log.compute_final_ids("door", *map(np.array, (track_ids, times, live_ids)))


@pytest.mark.parametrize(("events", "expected_ids", "switch_index"), CASES.values(), ids=CASES)
def test_final_id_follows_last_event_that_describes_box(events, expected_ids, switch_index):
    final = compute_final_ids(events, [1] * 4, range(4), [UNDECIDED] * 4)
    assert final.ids.tolist() == expected_ids
    assert final.precedes_id_switch.tolist() == [index < switch_index for index in range(4)]


def test_box_with_live_id_keeps_final_id_that_another_box_in_frame_shares():
    events = [ARRIVAL, build_event("return", 1, 1, 7, track=2)]
    final = compute_final_ids(events, [1, 1, 2], [0, 1, 1], [7, UNDECIDED, 7])
    assert final.ids.tolist() == [7, UNDECIDED, 7]
