"""Defines `Recognizer`, the public interface to multi-camera re-identification."""

import math
import numbers
import os
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from edgereid_runtime.detection.detector import Detector
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.gallery import Gallery, open_sync_client
from edgereid_runtime.gallery.repository import normalize_and_validate_name
from edgereid_runtime.gallery.storage.factory import Location
from edgereid_runtime.images.boxes import FrameCrops, normalize_and_deduplicate_track_ids, parse_scores
from edgereid_runtime.images.preprocessing import Color, Crop
from edgereid_runtime.recognition.config import RecognizerConfig
from edgereid_runtime.recognition.events import Event, FrameResult, Person
from edgereid_runtime.recognition.pipeline import Pipeline
from edgereid_runtime.recognition.track_manager import TrackedFrame
from edgereid_runtime.system.fork import ForkGuard
from edgereid_runtime.tracking.frame_tracker import DEFAULT_DETECTION_RATE, FrameTracker, validate_detection_rate

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import ArrayLike

TrackIds: TypeAlias = "Iterable[Hashable] | None"
CameraInput: TypeAlias = "tuple[Crop, ArrayLike, TrackIds] | tuple[Crop, ArrayLike, TrackIds, ArrayLike | None]"

_MAX_TIMESTAMP = 7e9  # seconds; a date in milliseconds is far beyond it


