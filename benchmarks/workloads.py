"""Runs one workload in its own process: sets it up, then times one call for each line on stdin.

The workload NAME is the function `set_up_NAME`. It takes its arguments as strings, imports only what it needs, and
returns the call to time. The working directory holds the files of prepare.py.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from edgereid_runtime.system.timing import time_call

Call = Callable[[], Any]
THREAD_COUNT = int(os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False))


def _load_frames_and_boxes(box_count: str) -> tuple[Any, Any]:
    """Returns eight BGR video frames, and `box_count` boxes."""
    return np.load("frames.npy", mmap_mode="r"), np.resize(np.load("boxes.npy"), (int(box_count), 4))


def _load_window_inputs(track_count: str) -> list[dict[str, Any]]:
    """Returns the graph inputs for eight frames of each track, already cropped and resized."""
    constants = {"past": np.zeros((1, 8192), np.float32), "windows": np.arange(8, dtype=np.int32)[None]}
    return [{"frames": clip, **constants} for clip in np.load("clips.npy")[: int(track_count)]]


def _load_embedder(model: str, backend: Any = None) -> Any:
    from edgereid import Embedder

    return Embedder(model, backend=backend, threads=THREAD_COUNT)


def set_up_update(model: str, track_count: str) -> Call:
    (frames, boxes), tracks = _load_frames_and_boxes(track_count), _load_embedder(model).tracks()
    video = itertools.cycle(frames)

    def update_tracks() -> Any:
        return tracks.update(next(video), boxes, range(len(boxes)), color="bgr").vectors

    for _ in frames:
        update_tracks()
    return update_tracks


def set_up_update_and_search(model: str, track_count: str) -> Call:
    """An application's whole loop, in which threads left spinning by a search would slow the next update."""
    from edgereid import Gallery

    update_tracks, embedder = set_up_update(model, track_count), _load_embedder(model)
    Path("known.db").unlink(missing_ok=True)
    gallery = Gallery("known.db", embedder)
    gallery.add("impostors", np.random.default_rng(0).standard_normal((100, embedder.manifest.embedding_width)))

    def update_and_search() -> Any:
        gallery.search(vectors := update_tracks(), threshold=0.5)
        return vectors

    return update_and_search


def set_up_embed(model: str, track_count: str, backend: str | None = None) -> Call:
    (frames, boxes), embedder = _load_frames_and_boxes(track_count), _load_embedder(model, backend)
    windows = [[frame[y1:y2, x1:x2] for frame in frames] for x1, y1, x2, y2 in boxes]
    embedder.warm_up()
    embedder.embed([[crop] for crop in windows[0]], color="bgr")
    return lambda: embedder.embed(windows, color="bgr")


def set_up_cold_embed_boxes(model: str, box_count: str) -> Call:
    (frames, boxes), embedder = _load_frames_and_boxes(box_count), _load_embedder(model)
    return lambda: embedder.embed_boxes(frames[0], boxes, color="bgr").vectors


def set_up_embed_boxes(model: str, box_count: str, backend: str | None = None) -> Call:
    (frames, boxes), embedder = _load_frames_and_boxes(box_count), _load_embedder(model, backend)
    for frame in frames[:4]:  # warm-up
        embedder.embed_boxes(frame, _load_frames_and_boxes("8")[1], color="bgr")
    precision = " in bf16" if getattr(embedder.backend, "bf16", False) else ""
    print(f"edgereid runs {model} on {embedder.backend.name}{precision}.")
    return lambda: embedder.embed_boxes(frames[0], boxes, color="bgr").vectors


def set_up_backend_only(model: str, track_count: str) -> Call:
    """The session or engine alone, on the recorded inputs of a call of `Tracks.update`."""
    (frames, boxes), embedder = _load_frames_and_boxes(track_count), _load_embedder(model)
    embedder.warm_up()  # selects the backend
    original_run, recorded_inputs = embedder.backend.run, []

    def record_and_run(inputs: Any) -> Any:
        recorded_inputs.append(inputs)
        return original_run(inputs)

    embedder.backend.run = record_and_run
    tracks = embedder.tracks()
    for frame in frames[::-1]:
        tracks.update(frame, boxes, range(len(boxes)), color="bgr")
    return lambda: original_run(recorded_inputs[-1])["embedding"]


