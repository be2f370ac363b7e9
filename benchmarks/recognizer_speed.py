"""Measures a Recognizer's CPU time on one thread: on PETS against OpenVINO on every box, and on synthetic crowds.

Usage: python benchmarks/recognizer_speed.py EXPORT.onnx PEER.onnx PETS_VIDEO PETS_DIRECTORY

The peer runs PEER.onnx, which is EXPORT.onnx or the file from which that was made. It needs the `openvino` extra.
"""

import os
import statistics
import sys
import tempfile
from contextlib import ExitStack, chdir, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import replays
from recordings import measure_cpu_seconds

from edgereid import Embedder, Gallery, Recognizer
from edgereid.data.synthetic_frames import generate_crowd_frames
from edgereid_runtime.arrays import NamedArrays, l2_normalize
from edgereid_runtime.formats.graph import FRAMES
from edgereid_runtime.gallery.gallery import open_sync_client
from edgereid_runtime.gallery.storage.schema import Template
from edgereid_runtime.gallery.sync import mutations
from edgereid_runtime.images.lighting import classify_lighting

PETS_FPS = 7
FRAMES_PER_TURN = 20  # the sides alternate, so that a change in the machine's load affects all


class UpdateTiming(NamedTuple):
    total_seconds: float
    inference_seconds: float
    is_decided: bool  # whether every track got an id


class InferenceTimer:
    """Patches an embedder, to record the CPU time and the batch size of each model call."""

    def __init__(self, embedder: Any) -> None:
        self.calls: list[tuple[float, int]] = []
        self._run_graph, embedder.run_graph = embedder.run_graph, self

    def __call__(self, inputs: NamedArrays) -> NamedArrays:
        outputs: NamedArrays = {}
        self.calls.append((measure_cpu_seconds(lambda: outputs.update(self._run_graph(inputs))), len(inputs[FRAMES])))
        return outputs

    def time_update(self, camera: Any, *arguments: Any, frame_index: int) -> UpdateTiming:
        self.calls, people = [], list[object]()
        seconds = measure_cpu_seconds(
            lambda: people.extend(camera.update(*arguments, color="bgr", time=frame_index / 25))
        )
        return UpdateTiming(seconds, sum(call_seconds for call_seconds, _ in self.calls), all(people))


def report_speed_on_pets(
    embedder: Embedder, timer: InferenceTimer, peer_model: str, frames: list[replays.LabeledFrame]
) -> None:
    """Times passes over the decoded video, with the models loaded. Each of ours starts a new gallery file."""
    from openvino_peer import OpenVinoPeer

    peer, images = OpenVinoPeer(peer_model, 1), [np.ascontiguousarray(frame.pixels[..., ::-1]) for frame in frames]
    for index in {len(frame.boxes): index for index, frame in enumerate(frames)}.values():  # compiles each batch size
        peer.embed_boxes(images[index], frames[index].boxes)
    cases = {"Given tracks": frames, "New track ids every 60 frames": list(replays.fragment_tracks(frames, 60))}
    seconds, peer_seconds, calls = dict.fromkeys(cases, 0.0), 0.0, {name: list[tuple[float, int]]() for name in cases}
    with ExitStack() as stack:
        recognizers = {name: stack.enter_context(Recognizer(embedder, f"{name}.db")) for name in cases}
        for start in range(0, len(frames), FRAMES_PER_TURN):
            indices = range(start, min(start + FRAMES_PER_TURN, len(frames)))
            for name, case_frames in cases.items():
                timer.calls, update = calls[name], partial(recognizers[name].camera("pets").update, color="bgr")
                for index in indices:
                    arguments = images[index], case_frames[index].boxes, case_frames[index].track_ids
                    seconds[name] += measure_cpu_seconds(partial(update, *arguments, time=index / PETS_FPS))
                if indices.stop == len(frames):
                    seconds[name] += measure_cpu_seconds(recognizers[name].close)
            for index in indices:
                peer_seconds += measure_cpu_seconds(partial(peer.embed_boxes, images[index], frames[index].boxes))
    print(f"On {embedder.backend.name}. The peer takes {peer_seconds:.1f} s.\n")
    print("| Case | Crops | Model calls | Inference (s) | Ours (s) | Ratio |\n" + "|---" * 6 + "|")
    for name in cases:
        inference_seconds, crop_count = np.sum(calls[name], axis=0)
        times = f"{inference_seconds:.2f} | {seconds[name]:.2f} | {peer_seconds / seconds[name]:.1f}"
        print(f"| {name} | {crop_count:.0f} | {len(calls[name])} | {times} |", flush=True)