class Recognizer:
    """Associates the tracks of any number of cameras with identities. It needs no labels and no threshold.

    It relies on appearance, which is mostly clothing, so an id lasts hours, not weeks. Use it in a `with`
    block, or call `close`. Each camera may have a thread of its own.

    Args:
        model: The path of a model, or an `Embedder`, which sets the device, backend and threads.
        gallery: The path of a file, a `postgresql://` URL, an open `Gallery`, or None for a gallery in memory.
        detector: The path of an exported detector, or a `Detector`. Only `Camera.process_frame` and `process_frames`
            need one.
        detection_rate: The maximum number of detections per second on each camera, or None to detect in every frame.
        on_event: Is called with each `Event`, in order, from inside `update` and `close`. Calls never overlap, and
            a slow one delays only the thread that makes it.
        budget: The maximum number of crops to embed in one update, new tracks first. By default there is no limit.
        forget_after: The TTL of unnamed people, in seconds from their last sighting, or None to keep them. "auto" is
            24 hours, or any longer TTL that the gallery has stored for a person. Named people never expire.
        keep_crops: Whether to enable the gallery's crop storage, so that it can migrate to another model.
        config: The settings of association. The defaults suit any frame rate.

    Attributes:
        embedder (Embedder): The model. It is closed with the recognizer, unless you passed it in.
        detector (Detector | None): The detector. It is closed likewise.
        gallery (Gallery): Lists, names, merges and erases people. It is closed likewise.

    Raises:
        EdgeReidError: The model, the detector or the gallery cannot be opened, the model and the gallery are of
            different embedding spaces, or `budget`, `forget_after` or `detection_rate` is not positive.
        CheckError: The model's self-test failed.
    """

    def __init__(
        self,
        model: "str | os.PathLike[str] | Embedder",
        gallery: "Location | Gallery" = None,
        *,
        detector: "str | os.PathLike[str] | Detector | None" = None,
        detection_rate: float | None = DEFAULT_DETECTION_RATE,
        on_event: "Callable[[Event], object] | None" = None,
        budget: int | None = None,
        forget_after: float | Literal["auto"] | None = "auto",
        keep_crops: bool = False,
        config: RecognizerConfig | None = None,
    ) -> None:
        if budget is not None and not (isinstance(budget, numbers.Integral) and budget >= 1):
            raise EdgeReidError(f"`budget=...` must be a whole number of crops, 1 or more, not {budget!r}.")
        if forget_after not in (None, "auto") and not (isinstance(forget_after, numbers.Real) and forget_after > 0):
            raise EdgeReidError(f"`forget_after=...` must be a positive number of seconds, not {forget_after!r}.")
        if isinstance(forget_after, numbers.Real):
            forget_after = None if forget_after == math.inf else float(forget_after)
        if not isinstance(config, RecognizerConfig | None):
            raise EdgeReidError(f"`config` must be a RecognizerConfig, got {type(config).__name__}.")
        validate_detection_rate(detection_rate)
        with ExitStack() as owned:
            self.detector = (
                owned.enter_context(Detector(detector)) if isinstance(detector, str | os.PathLike) else detector
            )
            self._frame_tracker = FrameTracker(self.detector, detection_rate) if self.detector else None
            self._last_people: dict[str, dict[int, Person | None]] = {}  # by camera and track id
            self.embedder = model if isinstance(model, Embedder) else owned.enter_context(Embedder(model))
            if not isinstance(gallery, Gallery):
                gallery = owned.enter_context(Gallery(gallery, self.embedder, keep_crops=keep_crops))
            if gallery.space != self.embedder.manifest.space:
                raise EdgeReidError(
                    f"`gallery` was opened for another model: its embedding space is {gallery.space}, and that of "
                    f"`model` is {self.embedder.manifest.space}. Open the Gallery with the same Embedder."
                )
            if keep_crops and not gallery.keep_crops:
                raise EdgeReidError("`keep_crops=True` needs a `gallery` that was also opened with `keep_crops=True`.")
            self.gallery = gallery
            self.embedder.warm_up()
            client = open_sync_client(gallery)
            owned.callback(client.close)
            weakref.finalize(self, client.request_shutdown).atexit = False
            self._pipeline = Pipeline(
                client, self.embedder, config or RecognizerConfig(), on_event, forget_after, budget
            )
            self._owned, self._fork_guard = owned.pop_all(), ForkGuard()

    def camera(self, name: str) -> "Camera":
        """Returns the camera of that name.

        Args:
            name: Text that is not empty. Keep it the same from run to run, since its statistics are stored under it.

        Returns:
            An object whose `update` takes that camera's frames.

        Raises:
            EdgeReidError: The name is not valid.
        """
        return Camera(self, normalize_and_validate_name(name))

    def update(
        self, frames: Mapping[str, CameraInput], *, color: Color | None = None, time: float | None = None
    ) -> dict[str, list[Person | None]]:
        """Takes a frame from each of several cameras, whose crops then share calls of the model and the budget.

        Args:
            frames: For each camera's name, a tuple of the frame, boxes, track ids and optionally scores, as
                `Camera.update` takes them.
            color: The channel order of color arrays, "rgb" or "bgr".
            time: The frames' time in seconds, as for `Camera.update`.

        Returns:
            For each camera's name, what `Camera.update` returns.

        Raises:
            EdgeReidError: As for `Camera.update`, or `frames` is not such a mapping.
            CheckError: The model gave a non-finite or zero vector.
        """
        if not isinstance(frames, Mapping) or not all(_is_camera_input(value) for value in frames.values()):
            raise EdgeReidError(
                f"`frames` must be {{camera name: (frame, boxes, track_ids)}}, not this {type(frames).__name__}. "
                "For one camera, call recognizer.camera(name).update(frame, boxes, track_ids)."
            )
        cameras = {normalize_and_validate_name(name): tracked for name, tracked in frames.items()}
        return dict(zip(frames, self._update(cameras, color, time), strict=True))

    def process_frames(
        self, frames: Mapping[str, Crop], *, color: Color | None = None, time: float | None = None
    ) -> dict[str, FrameResult]:
        """Processes a frame from each of several cameras, with detection and embedding batched across them.

        Args:
            frames: The frame of each camera, by name.
            color: The channel order of color arrays, "rgb" or "bgr".
            time: The frames' time in seconds, as for `Camera.process_frame`.

        Returns:
            The result of each camera, by name.

        Raises:
            EdgeReidError: As for `Camera.process_frame`, or `frames` is not a mapping.
            CheckError: The model or the detector gave a non-finite value.
        """
        if self._frame_tracker is None:
            raise EdgeReidError(
                "Processing a frame needs a detector, and `detector` is None. Pass Recognizer(..., "
                'detector="detector.onnx"), or call `update` with the boxes of your own tracker.'
            )
        if not isinstance(frames, Mapping):
            raise EdgeReidError(
                f"`frames` must be {{camera name: frame}}, got {type(frames).__name__}. "
                "For one camera, call recognizer.camera(name).process_frame(frame)."
            )
        _validate_time(time)
        self._fork_guard.check_not_forked_child("Recognizer")
        names = {key: normalize_and_validate_name(key) for key in frames}
        named_frames = {names[key]: frame for key, frame in frames.items()}
        tracked_frames = self._frame_tracker.track_frames(named_frames, color, time)
        tracked = {name: frame.tracked.select_confirmed() for name, frame in tracked_frames.items()}
        # An extrapolated box makes a poor crop, so only detected boxes are identified.
        updates = {
            name: (named_frames[name], tracked[name].boxes, tracked[name].track_ids, tracked[name].scores)
            for name, frame in tracked_frames.items()
            if not frame.is_predicted
        }
        if updates:
            for name, people in zip(updates, self._update(updates, color, time), strict=True):
                self._last_people[name] = dict(zip(tracked[name].track_ids.tolist(), people, strict=True))
        results = {}
        for key, name in names.items():
            boxes, scores, track_ids, _ = tracked[name]
            people_by_track = self._last_people.get(name, {})
            results[key] = FrameResult(boxes, scores, track_ids, list(map(people_by_track.get, track_ids.tolist())))
        return results

    def resolve(self, id: int) -> int:
        """Returns the id that an earlier one has become through merges.

        Args:
            id: An id that was reported, in this run or an earlier one.

        Returns:
            The person's present id. An id that was never merged, or whose person is erased, comes back as it is.
                `Gallery.resolve` returns None for an erased one.

        Raises:
            EdgeReidError: The id is not a whole number.
        """
        if not isinstance(id, numbers.Integral):
            raise EdgeReidError(f"`id` must be a whole number, not {id!r}.")
        self._fork_guard.check_not_forked_child("Recognizer")
        return self._pipeline.resolve_id(id)

    def recluster(self) -> None:
        """Clusters all tracks in the `clustering_window` together, and reports the merges and reassignments.

        An update clusters only the tracks that resemble its own, so this gives the most accurate ids. Its time and
        memory grow with the square of the number of tracks, of which it takes the latest 8,192.
        """
        self._fork_guard.check_not_forked_child("Recognizer")
        self._pipeline.recluster()

    def close(self) -> None:
        """Ends all tracks, calls `recluster`, commits the queued changes, and closes what the recognizer opened.

        Raises:
            EdgeReidError: The gallery's file or server cannot be written, so that changes are lost.
        """
        if not self._fork_guard.is_inherited:  # the tracks and connections are the parent's
            for name in list(self._last_people):
                self._remove_tracked_camera(name)
            self._pipeline.close(self._owned)

    def __enter__(self) -> "Recognizer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _remove_tracked_camera(self, name: str) -> None:
        if self._frame_tracker:
            self._frame_tracker.remove_camera(name)
            self._last_people.pop(name, None)

    def _update(
        self, frames: Mapping[str, CameraInput], color: Color | None, time: float | None
    ) -> list[list[Person | None]]:
        _validate_time(time)
        self._fork_guard.check_not_forked_child("Recognizer")
        checked = {}
        for name, (frame, boxes, track_ids, *scores) in frames.items():
            crops = FrameCrops(frame, boxes, color)
            ids = normalize_and_deduplicate_track_ids(track_ids, crops.count)
            checked[name] = TrackedFrame(crops, ids, parse_scores(scores[0] if scores else None, crops.count))
        return self._pipeline.update(checked, None if time is None else float(time))


