"""Runs .onnx files with OpenVINO, on the CPU.

OpenVINO is slow with dynamic shapes. The frame encoder is therefore compiled for a few static batch sizes, and each
call is split among those. With enough frames each core runs its own stream, which avoids a barrier at every layer.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edgereid_runtime.arrays import Floats, NamedArrays, Pixels
from edgereid_runtime.backends.onnx_runtime import has_int8_saturation
from edgereid_runtime.backends.openvino_library import check_not_forked_after_import, load_openvino
from edgereid_runtime.backends.protocol import get_default_batch_size
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.graph import EMBEDDING, FRAMES, PAST, TOKENS, WINDOWS, get_main_output_name
from edgereid_runtime.formats.manifest import DetectorManifest
from edgereid_runtime.formats.onnx_structure import read_manifest
from edgereid_runtime.system.fork import ForkGuard, prevent_destruction_in_forked_child
from edgereid_runtime.system.hardware import count_usable_cores

_TYPICAL_BATCH_SIZE = 8  # frames: one clip, or the boxes of a busy camera


class OpenVinoBackend:
    """Runs an exported model on the CPU. Calls from several threads are serialized.

    Args:
        path: The file, which must not use external data.
        threads: The number of CPU threads. By default there is one per usable core.
        bf16: Whether to compute in bf16 if the CPU supports it. INT8 layers and detectors are unaffected.

    Attributes:
        bf16 (bool): Whether it computes in bf16.
    """

    name, device = "OpenVINO", "cpu"

    def __init__(self, path: Path, threads: int | None = None, bf16: bool = False) -> None:
        self.manifest = read_manifest(path)
        self.max_batch = get_default_batch_size(self.manifest, on_gpu=False)
        self._lock, self._fork_guard = threading.Lock(), ForkGuard()
        prevent_destruction_in_forked_child(self)
        openvino = load_openvino()
        with _translate_openvino_errors(f"load {path}"):
            core = openvino.Core()
            graph = core.read_model(path.read_bytes())
            is_saturation_free = self.manifest.quantisation and self.manifest.quantisation.is_saturation_free
            if not is_saturation_free and _has_int8_layers(graph) and has_int8_saturation():
                raise EdgeReidError(
                    f"OpenVINO computes the INT8 model {path} incorrectly on a CPU without VNNI. "
                    'Pass `backend="onnxruntime"`, or export its source again with `target="cpu"`.'
                )
            is_detector = isinstance(self.manifest, DetectorManifest)
            # bf16 would round a coordinate above 512 to a multiple of 4 pixels.
            self.bf16 = bf16 and not is_detector and has_bf16_instructions(core)
            if self.bf16:
                _remove_input_scaling(graph)
            threads = threads or count_usable_cores()
            config = {
                "INFERENCE_PRECISION_HINT": "bf16" if self.bf16 else "f32",
                "INFERENCE_NUM_THREADS": threads,
                "ENABLE_CPU_PINNING": False,  # a pinned thread would wait for a core that the detector occupies
            }

            def compile_subgraph(subgraph: Any, stream_count: int) -> Any:
                return core.compile_model(subgraph, "CPU", config | {"NUM_STREAMS": stream_count})

            stream_count = min(threads, self.max_batch)
            # (batch size, stream count), in descending order of frames per round.
            stream_batch_size = 1 if is_detector else max(1, _TYPICAL_BATCH_SIZE // stream_count)
            layouts = dict.fromkeys([(stream_batch_size, stream_count), (1, stream_count), (1, 1)])
            with ThreadPoolExecutor(threads) as pool:  # each compilation uses one core
                encoders = {
                    (batch_size, count): pool.submit(
                        compile_subgraph, _extract_encoder(graph, batch_size, openvino), count
                    )
                    for batch_size, count in layouts
                }
                head = self.manifest.window > 1 and pool.submit(compile_subgraph, _extract_head(graph, openvino), 1)
            self._encoders = [
                _StaticEncoder(future.result(), *layout, self.max_batch) for layout, future in encoders.items()
            ]
            self._head = head.result().create_infer_request() if head else None

    def run(self, inputs: NamedArrays) -> NamedArrays:
        """Encodes the frames and, for a sequence model, fuses each window of their tokens."""
        check_not_forked_after_import()
        with self._lock, _translate_openvino_errors("run the model"):
            if not self._encoders:
                raise EdgeReidError("This model is closed.")
            remaining_frames, token_batches = inputs[FRAMES], []
            for encoder in self._encoders:
                while count := encoder.count_frames_in_full_batches(len(remaining_frames)):
                    token_batches.append(encoder.encode_full_batches(remaining_frames[:count]))
                    remaining_frames = remaining_frames[count:]
            tokens = np.concatenate(token_batches)
            if self._head is None:
                return {get_main_output_name(self.manifest): tokens}
            head_outputs = self._head.infer([inputs[FRAMES], tokens, inputs[PAST], inputs[WINDOWS]])
            return {EMBEDDING: head_outputs[0], TOKENS: tokens}

    def close(self) -> None:
        """Releases the compiled models after any running call. It does nothing in a forked child."""
        if self._fork_guard.is_inherited:
            return
        with self._lock:
            self._encoders, self._head = [], None


class _StaticEncoder:
    """Runs the frame encoder, compiled for a static `batch_size`, on `stream_count` parallel streams."""

    def __init__(self, compiled_model: Any, batch_size: int, stream_count: int, max_frames: int) -> None:
        self._batch_size, self._stream_count = batch_size, stream_count
        self._requests = [
            compiled_model.create_infer_request() for _ in range(1 if stream_count == 1 else max_frames // batch_size)
        ]

    def count_frames_in_full_batches(self, frame_count: int) -> int:
        """Returns how many of `frame_count` to encode here, excluding a last round that would idle half the streams."""
        request_count = min(frame_count // self._batch_size, len(self._requests))
        remainder = request_count % self._stream_count
        return self._batch_size * (request_count - remainder if 2 * remainder <= self._stream_count else request_count)

    def encode_full_batches(self, frames: Pixels) -> Floats:
        """Returns one row per frame. The frame count must come from `count_frames_in_full_batches`."""
        if self._stream_count == 1:
            rows: Floats = self._requests[0].infer([frames])[0]
            return rows
        requests = self._requests[: len(frames) // self._batch_size]
        for request, batch_frames in zip(
            requests, frames.reshape(-1, self._batch_size, *frames.shape[1:]), strict=True
        ):
            request.wait()  # it is still running if KeyboardInterrupt ended the previous call
            request.get_input_tensor().data[:] = batch_frames
            request.start_async()
        for request in requests:
            request.wait()
        return np.concatenate([request.get_output_tensor().data for request in requests])


def has_bf16_instructions(core: Any) -> bool:
    """Returns whether this CPU has instructions for bf16, according to an `openvino.Core`."""
    return "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _has_int8_layers(graph: Any) -> bool:
    return any(node.get_type_name() == "FakeQuantize" for node in graph.get_ops())


def _remove_input_scaling(graph: Any) -> None:
    """Removes the input scaling of a network that starts with an instance norm, which cancels it anyway.

    bf16 represents every uint8 value exactly, but not a scaled one, and the norm amplifies that error in a dim crop.
    """
    chain_nodes = [_get_single_consumer(graph.input(FRAMES).get_node())]
    while chain_nodes[-1] and chain_nodes[-1].get_type_name() in (
        "Convert",
        "Subtract",
        "Multiply",
        "Transpose",
        "Gather",
    ):
        chain_nodes.append(_get_single_consumer(chain_nodes[-1]))
    if not (norm := chain_nodes[-1]) or norm.get_type_name() != "MVN":
        return
    for node in chain_nodes:
        op_type = node.get_type_name()
        if (
            op_type in ("Subtract", "Multiply")
            and (operand := node.input_value(1).get_node()).get_type_name() == "Constant"
        ):
            if op_type == "Multiply":  # fold the scale into the norm's epsilon
                norm.set_attribute("eps", norm.get_attributes()["eps"] / float(np.mean(operand.data**2)))
            node.output(0).replace(node.input_value(0))


def _get_single_consumer(node: Any) -> Any:
    consumers = [port.get_node() for port in node.output(0).get_target_inputs()]
    consumers = [consumer for consumer in consumers if consumer.get_type_name() != "ShapeOf"]
    return consumers[0] if len(consumers) == 1 else None


def _extract_encoder(graph: Any, batch_size: int, openvino: Any) -> Any:
    """Returns the subgraph from `batch_size` frames to tokens, or to the output if the model has no head."""
    graph = graph.clone()
    output = graph.output(TOKENS if len(graph.outputs) > 1 else 0)
    frames = graph.input(FRAMES)
    encoder = openvino.Model([output.get_node().input_value(0)], [frames.get_node()])
    encoder.reshape([batch_size, *(dimension.get_length() for dimension in list(frames.get_partial_shape())[1:])])
    return encoder


def _extract_head(graph: Any, openvino: Any) -> Any:
    """Returns the head subgraph, whose second input is the new frames' tokens. It uses only the shape of `frames`."""
    graph = graph.clone()
    frames, past, windows = (graph.input(name) for name in (FRAMES, PAST, WINDOWS))
    tokens = openvino.op.Parameter(past.get_element_type(), past.get_partial_shape())
    for consumer in past.get_target_inputs():
        if (node := consumer.get_node()).get_type_name() == "Concat":
            node.input(0).replace_source_output(tokens.output(0))
    inputs = [frames.get_node(), tokens, past.get_node(), windows.get_node()]
    return openvino.Model([graph.output(EMBEDDING).get_node().input_value(0)], inputs)


@contextmanager
def _translate_openvino_errors(action: str) -> Iterator[None]:
    """Converts an OpenVINO exception in the block into an EdgeReidError that names `action`."""
    try:
        yield
    except EdgeReidError:
        raise
    except Exception as error:  # its exceptions have no narrower base class
        lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Exception from")]
        reason = " ".join(lines)[:300] or type(error).__name__
        raise EdgeReidError(f'OpenVINO cannot {action}: {reason}. Pass `backend="onnxruntime"`.') from error
