"""Runs .onnx files with ONNX Runtime, on the CPU or on CUDA."""

import importlib
import importlib.util
import io
import os
import subprocess
import sys
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edgereid_runtime.arrays import NamedArrays
from edgereid_runtime.backends.protocol import get_default_batch_size, parse_gpu_index
from edgereid_runtime.errors import EdgeReidError, summarize_error
from edgereid_runtime.formats.graph import FRAMES, count_unpadded_rows, pad_graph_inputs
from edgereid_runtime.formats.manifest import METADATA_KEY, DetectorManifest
from edgereid_runtime.formats.onnx_structure import decode_manifest, is_saturation_free_export, reject_external_data
from edgereid_runtime.system.extras import GPU_INSTALL_HINT, translate_import_errors
from edgereid_runtime.system.fork import prevent_destruction_in_forked_child
from edgereid_runtime.system.hardware import count_offline_cores, count_usable_cores

_CUDA_PROVIDER = "CUDAExecutionProvider"
# The default search benchmarks every algorithm for each new shape. TF32 would round the graph's FP32 layers.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}
# On CUDA, ONNX Runtime replans each convolution when its shape changes, so every call is padded to one batch size.
_CUDA_BATCH_SIZE = 8
# This optimizer quantizes the weights and biases that an INT8 export deliberately keeps in floating point.
_DISABLED_OPTIMIZERS = ["WeightBiasQuantization"]
# The ONNX model y = MatMulInteger(uint8 a, int8 b), serialized because a device has no onnx package.
MATMUL_INTEGER_MODEL = (
    b'\x08\t:>\n\x18\n\x01a\n\x01b\x12\x01y"\rMatMulInteger'
    b"\x12\x01gZ\t\n\x01a\x12\x04\n\x02\x08\x02Z\t\n\x01b\x12\x04\n\x02\x08\x03b\t\n\x01y\x12\x04\n\x02\x08\x06B\x04\n\x00\x10\x13"
)


class OnnxBackend:
    """Runs an exported model, given as a path or as bytes, on the CPU or on the GPU with the index `gpu`."""

    name = "ONNX Runtime"

    def __init__(self, model: Path | bytes, gpu: int | None = None, threads: int | None = None) -> None:
        is_saturation_free = has_int8_saturation() and is_saturation_free_export(model, _format_model_label(model))
        self._session = open_session(model, gpu=gpu, threads=threads, is_saturation_free=is_saturation_free)
        self._output_names = [output.name for output in self._session.get_outputs()]
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.manifest = decode_manifest(metadata.get(METADATA_KEY), _format_model_label(model))
        self.device = "cpu" if gpu is None else _get_gpu_name(gpu)
        self._is_padded = gpu is not None
        if not self._is_padded:
            self.max_batch = get_default_batch_size(self.manifest, False)
        elif isinstance(self.manifest, DetectorManifest):
            self.max_batch = 1  # padding would multiply the cost of the usual call, which has one frame
        else:
            self.max_batch = max(self.manifest.window, _CUDA_BATCH_SIZE)

    def run(self, inputs: NamedArrays) -> NamedArrays:
        """Runs one inference. On CUDA the inputs are padded to `max_batch` frames, and the outputs are trimmed."""
        if not self._is_padded:
            return self._run_session(inputs)
        frames = np.resize(inputs[FRAMES], (self.max_batch, *inputs[FRAMES].shape[1:]))
        outputs = self._run_session(pad_graph_inputs(inputs, self.max_batch) | {FRAMES: frames})
        return {name: array[: count_unpadded_rows(inputs)[name]] for name, array in outputs.items()}

    def close(self) -> None:
        """Releases the session, which frees its memory once any running call has ended."""
        self._session = None

    def _run_session(self, inputs: NamedArrays) -> NamedArrays:
        try:
            return dict(zip(self._output_names, self._session.run(self._output_names, inputs), strict=True))
        except Exception as error:  # its exceptions have no narrower base class
            raise EdgeReidError(f"ONNX Runtime cannot run the model: {summarize_error(error)}") from error


def open_onnx_file(path: Path, device: str | None, threads: int | None) -> OnnxBackend:
    """Loads an exported file, on the CPU unless `device` names a GPU."""
    return OnnxBackend(path, parse_gpu_index(device or "cpu"), threads)


