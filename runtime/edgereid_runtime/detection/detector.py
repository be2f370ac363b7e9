"""Detects people in video frames, on any backend."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import cast

import numpy as np

from edgereid_runtime.arrays import Pixels
from edgereid_runtime.backends.protocol import Backend
from edgereid_runtime.detection.postprocessing import Detections, apply_nms, map_candidates_to_frame
from edgereid_runtime.detection.preprocessing import letterbox_frame
from edgereid_runtime.embedding.backend_selection import BackendName
from edgereid_runtime.embedding.loaded_model import LoadedModel
from edgereid_runtime.errors import CheckError, EdgeReidError
from edgereid_runtime.formats.graph import CANDIDATES, FRAMES
from edgereid_runtime.formats.manifest import DetectorManifest
from edgereid_runtime.images.preprocessing import Color, Crop, load_pixels_and_channel_order

__all__ = ["Detections", "Detector", "reject_checkpoint_as_detector"]

DEFAULT_MIN_SCORE = 0.3


class Detector(LoadedModel):
    """Loads a person detector and finds the people in video frames. It is thread-safe.

    Use it in a `with` block, or call `close`, to free its memory.

    Args:
        path: An exported detector: an `.onnx` file or a `.plan` engine. An open backend is also accepted.
        device: "cpu", "cuda" or "cuda:N". By default an engine runs on the first GPU, and an `.onnx` file on the CPU.
        backend: The library for an `.onnx` file on the CPU: "onnxruntime" or "openvino". The default is the
            environment variable EDGEREID_BACKEND, or else the faster one, which `warm_up` selects.
        threads: The number of CPU threads. The default is one per physical core.
        self_test: Whether to check, at load, that the detector reproduces the outputs stored at export.

    Attributes:
        backend (Backend): The object that runs the model. Its `name` is the library, and its `device` is "cpu" or the
            name of the GPU.

    Raises:
        EdgeReidError: The file is missing, damaged or not an exported detector, a required package is not installed,
            the device or the backend cannot be used, or `threads` is less than 1.
        CheckError: The self-test failed.
    """

    def __init__(
        self,
        path: "str | os.PathLike[str] | Backend",
        *,
        device: str | None = None,
        backend: BackendName | None = None,
        threads: int | None = None,
        self_test: bool = True,
    ) -> None:
        if isinstance(path, str | os.PathLike):
            reject_checkpoint_as_detector(Path(path))
        super().__init__(path, DetectorManifest, device, backend, threads, self_test)
        self._has_detected = False

    @property
    def manifest(self) -> DetectorManifest:
        """The metadata of the loaded detector: its input size, precision and parity verdict."""
        return cast(DetectorManifest, self.backend.manifest)

    def detect(self, frame: Crop, *, color: Color | None = None, min_score: float = DEFAULT_MIN_SCORE) -> Detections:
        """Returns the people in one frame, after non-maximum suppression.

        Args:
            frame: A frame of any size, as a uint8 array ([H, W, 3], [H, W, 4] or gray), a PIL image or a path.
            color: The channel order of a color array, "rgb" or "bgr". Other frames need none.
            min_score: The lowest confidence to return, from 0 to 1.

        Returns:
            The boxes and their scores.

        Raises:
            EdgeReidError: The frame cannot be read, a color array comes without `color`, `min_score` is out of range,
                or the detector is closed.
            CheckError: The detector produced a non-finite value.
        """
        return self.detect_batch([frame], color=color, min_score=min_score)[0]

    def detect_batch(
        self, frames: Iterable[Crop], *, color: Color | None = None, min_score: float = DEFAULT_MIN_SCORE
    ) -> list[Detections]:
        """Returns what `detect` does for each frame, with several frames per inference call.

        Args:
            frames: Any number of frames, which may differ in size.
            color: The channel order of color arrays, "rgb" or "bgr".
            min_score: The lowest confidence to return, from 0 to 1.

        Returns:
            The detections of each frame, in input order.
        """
        if not (isinstance(min_score, Real) and 0 <= min_score <= 1):
            raise EdgeReidError(f"`min_score` must be a number from 0 to 1, not {min_score!r}.")
        if self._has_detected:  # a script that processes one picture must not wait for a compilation
            self.warm_up()
        self._has_detected = True
        max_iou = self.manifest.nms_iou
        return [apply_nms(candidates, max_iou) for candidates in self.iter_candidates(frames, color, min_score)]

    def iter_candidates(self, frames: Iterable[Crop], color: Color | None, min_score: float) -> Iterator[Detections]:
        """Yields the unsorted boxes of each frame before NMS. It serves the parity check, and is not stable API."""
        backend, manifest = self.backend, self.manifest  # fixed for this call, even if another thread calls `warm_up`
        letterboxed_frames = self._iter_letterboxed_frames(frames, color)
        while batch := list(islice(letterboxed_frames, backend.max_batch)):
            images, frame_sizes = zip(*batch, strict=True)
            outputs = self._run_backend(backend, {FRAMES: np.stack(images)})[CANDIDATES]
            if not np.isfinite(outputs).all():
                raise CheckError(
                    f"The {manifest.precision} detector gave a non-finite box or score. Its weights are damaged, or a "
                    "value overflowed. Export it again, in FP32."
                )
            for candidates, frame_size in zip(outputs, frame_sizes, strict=True):
                yield map_candidates_to_frame(candidates, manifest, frame_size, min_score)

    def warm_up(self) -> None:
        """Selects the faster of ONNX Runtime and OpenVINO, once. Otherwise the second call with frames does."""
        self._select_backend()

    def close(self) -> None:
        """Frees the detector's memory, on the GPU too. Passing a frame afterwards raises `EdgeReidError`."""
        super().close()

    def _iter_letterboxed_frames(
        self, frames: Iterable[Crop], color: Color | None
    ) -> Iterator[tuple[Pixels, tuple[int, ...]]]:
        """Yields each frame's input image and shape. It copies a frame as it reads it, so a buffer may be reused."""
        # Iterating over one image or path would yield its rows or characters.
        is_image = isinstance(frames, np.ndarray) and frames.ndim < 4
        if is_image or isinstance(frames, str | bytes) or not isinstance(frames, Iterable):
            raise EdgeReidError(
                f"`frames` must be a list of frames, not {type(frames).__name__}. For one frame, call `detect`."
            )
        for frame in frames:
            pixels, channel_order = load_pixels_and_channel_order(frame, color)
            yield letterbox_frame(pixels, (self.manifest.height, self.manifest.width), channel_order), pixels.shape


def reject_checkpoint_as_detector(path: Path) -> None:
    """Raises EdgeReidError if `path` is a PyTorch file, without importing torch."""
    if path.is_file() and path.suffix.lower() in (".pt", ".pth"):
        raise EdgeReidError(
            f"{path} is a PyTorch checkpoint, and a detector must be an ONNX file. "
            f"For Ultralytics weights, run: yolo export model={path} format=onnx"
        )
