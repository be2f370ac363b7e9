"""Loads third-party ONNX files, and refuses or rewrites the operators that ONNX Runtime cannot run correctly."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from edgereid_export.onnx.precision import convert_to_fp32, has_fp16_tensors
from edgereid_export.onnx.serialization import OPSET
from edgereid_runtime.errors import EdgeReidError, summarize_error
from edgereid_runtime.formats.onnx_structure import has_external_data

_MIN_OPSET = 7  # the oldest that ONNX Runtime runs
_PYTORCH_DOMAINS = ("org.pytorch.aten", "aten", "prim", "org.pytorch.prim")
_VARIANCE_NORM_OPERATOR = "MeanVarianceNormalization"
_VARIANCE_NORM_EPSILON = 1e-9
_VARIANCE_NORM_DEFAULT_AXES = (0, 2, 3)
_AXES_INPUT_OPSET = 18  # from this opset, a reduction takes its axes as an input and not as an attribute


def load_onnx(path: Path, load_external_data: bool = True) -> onnx.ModelProto:
    """Loads a model. External data is read only from the model's own directory."""
    try:
        return onnx.load(path, load_external_data=load_external_data)
    except Exception as error:  # protobuf's and onnx's errors share no narrower base
        raise EdgeReidError(f"{path} is not a readable ONNX file: {summarize_error(error)}") from error


def make_runnable(proto: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Returns the model, changed only where ONNX Runtime cannot run it correctly. `path` names it in errors."""
    if has_external_data(proto.SerializeToString(), path):  # onnx has loaded all but sparse tensors
        raise EdgeReidError(f"{path} keeps sparse weights in other files. Save it as one file.")
    reject_unsupported_operators(proto, path)
    if (get_opset(proto) or OPSET) < _MIN_OPSET:
        proto = convert_opset(proto, _MIN_OPSET, path)
    return decompose_mean_variance_norms(proto)


def convert_to_fp32_at_export_opset(proto: onnx.ModelProto, path: Path) -> ir.Model:
    """Returns a copy of the model in FP32 and at `OPSET`. `path` names it in errors."""
    if has_fp16_tensors(model := ir.from_proto(proto)):  # first, since onnx's converter adds FP32 constants
        convert_to_fp32(model)
        proto = ir.to_proto(model)
    return ir.from_proto(convert_opset(proto, OPSET, path))


def get_opset(proto: onnx.ModelProto) -> int | None:
    """Returns the model's opset for the standard domain, or None if it imports none."""
    return next((opset.version for opset in proto.opset_import if opset.domain in ("", "ai.onnx")), None)


def convert_opset(proto: onnx.ModelProto, opset: int, path: Path) -> onnx.ModelProto:
    """Returns the model converted to `opset`. `path` names it in the error message."""
    try:
        return onnx.version_converter.convert_version(proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise EdgeReidError(
            f"Cannot convert {path} from opset {get_opset(proto)} to {opset}. "
            f"Export it again at opset {OPSET}. ({summarize_error(error)})"
        ) from error


def reject_unsupported_operators(proto: onnx.ModelProto, path: Path) -> None:
    """Raises EdgeReidError for a batch norm in training mode, or for an operator that only PyTorch implements."""
    for node in _iter_graph_and_function_nodes(ir.from_proto(proto)):
        # Before opset 14, the outputs of the running statistics imply training mode.
        if node.op_type == "BatchNormalization" and (
            node.attributes.get_int("training_mode") or any(output.name for output in node.outputs[1:])
        ):
            raise EdgeReidError(
                f"{path} has a BatchNormalization in training mode (output {node.outputs[0].name!r}), so a crop's "
                "embedding would depend on the other crops in its batch. Call `model.eval()`, and export it again."
            )
        if node.op_type == "ATen" or node.domain in _PYTORCH_DOMAINS:
            operator = node.attributes.get_string("operator") or node.op_type
            raise EdgeReidError(
                f"{path} uses the ATen operator {operator!r}, which only PyTorch can run. Export it again with "
                "torch.onnx.export's default operator_export_type, or with dynamo=True, so that it has only standard "
                "ONNX operators."
            )


def decompose_mean_variance_norms(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with each `MeanVarianceNormalization` decomposed, or `proto` itself if it has none.

    ONNX Runtime's kernel lacks the epsilon of ONNX's definition, and so gives NaN for a group with zero variance.
    """
    if not any(node.op_type == _VARIANCE_NORM_OPERATOR for node in proto.graph.node):
        return proto
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    for node in list(model.graph):
        if node.op_type == _VARIANCE_NORM_OPERATOR:
            tape = ir.tape.Tape()
            output = _decompose_mean_variance_norm(node, tape, model.opset_imports[""])
            ir.convenience.replace_nodes_and_values(model.graph, node, [node], tape.nodes, node.outputs, [output])
    ir.passes.common.NameFixPass()(model)
    return ir.to_proto(model)


def _iter_graph_and_function_nodes(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def _decompose_mean_variance_norm(node: ir.Node, tape: ir.tape.Tape, opset: int) -> ir.Value:
    axes = list(node.attributes.get_ints("axes", _VARIANCE_NORM_DEFAULT_AXES))

    def add_mean(values: ir.Value) -> ir.Value:
        if opset < _AXES_INPUT_OPSET:
            return tape.op("ReduceMean", [values], {"axes": axes})
        return tape.op("ReduceMean", [values, tape.op("Constant", [], {"value": ir.tensor(axes, ir.DataType.INT64)})])

    source = node.inputs[0]
    assert source is not None
    values = tape.op("Cast", [source], {"to": ir.DataType.FLOAT})  # FP16 would round the epsilon to zero
    centered = tape.op("Sub", [values, add_mean(values)])
    # The mean of equal values can have a rounding error, which the division would amplify to one standard deviation.
    centered = tape.op("Sub", [centered, add_mean(centered)])
    std = tape.op("Sqrt", [add_mean(tape.op("Mul", [centered, centered]))])
    epsilon = tape.op("Constant", [], {"value": ir.tensor(_VARIANCE_NORM_EPSILON, ir.DataType.FLOAT)})
    normalized = tape.op("Div", [centered, tape.op("Add", [std, epsilon])])
    return tape.op("Cast", [normalized], {"to": source.dtype or ir.DataType.FLOAT})
