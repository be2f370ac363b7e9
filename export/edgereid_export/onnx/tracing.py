"""Traces a PyTorch module to an FP32 ONNX graph with dynamic batch axes."""

import logging
import warnings
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch.overrides import TorchFunctionMode

from edgereid_export.onnx.fp32_precision import align_with_legacy_tf32_flag
from edgereid_export.onnx.serialization import OPSET, check_fits_in_onnx_file, clean_up_graph
from edgereid_runtime.formats.graph import BATCH_AXES, DTYPES, get_input_shapes, get_output_shapes
from edgereid_runtime.formats.manifest import Manifest


class _GlobalPoolAsMean(TorchFunctionMode):
    """Traces global average pooling as a mean. PyTorch's decomposition changes strides, which exports as a Gather."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.adaptive_avg_pool2d and args[1:] in ((1,), ((1, 1),)):
            return args[0].mean((-2, -1), keepdim=True)
        return func(*args, **(kwargs or {}))


def trace_to_onnx(module: torch.nn.Module, manifest: Manifest) -> ir.Model:
    """Traces a module from `build_inference_module`. `serialize_model_with_manifest` adds the manifest later."""
    check_fits_in_onnx_file(manifest.parameters)
    # Three distinct batch sizes above 1, so that the exporter neither specializes nor unifies an axis.
    example_inputs = {}
    for batch_size, (name, shape) in zip((2, 3, 5), get_input_shapes(manifest, 1).items(), strict=False):
        example_inputs[name] = torch.zeros(batch_size, *shape[1:], dtype=getattr(torch, DTYPES[name]))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), _GlobalPoolAsMean(), align_with_legacy_tf32_flag():
        warnings.simplefilter("ignore")  # they concern PyTorch's internals, which a user cannot act on
        program = torch.onnx.export(
            module,
            tuple(example_inputs.values()),
            input_names=list(example_inputs),
            output_names=list(get_output_shapes(manifest, 1)),
            dynamic_shapes=[{0: BATCH_AXES[name]} for name in example_inputs],
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model: ir.Model = program.model
    # Constant folding has no size limit, so that transposed weights become initializers, which can be quantized.
    onnxscript.optimizer.optimize_ir(model, input_size_limit=2**31, output_size_limit=2**31)
    for node in model.graph:  # so that messages name a layer as the checkpoint does
        weights = node.inputs[1] if node.op_type in ("Conv", "MatMul") else None
        if weights and str(weights.name).endswith(".weight"):
            node.outputs[0].name = str(weights.name).removeprefix("model.").removesuffix(".weight")
    clean_up_graph(model)
    return model
