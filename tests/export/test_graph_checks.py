import numpy as np
import onnx_ir as ir
import pytest

from edgereid import CheckError
from edgereid_export.tensorrt.graph_checks import check_tensorrt_compatibility


def find_node(model, operator, reads_constant=None):
    nodes = (node for node in model.graph if node.op_type == operator)
    return next(
        node for node in nodes if reads_constant is None or (node.inputs[0].const_value is not None) == reads_constant
    )


def set_constant_input(node, index, array):
    node.replace_input_with(index, ir.val("injected", const_value=ir.tensor(array), dtype=ir.tensor(array).dtype))


VIOLATIONS = {
    "opset 21": lambda model: model.opset_imports.update({"": 21}),
    "not an operator": lambda model: setattr(find_node(model, "Relu"), "op_type", "QLinearConv"),
    "mixes float types": lambda model: set_constant_input(find_node(model, "Conv"), 2, np.zeros(64, np.float16)),
    "not first cast": lambda model: find_node(model, "Sub").replace_input_with(0, model.graph.inputs[0]),
    "hard-coded batch size": lambda model: set_constant_input(find_node(model, "Reshape"), 1, np.array([2, 512, 6])),
    "no zero point": lambda model: find_node(model, "QuantizeLinear").replace_input_with(2, None),
    "is uint8": lambda model: set_constant_input(find_node(model, "QuantizeLinear"), 2, np.array(0, np.uint8)),
    "is int32": lambda model: set_constant_input(find_node(model, "DequantizeLinear", True), 2, np.zeros(64, np.int32)),
    "other than 0": lambda model: set_constant_input(find_node(model, "QuantizeLinear"), 2, np.array(3, np.int8)),
    "not a positive": lambda model: set_constant_input(find_node(model, "QuantizeLinear"), 1, np.array(0, np.float32)),
    "activation per channel": lambda model: set_constant_input(
        find_node(model, "QuantizeLinear"), 1, np.ones(3, np.float32)
    ),
    "another axis": lambda model: find_node(model, "DequantizeLinear", True).attributes.add(ir.AttrInt64("axis", 1)),
}


@pytest.mark.parametrize("model", ["hcstnet", "cet"])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_uint8_input_is_read_only_by_cast(get_export, model, precision):
    graph = ir.load(get_export(precision, "tensorrt", model))
    assert {node.op_type for node in graph.graph.inputs[0].consumers()} == {"Cast"}
    graph.graph.append(ir.node("Shape", [graph.graph.inputs[0]]))
    with pytest.raises(CheckError, match="not first cast"):
        check_tensorrt_compatibility(graph)


@pytest.fixture(scope="module")
def int8_model(get_export):
    model = ir.load(get_export("int8", "tensorrt"))
    check_tensorrt_compatibility(model)
    return model


@pytest.mark.parametrize("message", VIOLATIONS)
def test_injected_tensorrt_violation_is_reported(int8_model, message):
    model = int8_model.clone()
    VIOLATIONS[message](model)
    with pytest.raises(CheckError, match=message):
        check_tensorrt_compatibility(model)