def set_up_pytorch(device: str, track_count: str) -> Call:
    """Eager mode: FP32 on the CPU, FP16 on a GPU."""
    import torch

    from edgereid.models.checkpoint import load_model_from_checkpoint

    model: Any = load_model_from_checkpoint(Path("hcstnet.pt"))[0]
    model.to(device, memory_format=torch.channels_last)
    clips = torch.from_numpy(np.load("clips.npy")[: int(track_count)])
    batches = clips.split(1) if device == "cpu" else [clips]

    def embed_clips() -> Any:
        with torch.inference_mode(), torch.autocast(device, torch.float16, enabled=device != "cpu"):
            return torch.cat([model(batch.to(device)).embedding for batch in batches]).cpu().numpy()

    return embed_clips


def set_up_onnx_runtime(model: str, track_count: str) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    session, windows = onnxruntime.InferenceSession(model, options), _load_window_inputs(track_count)
    return lambda: np.vstack([session.run(["embedding"], window)[0] for window in windows])


def set_up_openvino(model: str, track_count: str) -> Call:
    """Uses static shapes and the default precision, which is bf16 where the CPU has it. The call includes cropping."""
    import cv2
    import openvino

    (frames, boxes), (window, *_) = _load_frames_and_boxes(track_count), _load_window_inputs(track_count)
    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: array.shape for name, array in window.items()})
    request = core.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": THREAD_COUNT}).create_infer_request()

    def embed_window(x1: int, y1: int, x2: int, y2: int) -> Any:
        for frame, crop in zip(frames, window["frames"], strict=True):
            cv2.resize(cv2.cvtColor(frame[y1:y2, x1:x2], cv2.COLOR_BGR2RGB), crop.shape[1::-1], crop)
        return request.infer(window, share_inputs=True)["embedding"]

    return lambda: np.vstack([embed_window(*box) for box in boxes])


def set_up_openvino_boxes(box_count: str, model: str, normalization: str = "") -> Call:
    from openvino_peer import OpenVinoPeer

    frames, boxes = _load_frames_and_boxes(box_count)
    peer = OpenVinoPeer(model, THREAD_COUNT, imagenet=normalization == "imagenet")
    return lambda: peer.embed_boxes(frames[0], boxes)


def set_up_boxmot(model: str, box_count: str) -> Call:
    from boxmot.reid.core import ReID

    (frames, boxes), reid = _load_frames_and_boxes(box_count), ReID(Path(model).resolve(), device="cpu").model
    return lambda: reid.get_features(boxes.astype(np.float32), frames[0])


def set_up_gallery_search(query_count: str) -> Call:
    from edgereid import Gallery

    gallery, queries = Gallery("people.db", _load_embedder("narrow.onnx")), np.load("vectors.npy")[: int(query_count)]
    return lambda: gallery.search(queries, k=5, threshold=-1)  # no pruning by a threshold, as in faiss


def set_up_faiss(query_count: str) -> Call:
    import faiss

    vectors = np.load("vectors.npy")
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    return lambda: index.search(vectors[: int(query_count)], 5)


def serve_workload_timings(vectors_path: str, name: str, *arguments: str) -> None:
    """Prints "ready", and then the seconds of each call. Saves the first call's vectors to `vectors_path`."""
    with contextlib.redirect_stdout(sys.stderr):
        call = globals()[f"set_up_{name}"](*arguments)
        if isinstance(vectors := call(), np.ndarray):
            np.save(vectors_path, vectors)
    print("ready", flush=True)
    for _ in sys.stdin:
        print(time_call(call), flush=True)


if __name__ == "__main__":
    serve_workload_timings(*sys.argv[1:])
