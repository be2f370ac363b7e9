"""Runs a Recognizer on synthetic frames, with a test double of a model that embeds each person's color pattern."""

import functools

import cv2
import numpy as np

from edgereid import Embedder, Manifest, Recognizer
from edgereid.data.synthetic_frames import paste_crops

WIDTH, HEIGHT, SLOT_WIDTH = 24, 48, 60


class FakePatternBackend:
    """A test double whose embedding is the crop's pattern: impostor cosines are near 0, and genuine ones near 0.85.

    `shift` adds a common component to all embeddings, as a weak model or poor lighting does.
    """

    name, device, max_batch = "fake", "cpu", 16

    def __init__(self, shift=0.0):
        sizes = {"height": HEIGHT, "width": WIDTH, "window": 1, "token_width": 97, "embedding_width": 97}
        self.manifest = Manifest(model="fake", parameters=0, space="patterns", **sizes)
        self.shift, self.batch_sizes = shift, []

    def run(self, inputs):
        frames = inputs["frames"]
        self.batch_sizes.append(len(frames))
        cells = frames[:, 3::6, 3::6].reshape(len(frames), -1).astype(np.float32)
        cells -= cells.mean(axis=1, keepdims=True)
        cells /= np.linalg.norm(cells, axis=1, keepdims=True) + 1e-6
        vectors = np.hstack([cells, np.full((len(frames), 1), self.shift + 1e-3, np.float32)])
        return {"embedding": vectors / np.linalg.norm(vectors, axis=1, keepdims=True)}

    def close(self):
        pass


@functools.lru_cache(maxsize=32)
def _generate_identity_color_pattern(label):
    return np.random.default_rng(label).uniform(40, 215, (8, 4, 3))


def render_person_crop(label, rng):
    """Returns a crop of the ground-truth identity `label`: its pattern, plus noise from `rng`."""
    cells = _generate_identity_color_pattern(label) + rng.normal(0, 22, (8, 4, 3))
    return cv2.resize(cells.clip(0, 255).astype(np.uint8), (WIDTH, HEIGHT), interpolation=cv2.INTER_NEAREST)


class RecognizerHarness:
    """Sends synthetic frames to a recognizer at 10 fps, and records its events.

    `tracks` maps each track id to a ground-truth label, or to (label, slot). The default slot is the entry's index.
    """

    def __init__(self, gallery=None, shift=0.0, time=0.0, **settings):
        self.backend, self.events, self.time = FakePatternBackend(shift), [], time
        self.rng = np.random.default_rng(0)
        self.recognizer = Recognizer(Embedder(self.backend), gallery, on_event=self.events.append, **settings)

    def render_frame(self, tracks):
        """Returns a frame, its boxes and their track ids."""
        people = [value if isinstance(value, tuple) else (value, index) for index, value in enumerate(tracks.values())]
        frame_width = SLOT_WIDTH * (2 + max((int(slot) for _, slot in people), default=0))
        placements = [
            (track_id, render_person_crop(label, self.rng), 10 + round(SLOT_WIDTH * slot), 10)
            for track_id, (label, slot) in zip(tracks, people, strict=True)
        ]
        return paste_crops(np.zeros((HEIGHT + 20, frame_width, 3), np.uint8), placements)

    def run_frames(self, tracks, frame_count=20, camera="door", frame_filter=lambda frame: frame):
        """Returns the result of each update, as a dict from track id to `Person` or None."""
        results = []
        for _ in range(frame_count):
            frame, boxes, track_ids = self.render_frame(tracks)
            self.time += 0.1
            update = self.recognizer.camera(camera).update
            people = update(frame_filter(frame), boxes, track_ids, color="rgb", time=self.time)
            results.append(dict(zip(track_ids, people, strict=True)))
        return results

    def identify_tracks_and_close_camera(self, tracks, frame_count=20, camera="door", **options):
        """Returns the final identity id of each track. Closing the camera ends the tracks."""
        last_result = self.run_frames(tracks, frame_count, camera, **options)[-1]
        self.recognizer.camera(camera).close()
        return get_identity_ids_by_track(last_result)

    def get_event_kinds(self):
        return [event.kind for event in self.events]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.recognizer.close()


def get_identity_ids_by_track(result):
    return {track_id: person and person.id for track_id, person in result.items()}
