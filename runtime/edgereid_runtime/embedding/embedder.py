"""Computes L2-normalized embeddings of crop sequences, on any backend."""

import os
from collections.abc import Iterable, Iterator, Sized
from contextlib import nullcontext
from itertools import chain, islice
from typing import TYPE_CHECKING, cast

import numpy as np

from edgereid_runtime.arrays import Floats, NamedArrays
from edgereid_runtime.backends.protocol import Backend, reserve_staging_frames
from edgereid_runtime.embedding.backend_selection import BackendName, reaches_long_job_crop_count
from edgereid_runtime.embedding.batching import ClipBatch, iter_clip_batches
from edgereid_runtime.embedding.loaded_model import LoadedModel
from edgereid_runtime.embedding.track_embedder import Result, Tracks
from edgereid_runtime.errors import CheckError, EdgeReidError
from edgereid_runtime.formats.graph import EMBEDDING, build_graph_inputs
from edgereid_runtime.formats.manifest import Manifest
from edgereid_runtime.images.boxes import FrameCrops
from edgereid_runtime.images.preprocessing import Color, Crop

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_SEQUENCE_FRAMES = 100_000  # nearly an hour of video


class Embedder(LoadedModel):
    """Loads a re-ID model and computes embeddings of person crops. It is thread-safe.

    Use it in a `with` block, or call `close`, to free its memory. Below, E is `manifest.embedding_width`.

    Args:
        model: The path of an exported `.onnx` file, a `.plan` engine or a `.pt` checkpoint. The file contains its own
            metadata, and needs no other configuration. An open backend is also accepted, and is used unchanged.
        device: "cpu", "cuda" or "cuda:N". By default an engine runs on the first GPU, and other models on the CPU. An
            unusable GPU is an error: there is no fallback to the CPU.
        backend: The library for an `.onnx` file on the CPU: "onnxruntime", or "openvino", which may compute in bf16.
            The default is the environment variable EDGEREID_BACKEND. Without either, the model loads on ONNX Runtime,
            and `warm_up` selects OpenVINO if that is installed and faster.
        threads: The number of CPU threads for inference and for searches of this model's galleries. The default is one
            per physical core. For a checkpoint, this sets PyTorch's threads for the whole process.
        self_test: Whether to check, at load, that the model reproduces the embeddings stored at export, to a cosine of
            0.99. A checkpoint stores none, and is not checked.

    Attributes:
        backend (Backend): The object that runs the model. Its `name` is the library, and its `device` is "cpu" or the
            name of the GPU.
        threads (int | None): The `threads` argument, as it was given.

    Raises:
        EdgeReidError: The file is missing, damaged or not a re-ID model, a required package is not installed, the
            device or the backend cannot be used, or `threads` is less than 1.
        CheckError: The self-test failed.
    """

    def __init__(
        self,
        model: "str | os.PathLike[str] | Backend",
        *,
        device: str | None = None,
        backend: BackendName | None = None,
        threads: int | None = None,
        self_test: bool = True,
    ) -> None:
        super().__init__(model, Manifest, device, backend, threads, self_test)
        self._has_embedded_boxes = False

    @property
    def manifest(self) -> Manifest:
        """The metadata of the loaded model: its sizes, precision, parity verdict and match threshold."""
        return cast(Manifest, self.backend.manifest)

    def embed(self, sequences: Iterable[Iterable[Crop]], *, color: Color | None = None) -> Floats:
        """Returns one embedding for each sequence of crops.

        A sequence longer than the model's window gives the normalized mean of its consecutive windows, weighted by
        frame count. Crops are resized as they are read, so a sequence may be a generator.

        Args:
            sequences: Any number of sequences, each of 1 to 100,000 crops of one person. A crop has any size, and is a
                uint8 array ([H, W, 3], [H, W, 4] or gray), a PIL image or the path of an image file. For one crop, pass
                `[[crop]]`.
            color: The channel order of color arrays, "rgb" or "bgr". It is required for them. Files, PIL images
                and gray arrays need none. A color PIL image with "bgr" is refused.

        Returns:
            A float32 array [N, E] with a row for each sequence. Rows have unit length, so a dot product is a cosine.

        Raises:
            EdgeReidError: A sequence is empty, too long or not a collection of crops, a crop cannot be read, a color
                array comes without `color`, or the embedder is closed.
            CheckError: The model produced a non-finite or zero embedding.
        """
        _check_is_collection(sequences, "The first argument, `sequences`,")
        if isinstance(sequences, list | tuple | np.ndarray) and reaches_long_job_crop_count(sequences):
            self.warm_up()
        backend = self.backend  # fixed for this call, even if another thread calls `warm_up`
        weighted_sums: list[Floats] = []
        for batch in iter_clip_batches(self._iter_windows(sequences), self.manifest, backend.max_batch, color):
            embeddings = self._embed_batch(backend, batch)
            for index, window, embedding in zip(batch.labels, batch.windows, embeddings, strict=True):
                if index == len(weighted_sums):
                    weighted_sums.append(len(window) * embedding)
                else:
                    weighted_sums[index] += len(window) * embedding
        vectors = np.array(weighted_sums, np.float32).reshape(-1, self.manifest.embedding_width)
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
        return vectors

    def embed_boxes(self, frame: Crop, boxes: "ArrayLike", *, color: Color | None = None) -> Result:
        """Returns a single-frame embedding for each box of a video frame.

        A box is clipped to the frame. An invalid box gets a zero row: one that is inverted or not finite, less than 4
        pixels wide or 8 high, or less than 20% inside the frame.

        Args:
            frame: The full frame, as a uint8 array ([H, W, 3], [H, W, 4] or gray), a PIL image or a path.
            boxes: Up to 2,048 boxes [N, 4], each x1, y1, x2, y2 in pixels, as a list, an array or a torch tensor.
            color: The channel order of a color array, "rgb" or "bgr". Other frames need none.

        Returns:
            A row for each box, in input order. Its `frames` is 1 for a valid box and 0 for an invalid one.

        Raises:
            EdgeReidError: The frame cannot be read, a color array comes without `color`, or the embedder is closed. It
                is also raised for boxes that are too many, have the wrong shape, are normalized to 0-1, or are clearly
                x, y, width, height.
            CheckError: The model produced a non-finite or zero embedding.
        """
        crops = FrameCrops(frame, boxes, color)
        if self._has_embedded_boxes:  # a script that embeds one picture must not wait for a compilation
            self.warm_up()
        self._has_embedded_boxes = True
        result = Result.empty(crops.count, self.manifest.embedding_width)
        backend, clips = self.backend, crops.iter_clips(crops.valid)
        # A forked child has no access to the parent's pinned memory.
        with nullcontext() if self._fork_guard.is_inherited else reserve_staging_frames(backend) as staging_frames:
            for batch in iter_clip_batches(clips, self.manifest, backend.max_batch, crops.color, staging_frames):
                result.vectors[batch.labels] = self._embed_batch(backend, batch)
        result.frames[crops.valid] = 1
        return result

    def tracks(self, *, every: int = 1, max_age: int = 30) -> Tracks:
        """Returns a new `Tracks`, which embeds the tracks of one camera frame by frame.

        Args:
            every: The frame stride: only every k-th frame of a track is encoded. That saves inference time, and makes
                the window span more time.
            max_age: A track is deleted once it is absent from more than this many consecutive updates.

        Returns:
            An empty `Tracks`, which is usable while this embedder is open.

        Raises:
            EdgeReidError: `every` is less than 1, or `max_age` is negative.
        """
        tracks = Tracks(self.run_graph, self.manifest, self.backend.max_batch, every, max_age)
        self.warm_up()
        return tracks

    def warm_up(self) -> None:
        """Selects the faster of ONNX Runtime and OpenVINO, once. Compiling for OpenVINO can take a second or more.

        `Recognizer` and `tracks` call it before their first inference, `embed_boxes` before its second, and `embed` for
        a list of 512 crops or more. Call it yourself before a loop of smaller `embed` calls. It does nothing if only
        one backend is available, one was requested, or the selection has been made.
        """
        self._select_backend()

    def close(self) -> None:
        """Frees the model's memory, on the GPU too. Embedding a crop afterwards raises `EdgeReidError`."""
        super().close()

    def run_graph(self, inputs: NamedArrays) -> NamedArrays:
        """Runs one inference on prepared inputs, and validates the embeddings.

        It serves `Tracks` and `Recognizer`, and is not part of the stable API.

        Args:
            inputs: The graph's inputs by name.

        Returns:
            The graph's outputs by name.
        """
        return self._run_backend_and_validate_outputs(self.backend, inputs)

    def _run_backend_and_validate_outputs(self, backend: Backend, inputs: NamedArrays) -> NamedArrays:
        outputs = self._run_backend(backend, inputs)
        embedding = outputs[EMBEDDING]
        if (width := embedding.shape[-1]) != self.manifest.embedding_width:
            raise EdgeReidError(
                f"The model outputs {width} dimensions, and its manifest claims {self.manifest.embedding_width}. "
                "Export it again."
            )
        if not (np.isfinite(embedding).all() and embedding.any(axis=1).all()):
            raise CheckError(
                f"The {self.manifest.precision} model gave a non-finite or zero embedding. Its weights are "
                "damaged, or a value overflowed."
            )
        return outputs

    def _embed_batch(self, backend: Backend, batch: ClipBatch) -> Floats:
        inputs = build_graph_inputs(self.manifest, batch.frames, batch.windows)
        return self._run_backend_and_validate_outputs(backend, inputs)[EMBEDDING]

    def _iter_windows(self, sequences: Iterable[Iterable[Crop]]) -> Iterator[tuple[int, Iterable[Crop]]]:
        """Yields each sequence's consecutive windows, with its index. Each must be consumed before the next."""
        for index, sequence in enumerate(sequences):
            crops = _iter_validated_crops(sequence, f"Sequence {index}")
            is_empty = True
            for first_crop in crops:
                is_empty = False
                yield index, chain([first_crop], islice(crops, self.manifest.window - 1))
            if is_empty:
                raise EdgeReidError(f"Sequence {index} is empty: it needs at least one crop.")


def check_sequence_length(frame_count: int, sequence_name: object) -> None:
    """Raises EdgeReidError if `frame_count` exceeds `MAX_SEQUENCE_FRAMES`."""
    if frame_count > MAX_SEQUENCE_FRAMES:
        raise EdgeReidError(
            f"{sequence_name} has over {MAX_SEQUENCE_FRAMES:,} frames, the limit per sequence. Split it."
        )


def _iter_validated_crops(sequence: Iterable[Crop], name: str) -> Iterator[Crop]:
    """Yields the crops. An overlong sequence raises immediately if it has a length, and otherwise at the limit."""
    _check_is_collection(sequence, name)
    length = len(sequence) if isinstance(sequence, Sized) else 0
    for count, crop in enumerate(sequence, 1):
        check_sequence_length(max(count, length), name)
        yield crop


def _check_is_collection(value: object, name: str) -> None:
    # Iterating over one image or path would yield its rows or characters, and a plausible but wrong embedding.
    is_image = isinstance(value, np.ndarray) and value.ndim < 4
    if is_image or isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise EdgeReidError(
            f"{name} must be a list, not {type(value).__name__}. embed takes a list of sequences, each a list of "
            "crops: for one crop, embed([[crop]])."
        )