def report_cost_by_batch_size(embedder: Embedder) -> None:
    """Shows how much could be saved by deferring crops to fill batches."""
    frame, boxes, _ = next(generate_crowd_frames(16, track_length=1))
    durations: dict[int, list[float]] = {size: [] for size in (1, 2, 4, 8, 16)}
    for _ in range(10):
        for size, values in durations.items():
            calls = [partial(embedder.embed_boxes, frame, batch, color="bgr") for batch in boxes.reshape(-1, size, 4)]
            values.append(sum(map(measure_cpu_seconds, calls)) / len(boxes))
    print()
    for size, values in durations.items():
        print_duration(f"One crop in a batch of {size}", statistics.median(values))


def report_new_identity_burst(embedder: Embedder, timer: InferenceTimer) -> None:
    """Times updates while all 20 tracks are replaced by new identities every 100 frames."""
    updates, eight_box_durations = [], []
    with Recognizer(embedder, "burst.db", budget=8) as recognizer:
        camera = recognizer.camera("door")
        for burst, (frame, boxes, track_ids) in enumerate(islice(generate_crowd_frames(20, track_length=1), 10)):
            for frame_index in range(100 * burst, 100 * burst + 100):
                updates.append(timer.time_update(camera, frame, boxes, track_ids, frame_index=frame_index))
            embed_eight_boxes = partial(embedder.embed_boxes, frame, boxes[:8], color="bgr")
            eight_box_durations += [measure_cpu_seconds(embed_eight_boxes) for _ in range(10)]
    p99_seconds = float(np.percentile([update.total_seconds for update in updates], 99))
    print_duration("p99 of an update, with 20 simultaneous arrivals and budget=8", p99_seconds)
    print_duration("embed_boxes on 8, median", statistics.median(eight_box_durations))
    print_duration("embed_boxes on 8, p99", float(np.percentile(eight_box_durations, 99)))
    idle_seconds = statistics.median(update.total_seconds for update in updates if not update.inference_seconds)
    print_duration("An update of 20 tracks with nothing to embed", idle_seconds)


def report_association_by_gallery_size(embedder: Embedder, timer: InferenceTimer) -> None:
    """Times the update that first assigns an id to a track, excluding inference, at two gallery sizes."""
    for identity_count in (100, 100_000):
        with Gallery(f"{identity_count}.db", embedder) as gallery:
            _populate_gallery(gallery, identity_count, embedder.manifest.embedding_width)
            with Recognizer(embedder, gallery, forget_after=None) as recognizer:
                camera = recognizer.camera("door")
                seconds_by_track: dict[int, float] = {}
                for frame_index, arguments in enumerate(islice(generate_crowd_frames(1, track_length=40), 1600)):
                    if (update := timer.time_update(camera, *arguments, frame_index=frame_index)).is_decided:
                        seconds_by_track.setdefault(frame_index // 40, update.total_seconds - update.inference_seconds)
        print_duration(
            f"An association among {identity_count:,} identities", statistics.median(seconds_by_track.values())
        )


def _populate_gallery(gallery: Gallery, identity_count: int, width: int) -> None:
    """Adds identities with one random template each, from the synthetic crowd's camera and lighting."""
    vectors = l2_normalize(np.random.default_rng(0).standard_normal((identity_count, width), np.float32))
    frame, ((x1, y1, x2, y2),), _ = next(generate_crowd_frames(1, track_length=1))
    lighting = classify_lighting(frame[y1:y2, x1:x2])
    with closing(open_sync_client(gallery)) as client:
        for chunk in np.array_split(vectors, 100):
            batch: list[mutations.Mutation] = []
            for vector in chunk:
                identity_id = client.allocate_id()
                assert identity_id is not None
                template = Template(1, vector.tobytes(), "door", lighting, weight=4)
                batch += [
                    mutations.CreateIdentity(identity_id),
                    mutations.UpdateLastSeen(identity_id, "door", 0, 0, None),
                    mutations.PutTemplate(identity_id, template),
                ]
            client.enqueue_mutations(batch)
            client.flush()


def print_duration(title: str, seconds: float) -> None:
    print(f"{title}: {1000 * seconds:,.2f} ms", flush=True)


def main(export: Path, peer_model: Path, video: Path, pets_directory: Path) -> None:
    os.environ["CI"] = "true"  # disables the telemetry of the peer's OpenVINO
    with Embedder(export, threads=1) as embedder, tempfile.TemporaryDirectory() as directory, chdir(directory):
        embedder.warm_up()
        timer = InferenceTimer(embedder)
        report_speed_on_pets(embedder, timer, str(peer_model), replays.read_labeled_pets_frames(video, pets_directory))
        report_cost_by_batch_size(embedder)
        report_new_identity_burst(embedder, timer)
        report_association_by_gallery_size(embedder, timer)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:])) if len(sys.argv) == 5 else sys.exit(__doc__)