def open_session(
    model: Path | bytes,
    *,
    gpu: int | None = None,
    threads: int | None = None,
    optimize: bool = True,
    is_saturation_free: bool = False,
) -> Any:
    """Returns an ONNX Runtime session for any graph, with edgereid's session options.

    Args:
        model: The file, which must not use external data, or a serialized graph.
        gpu: The index of the GPU, or None for the CPU. A GPU that cannot be used raises EdgeReidError.
        threads: The number of CPU threads. By default there is one per usable core.
        optimize: Whether ONNX Runtime may rewrite the graph. If False, each tensor is computed as written.
        is_saturation_free: Whether all int8 weights are known to be exact on the fast kernels of x86 without VNNI.
    """
    if isinstance(model, Path):
        reject_external_data(model)
    onnxruntime = load_onnx_runtime()
    onnxruntime.disable_telemetry_events()  # in case the application imported it first
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal only: errors are raised as exceptions
    # By default it pins one thread to each core, and every call then waits for the busiest core.
    options.intra_op_num_threads = threads or count_usable_cores()
    if has_int8_saturation() and not is_saturation_free:  # the workaround is up to three times slower
        options.add_session_config_entry("session.x64quantprecision", "1")
    # Spinning between calls would take CPU time from the application's detector.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu is not None:
        if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise EdgeReidError(
                f'This ONNX Runtime has no CUDA support, which `device="cuda:{gpu}"` needs. '
                f"Run {GPU_INSTALL_HINT}, or use an engine from `edgereid build`."
            )
        with redirect_stdout(io.StringIO()):  # it prints missing libraries, which the check below reports
            onnxruntime.preload_dlls()  # CUDA and cuDNN from pip's packages, where the linker does not look
        providers.insert(0, (_CUDA_PROVIDER, {"device_id": gpu, **_CUDA_OPTIONS}))
    try:
        session = onnxruntime.InferenceSession(
            model, options, providers, enable_fallback=False, disabled_optimizers=_DISABLED_OPTIMIZERS
        )
    except Exception as error:  # its exceptions have no narrower base class
        raise EdgeReidError(
            f"ONNX Runtime cannot load {_format_model_label(model)}: {summarize_error(error)}"
        ) from error
    if gpu is not None and _CUDA_PROVIDER not in session.get_providers():
        raise EdgeReidError(f"ONNX Runtime could not start on GPU {gpu}. Use the CPU, or run: edgereid doctor")
    return prevent_destruction_in_forked_child(session)


@cache
def load_onnx_runtime() -> Any:
    """Returns the `onnxruntime` module. Nothing else in edgereid may import it."""
    is_loaded = "onnxruntime" in sys.modules
    offline_count = 0 if is_loaded else count_offline_cores()
    if offline_count and _would_import_abort_process():
        upgrade_hint = 'pip install "onnxruntime>=1.27", or ' if sys.version_info >= (3, 11) else ""
        raise EdgeReidError(
            f"This ONNX Runtime would abort, because {offline_count} CPU cores are switched off. Run {upgrade_hint}"
            "sudo nvpmodel -m 0, for a power mode with all cores on. An engine from `edgereid build` runs in any mode."
        )
    try:
        with translate_import_errors():
            return importlib.import_module("onnxruntime")
    except ImportError as error:
        raise EdgeReidError(f"Cannot load onnxruntime ({summarize_error(error)}). Run: edgereid doctor") from error


def _would_import_abort_process() -> bool:
    """Returns whether importing ONNX Runtime aborts, as it does on ARM before 1.27, though not in every build.

    An abort cannot be caught, so the import is tried in a subprocess.
    """
    if os.uname().machine != "aarch64" or not importlib.util.find_spec("onnxruntime"):
        return False
    try:
        return subprocess.run([sys.executable, "-c", "import onnxruntime"], capture_output=True).returncode != 0
    except OSError:  # assume the worst, since an abort would terminate the application
        return True


@cache
def has_int8_saturation() -> bool:
    """Returns whether this CPU accumulates uint8 x int8 products in saturating 16 bits, as x86 without VNNI does."""
    onnxruntime = load_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(MATMUL_INTEGER_MODEL, options, ["CPUExecutionProvider"])
    (sums,) = session.run(None, {"a": np.full((16, 16), 255, np.uint8), "b": np.full((16, 16), 127, np.int8)})
    return bool((sums != 16 * 255 * 127).any())


def _format_model_label(model: Path | bytes) -> str:
    return str(model) if isinstance(model, Path) else "the graph"


def _get_gpu_name(gpu: int) -> str:
    from edgereid_runtime.backends.cuda import Gpu

    return Gpu(gpu).name
