"""Determines a third-party graph's image input, and which of its outputs is the embedding."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgereid_runtime.arrays import Array, Floats
from edgereid_runtime.errors import EdgeReidError, summarize_error

_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(uint8)": "uint8"}
_EMBEDDING_NAME_PATTERN = re.compile(r"emb|feat|descriptor", re.IGNORECASE)
_CLASSIFIER_NAME_PATTERN = re.compile(r"logit|class|cls|score|prob", re.IGNORECASE)


@dataclass(frozen=True)
class ImageInput:
    """Describes the input of a third-party graph.

    Attributes:
        name: The tensor's name.
        dtype: "float32", "float16" or "uint8".
        channels_last: Whether it is [N, H, W, 3], and not [N, 3, H, W].
        fixed_batch_size: The only batch size for which the graph is correct, or None if it is dynamic.
        height: The height of an image, in pixels.
        width: The width of an image, in pixels.
    """

    name: str
    dtype: str
    channels_last: bool
    fixed_batch_size: int | None
    height: int
    width: int

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The input's dimensions in the graph's layout."""
        spatial_dims = self.height, self.width
        return (
            (self.fixed_batch_size, *spatial_dims, 3)
            if self.channels_last
            else (self.fixed_batch_size, 3, *spatial_dims)
        )

    def convert_images(self, images: Floats) -> Array:
        """Returns images [N, 3, H, W] in this input's layout and dtype."""
        return np.ascontiguousarray(images.transpose(0, 2, 3, 1) if self.channels_last else images, self.dtype)

    def run_session(self, session: Any, output_name: str, images: Floats, path: Path) -> Floats:
        """Returns one output of the graph at `path` for any number of `images` [N, 3, H, W], with a row for each."""
        converted = self.convert_images(images)
        batch_size = self.fixed_batch_size or len(images)
        batches = np.resize(converted, (math.ceil(len(images) / batch_size), batch_size, *converted.shape[1:]))
        try:
            outputs = [session.run([output_name], {self.name: batch})[0] for batch in batches]
            # An output without a batch axis, as after a Squeeze at batch size 1, gets one.
            rows = np.concatenate(
                [output if output.shape[:1] == (batch_size,) else output.reshape(batch_size, -1) for output in outputs]
            )
            return rows[: len(images)].astype(np.float32)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise EdgeReidError(f"{path} does not run at batch size {batch_size}: {summarize_error(error)}") from error


def parse_image_input(session: Any, path: Path, size: tuple[int, int] | None, max_side: int = 1024) -> ImageInput:
    """Returns the input of the session's graph. Raises EdgeReidError unless it is one batch of color images."""
    inputs = session.get_inputs()
    if len(inputs) > 1:
        raise EdgeReidError(
            f"{path} takes several inputs: {format_tensor_signatures(inputs)}. "
            "edgereid passes only the crop, and no camera id or other side information. "
            "Export the model again with the image as its only input."
        )
    dims = get_static_dims(inputs[0]) if inputs else []
    channels_last = len(dims) == 4 and dims[1] != 3 and dims[3] == 3
    if len(dims) != 4 or not (channels_last or dims[1] in (3, None)):
        raise EdgeReidError(
            f"{path} must take single color images, as [N, 3, H, W] or [N, H, W, 3]. "
            f"It takes {format_tensor_signatures(inputs)}."
        )
    if inputs[0].type not in _DTYPES:
        raise EdgeReidError(
            f"{path} must take float32, float16 or uint8 pixels. It takes {format_tensor_signatures(inputs)}."
        )
    height, width = size or (dims[1:3] if channels_last else dims[2:])
    if not (height and width):
        raise EdgeReidError(f"{path} has a dynamic image size. Pass its training size: `size=(HEIGHT, WIDTH)`.")
    if not (min(height, width) >= 16 and max(height, width) <= max_side):
        subject = f"`size=({height}, {width})`" if size else f"The input size of {path}, {height} x {width},"
        raise EdgeReidError(f"{subject} is out of range. Use a height and width of 16 to {max_side}.")
    return ImageInput(inputs[0].name, _DTYPES[inputs[0].type], channels_last, dims[0], height, width)


def select_embedding_output(session: Any, path: Path, name: str | None) -> str:
    """Returns the name of the output that is the embedding, or raises EdgeReidError if that is ambiguous.

    Without `name`, one of several outputs is selected only if it is one vector per image and is named like an
    embedding, and every other output is a feature map or is named like a classifier output.
    """
    outputs = session.get_outputs()
    names: list[str] = [output.name for output in outputs]
    if name is not None:
        if name not in names:
            raise EdgeReidError(
                f'`embedding="{name}"` is not an output of {path}. Pass one of: {format_tensor_signatures(outputs)}.'
            )
        return name
    if len(names) == 1:
        return names[0]
    candidates = [output for output in outputs if not (_is_feature_map(output) or _is_classifier_name(output.name))]
    if len(candidates) == 1 and _is_vector(candidates[0]) and _EMBEDDING_NAME_PATTERN.search(candidates[0].name):
        return str(candidates[0].name)
    raise EdgeReidError(
        f"{path} has several outputs: {format_tensor_signatures(outputs)}. Name the embedding: `embedding=NAME`."
    )


def get_static_dims(value: Any) -> list[int | None]:
    """Returns the shape of a session's input or output, with None for each dynamic dimension."""
    return [dim if isinstance(dim, int) and dim > 0 else None for dim in value.shape]


def _is_feature_map(output: Any) -> bool:
    dims = get_static_dims(output)
    return len(dims) == 4 and 1 not in dims[1:]


def _is_vector(output: Any) -> bool:
    return sum(dim != 1 for dim in get_static_dims(output)[1:]) == 1


def _is_classifier_name(name: str) -> bool:
    """Returns whether `name` matches only the classifier pattern. "cls_feat" matches both, and is an embedding."""
    return bool(_CLASSIFIER_NAME_PATTERN.search(name)) and not _EMBEDDING_NAME_PATTERN.search(name)


def format_tensor_signatures(values: list[Any]) -> str:
    """Returns the names, types and shapes of a session's inputs or outputs, for an error message."""
    return ", ".join(f"{value.name} {value.type} {value.shape}" for value in values) or "nothing"
