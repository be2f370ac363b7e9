"""Embeds live tracks over a sliding window. Each frame is encoded once, and its token is cached."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from edgereid_runtime.arrays import Array, Floats, NamedArrays, l2_normalize
from edgereid_runtime.embedding.batching import embed_next_frame_per_history, iter_clip_batches
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import Manifest
from edgereid_runtime.images.boxes import FrameCrops, normalize_and_deduplicate_track_ids
from edgereid_runtime.images.motion import BoxMotion
from edgereid_runtime.images.preprocessing import Color, Crop

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Result:
    """Holds an embedding for each of a frame's N boxes, in input order.

    `Embedder.embed_boxes` and `Tracks.update` return it. An invalid box gets a zero row, which matches no identity.

    Attributes:
        vectors: The embeddings, float32 [N, E], where E is the model's `embedding_width`. Each valid row has unit
            length.
        frames: The number of frames in each embedding, int64 [N]. It is 0 for an invalid box, and at most
            `Tracks.window`.
    """

    vectors: Floats
    frames: Array

    @property
    def valid(self) -> Array:
        """The mask of the boxes that were valid and embedded, as a boolean array [N]."""
        return self.frames > 0

    @classmethod
    def empty(cls, rows: int, width: int) -> "Result":
        """Returns a result in which no row is valid yet.

        Args:
            rows: The number of boxes, N.
            width: The embedding dimension, E.

        Returns:
            A result whose `vectors` and `frames` are all zeros.
        """
        return cls(np.zeros((rows, width), np.float32), np.zeros(rows, np.int64))


@dataclass
class _TrackState:
    tokens: list[Floats] = field(default_factory=list)  # of the window, oldest first
    vector: "Floats | None" = None
    detection_count: int = 0
    last_update: int = 0
    motion: BoxMotion | None = None


class Tracks:
    """Maintains a sliding-window embedding for each track of one camera.

    Get one from `Embedder.tracks` for each camera, and use it from one thread at a time. An update encodes only the new
    crop of each track, and reuses the cached tokens of previous crops. `len(tracks)` is the number of live tracks.

    Args:
        run: The embedder's function that runs one inference. `Embedder.tracks` supplies every argument.
        manifest: The model's manifest.
        max_batch: The maximum number of frames per call of `run`.
        every: The frame stride: only every k-th frame of a track is encoded.
        max_age: A track is deleted once it is absent from more than this many consecutive updates.

    Attributes:
        window (int): The maximum number of frames in a track's embedding. Wait until `Result.frames` reaches it before
            assigning an identity, since a single frame seldom reaches the match threshold.

    Raises:
        EdgeReidError: `every` is less than 1, or `max_age` is negative.
    """

    def __init__(
        self, run: Callable[[NamedArrays], NamedArrays], manifest: Manifest, max_batch: int, every: int, max_age: int
    ) -> None:
        if every < 1:
            raise EdgeReidError(f"`every` must be 1 or more, got {every}.")
        if max_age < 0:
            raise EdgeReidError(f"`max_age` must be 0 or more, got {max_age}.")
        self.window = manifest.track_window
        self._run_graph, self._manifest, self._max_batch = run, manifest, max_batch
        self._every, self._max_age = every, max_age
        self._tracks: dict[Hashable, _TrackState] = {}
        self._update_count = 0

    def update(
        self, frame: Crop, boxes: "ArrayLike", track_ids: Iterable[Hashable] | None, *, color: Color | None = None
    ) -> Result:
        """Adds a video frame, and returns each track's embedding over its latest frames.

        Call it for every frame, with or without boxes, since a track's age is counted in updates. Trackers reuse ids,
        so a track whose box jumps outside the motion gate is reset. An update that raises changes no track.

        Args:
            frame: The full frame, as a uint8 array ([H, W, 3], [H, W, 4] or gray), a PIL image or a path.
            boxes: Up to 2,048 boxes [N, 4], each x1, y1, x2, y2 in pixels, as a list, an array or a torch tensor. An
                invalid box, as `Embedder.embed_boxes` defines it, gets a zero row and never enters a window.
            track_ids: The tracker's id for each box, [N] numbers or strings. A box whose id is -1, None or NaN is
                untracked, and gets a single-frame embedding. With `track_ids=None` every box is untracked.
            color: The channel order of a color array, "rgb" or "bgr". Other frames need none.

        Returns:
            A row for each box, in input order. On a frame that `every` skips, a track repeats its last embedding.

        Raises:
            EdgeReidError: The id and box counts differ, `Embedder.embed_boxes` would reject the frame or the boxes,
                or the embedder is closed.
            CheckError: The model produced a non-finite or zero embedding.
        """
        crops = FrameCrops(frame, boxes, color)
        ids = normalize_and_deduplicate_track_ids(track_ids, crops.count)
        tracks = [self._tracks.get(track_id) or _TrackState() for track_id in ids]
        motions = {}
        for row in crops.valid:
            previous_motion = tracks[row].motion
            motions[row] = BoxMotion.from_box(crops.boxes[row], self._update_count, previous_motion)
            if previous_motion and not previous_motion.is_within_gate(motions[row]):
                tracks[row] = _TrackState()  # the tracker has reused this id

        rows_to_encode = [row for row in crops.valid if tracks[row].detection_count % self._every == 0]
        new_windows = []
        for batch in iter_clip_batches(crops.iter_clips(rows_to_encode), self._manifest, self._max_batch, crops.color):
            histories = [tracks[row].tokens[1 - self.window :] for row in batch.labels]
            new_windows += embed_next_frame_per_history(self._run_graph, self._manifest, histories, batch.frames)

        # State is mutated only from here on, so an update that raises changes no track.
        for row, (tokens, vector) in zip(rows_to_encode, new_windows, strict=True):
            tracks[row].tokens = tokens
            tracks[row].vector = vector if self._manifest.window > 1 else l2_normalize(np.sum(tokens, axis=0))
        self._update_count += 1
        for track in tracks:
            track.last_update = self._update_count
        result = Result.empty(crops.count, self._manifest.embedding_width)
        for row in crops.valid:
            track = tracks[row]
            track.detection_count += 1
            track.motion = motions[row]
            result.vectors[row] = track.vector
            result.frames[row] = len(track.tokens)
        self._tracks.update(zip(ids, tracks, strict=True))
        self._tracks.pop(None, None)  # untracked boxes keep no state
        cutoff = self._update_count - self._max_age
        self._tracks = {track_id: track for track_id, track in self._tracks.items() if track.last_update >= cutoff}
        return result

    def __len__(self) -> int:
        """Returns the number of live tracks."""
        return len(self._tracks)
