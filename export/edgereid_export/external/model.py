"""Runs a third-party single-image ONNX model unmodified, and adapts it for export. It needs no torch."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgereid_export.external.adapter import adapt_to_edgereid_interface
from edgereid_export.external.convention import Convention
from edgereid_export.external.dynamic_batch import is_batch_invariant
from edgereid_export.external.loading import convert_to_fp32_at_export_opset, load_onnx, make_runnable
from edgereid_export.external.signature import parse_image_input, select_embedding_output
from edgereid_export.onnx.precision import has_fp16_tensors
from edgereid_runtime.arrays import Floats, NamedArrays, Pixels, l2_normalize
from edgereid_runtime.backends.onnx_runtime import open_session
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.graph import EMBEDDING, FRAMES
from edgereid_runtime.formats.manifest import Manifest


class ExternalModel:
    """Runs the original graph, as the reference backend of the parity check.

    The graph is changed only where ONNX Runtime cannot run it correctly: opsets below 7, and
    `MeanVarianceNormalization`. A graph that is not batch-invariant is run on one image at a time.

    Args:
        path: The ONNX file.
        convention: Its pixel normalization and channel order. None is refused, after the file's other checks.
        size: Its height and width, if they are dynamic in the graph.
        embedding: The name of the output that is the embedding, if it has several.
        title: The model's name in the manifest. The default is the file name.
    """

    name, device, max_batch = "the original graph", "cpu", 16

    def __init__(
        self,
        path: Path,
        convention: Convention | None,
        size: tuple[int, int] | None = None,
        embedding: str | None = None,
        title: str | None = None,
    ) -> None:
        proto = load_onnx(path)
        original_bytes = proto.SerializeToString()
        self._path, self._proto = path, make_runnable(proto, path)
        self._session = open_session(self._proto.SerializeToString())
        self._input = parse_image_input(self._session, path, size)
        self._output = select_embedding_output(self._session, path, embedding)
        self.inferred_output = self._output if embedding is None and len(self._session.get_outputs()) > 1 else None
        self.convention = self._validate_convention(convention)
        height, width = self._input.height, self._input.width
        embedding_width = self.compute_features(np.zeros((1, height, width, 3), np.uint8), self.convention).shape[1]
        if not (self._input.fixed_batch_size or self._supports_batching()):
            self._input = replace(self._input, fixed_batch_size=1)
        input_key = f"{self.convention.key} {height}x{width}"
        if len(proto.graph.output) > 1:
            input_key += f" {self._output}"
        self.manifest = Manifest(
            model=f"external, {title or path.name}",
            parameters=sum(int(np.prod(weights.dims)) for weights in proto.graph.initializer),
            height=height,
            width=width,
            window=1,
            token_width=embedding_width,
            embedding_width=embedding_width,
            space=hashlib.sha256(original_bytes + input_key.encode()).hexdigest()[:16],
            precision="fp16" if has_fp16_tensors(ir.from_proto(proto)) else "fp32",
        )

    @property
    def has_uint8_input(self) -> bool:
        """Whether the input is uint8, so that only its channel order is unknown."""
        return self._input.dtype == "uint8"

    def run(self, inputs: NamedArrays) -> NamedArrays:
        """Returns the L2-normalized embeddings [N, E] of the frames, preprocessed by `self.convention`."""
        with np.errstate(invalid="ignore"):  # a zero row becomes NaN, which the Embedder refuses
            return {EMBEDDING: l2_normalize(self.compute_features(inputs[FRAMES], self.convention))}

    def close(self) -> None:
        """Releases the ONNX Runtime session."""
        self._session = None

    def build_adapted_graph(self) -> ir.Model:
        """Returns the network as a graph from `frames` to `embedding`, at the export opset and with a dynamic batch."""
        model = convert_to_fp32_at_export_opset(self._proto, self._path)
        try:
            return adapt_to_edgereid_interface(
                model, self._input, self.convention, self._output, self.manifest.embedding_width
            )
        except EdgeReidError as error:
            raise EdgeReidError(f"{self._path}: {error}") from error

    def compute_features(self, frames: Pixels, convention: Convention) -> Floats:
        """Returns the original graph's output for RGB `frames` that are preprocessed by `convention`."""
        outputs = self._input.run_session(self._session, self._output, convention.preprocess_frames(frames), self._path)
        return outputs.reshape(len(frames), -1)

    def _validate_convention(self, convention: Convention | None) -> Convention:
        if self.has_uint8_input and not (convention and convention.preset == "none"):
            raise EdgeReidError(
                f"{self._path} takes uint8 pixels, and so normalizes them itself. "
                'Pass `normalize="none"`, and `color="bgr"` if it takes BGR.'
            )
        if convention is None:
            raise EdgeReidError(
                f"{self._path} has no known input convention, and a wrong one silently gives wrong embeddings. "
                "Pass `normalize=...` "
                '(imagenet, unit or none), or `mean=...` and `std=...`, and `color="bgr"` if it takes BGR.'
            )
        return convention

    def _supports_batching(self) -> bool:
        """Tests batch invariance, since many graphs declare a dynamic batch but are correct only at size 1."""
        try:
            return is_batch_invariant(
                lambda frames: self.compute_features(frames, self.convention), self._input.height, self._input.width
            )
        except EdgeReidError:
            return False
