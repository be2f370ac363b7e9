"""Runs a PyTorch model behind the same `Backend` protocol as an exported one."""

from pathlib import Path
from typing import Any

import msgspec
import torch

from edgereid.models.base import ReidModel
from edgereid.models.checkpoint import build_manifest, load_model_and_stranger_distance
from edgereid.models.config import ModelConfig
from edgereid_export.onnx.fp32_precision import override_fp32_precision
from edgereid_export.onnx.inference_module import build_inference_module
from edgereid_runtime.arrays import NamedArrays
from edgereid_runtime.backends.protocol import get_default_batch_size, parse_gpu_index
from edgereid_runtime.errors import EdgeReidError


class TorchBackend:
    """Adapts a PyTorch model to the `Backend` protocol. `model` is moved to `device` and set to eval mode in place."""

    name = "PyTorch"

    def __init__(self, model: ReidModel, config: ModelConfig, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self.manifest = build_manifest(model, config)
        self.graph = build_inference_module(model, self.manifest).eval()
        self.graph.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.device = torch.cuda.get_device_name(device) if on_gpu else "cpu"
        self.max_batch = get_default_batch_size(self.manifest, on_gpu)
        self._device = device

    def run(self, inputs: NamedArrays) -> NamedArrays:
        """Runs the model in full FP32, with the same named inputs and outputs as its exported graph."""
        # TF32 or bf16 rounding would add error to the reference of parity checks.
        with torch.no_grad(), override_fp32_precision("ieee", *_get_fp32_precision_settings(self._device)):
            outputs = self.graph(**{name: torch.tensor(array, device=self._device) for name, array in inputs.items()})
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}

    def close(self) -> None:
        """Drops the reference to the model, so that its memory can be freed."""
        self.graph = torch.nn.Module()


def _get_fp32_precision_settings(device: torch.device) -> tuple[Any, ...]:
    """Returns the objects that hold the `fp32_precision` of convolutions, RNNs and matrix products on `device`."""
    backends: Any = torch.backends
    if device.type == "cuda":
        return backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    return backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul


def open_checkpoint(path: Path, device: str | None = None, threads: int | None = None) -> TorchBackend:
    """Loads a .pt file as a backend, by default on the CPU. `threads` applies to PyTorch in the whole process."""
    gpu_index = parse_gpu_index(device or "cpu")
    if gpu_index is not None and gpu_index >= torch.cuda.device_count():
        raise EdgeReidError(
            f'`device="{device}"` is not available: PyTorch finds {torch.cuda.device_count()} GPUs. '
            'Check the driver, or use `device="cpu"`.'
        )
    if threads:
        torch.set_num_threads(threads)
    model, config, stranger_distance = load_model_and_stranger_distance(path)
    backend = TorchBackend(model, config, torch.device("cpu") if gpu_index is None else torch.device("cuda", gpu_index))
    backend.manifest = msgspec.structs.replace(backend.manifest, stranger_distance=stranger_distance or msgspec.UNSET)
    return backend
