"""Defines a recognizer's results and events."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from edgereid_runtime.arrays import Array, Floats


@dataclass(frozen=True)
class Person:
    """Identifies the person in a box.

    Attributes:
        id: The person's id in the gallery, which is never reused. `Recognizer.resolve` follows it through merges.
        name: The person's name, or None.
        returning: Whether the identity existed before this track began.
    """

    id: int
    name: str | None
    returning: bool


@dataclass(frozen=True, eq=False)
class FrameResult:
    """Holds the N tracked people of one frame.

    Attributes:
        boxes: The boxes as float32 [N, 4], each x1, y1, x2, y2 in pixels. Between two detections they are extrapolated,
            and may extend beyond the frame.
        scores: The detector's last confidence in each box, as float32 [N].
        track_ids: The id of each box's track on this camera, as int64 [N].
        people: The person in each box, or None while its track is undecided.
    """

    boxes: Floats
    scores: Floats
    track_ids: Array
    people: list[Person | None]


@dataclass(frozen=True)
class Event:
    """Reports a change of a track's identity, or a merge of two identities.

    Attributes:
        kind: "arrival" when a track creates an identity, and "return" when it matches a known one. "correction" when
            a track's identity changes. "departure" when a track ends, decided or not. "reassignment" when clustering
            changes the identity of boxes that are no longer in view. "merge" when two ids prove to be one person.
        time: When the track was last seen, in seconds. For a merge, it is the time of the update.
        camera: The camera's name. It is None for a merge.
        track: The tracker's id. It is None for a merge.
        person: The current person. It is None if the track is undecided.
        previous_id: The id that a correction, reassignment or merge replaced. For a track that ended undecided, it is
            the id that it had before, if any.
        swapped: Whether the track passed to another person at `start_time`, so that its earlier boxes did show
            `previous_id`. Otherwise `previous_id` was a mistake.
        start_time: When the track began, or when it last passed to another person. The event describes the boxes from
            then until `time`. It is None for a merge.
        box: The track's box at `time`, as x1, y1, x2, y2. It is None for a merge.
    """

    kind: Literal["arrival", "return", "correction", "departure", "reassignment", "merge"]
    time: float
    camera: str | None
    track: Hashable | None
    person: Person | None
    previous_id: int | None = None
    swapped: bool = False
    start_time: float | None = None
    box: tuple[float, ...] | None = None