class Camera:
    """Takes the frames of one camera, from one thread at a time. Get it from `Recognizer.camera`.

    Attributes:
        name: The camera's name.
    """

    def __init__(self, recognizer: Recognizer, name: str) -> None:
        self._recognizer, self.name = recognizer, name

    def update(
        self,
        frame: Crop,
        boxes: "ArrayLike",
        track_ids: Iterable[Hashable] | None,
        *,
        scores: "ArrayLike | None" = None,
        color: Color | None = None,
        time: float | None = None,
    ) -> list[Person | None]:
        """Identifies the person in each of a tracker's boxes in a video frame.

        Call it for every frame, with or without boxes. Invalid input changes nothing.

        Args:
            frame: The whole picture, as a uint8 array ([H, W, 3], [H, W, 4] or gray), a PIL image or a path.
            boxes: Up to 2,048 boxes [N, 4], each x1, y1, x2, y2 in pixels, as a list, an array or a torch tensor.
            track_ids: The tracker's id for each box, [N] numbers or strings. A box whose id is -1, None or NaN is
                untracked. With `track_ids=None` every box is.
            scores: The detector's confidence in each box, [N] from 0 to 1. It weights the crops, and a track of low
                confidence creates no identity.
            color: The channel order of a color array, "rgb" or "bgr". Other frames need none.
            time: The frame's time in seconds, for recordings. It is stored as first and last seen, and people whom
                only this recognizer has seen also expire by it. By default it is the current time, and frames count as
                at least 1/30 s apart.

        Returns:
            For each box, in the order given, its person. That is None for an untracked box, and while a track is
                undecided, which is usually for its first 0.2 seconds, and until its box is 40 pixels high. No two
                boxes get the same person.

        Raises:
            EdgeReidError: There is not one id and score for each box, the frame or the boxes are ones that
                `Embedder.embed_boxes` refuses, `time` is not in seconds, or the recognizer is closed. A gallery that
                cannot be written raises nothing here: it is logged, and the changes wait in memory.
            CheckError: The model gave a non-finite or zero vector.
        """
        (people,) = self._recognizer._update({self.name: (frame, boxes, track_ids, scores)}, color, time)
        return people

    def process_frame(self, frame: Crop, *, color: Color | None = None, time: float | None = None) -> FrameResult:
        """Detects, tracks and identifies the people in a video frame. The recognizer needs a `detector`.

        Call it for every frame, instead of `update`. It runs the detector at most `detection_rate` times per second,
        and not while the scene is empty and still. A person's box appears with their second detection.

        Args:
            frame: The whole picture, as a uint8 array ([H, W, 3], [H, W, 4] or gray), a PIL image or a path.
            color: The channel order of a color array, "rgb" or "bgr". Other frames need none.
            time: The frame's time in seconds, as for `update`. Pass it for a recording. Without it, frames that arrive
                faster than 30 per second are tracked as if they were 1/30 s apart.

        Returns:
            The boxes, with their scores, track ids and people.

        Raises:
            EdgeReidError: The recognizer has no detector or is closed, the frame cannot be read, or `time` is not in
                seconds.
            CheckError: The model or the detector gave a non-finite value.
        """
        return self._recognizer.process_frames({self.name: frame}, color=color, time=time)[self.name]

    def close(self) -> None:
        """Ends the camera's tracks, with their events, as when its stream stops. Later frames start new tracks."""
        if not self._recognizer._fork_guard.is_inherited:
            self._recognizer._remove_tracked_camera(self.name)
            self._recognizer._pipeline.close_camera(self.name)


def _validate_time(time: float | None) -> None:
    if time is not None and not (isinstance(time, numbers.Real) and abs(time) < _MAX_TIMESTAMP):
        raise EdgeReidError(f"`time` must be a number of seconds, such as time.time() gives, not {time!r}.")


def _is_camera_input(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str) and len(value) in (3, 4)
