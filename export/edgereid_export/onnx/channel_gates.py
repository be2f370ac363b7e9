"""Batches the identical channel gates of a block into one.

OSNet applies the same small gate to each of a block's four streams. The gate's layers have almost no arithmetic, so
their time is per-operator overhead, which on a GPU is one kernel launch each.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import onnx_ir as ir


class _ChannelGate(NamedTuple):
    """Holds the nodes that map the channel means [N, C, 1, 1] to a weight for each channel."""

    means: ir.Value
    nodes: list[ir.Node]
    channel_count: int

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def compute_signature(self) -> Hashable:
        """Returns a value that is equal for two gates only if they compute the same function."""
        indices: dict[ir.Value | None, Hashable] = {None: None, self.means: -1}
        steps = []
        for index, node in enumerate(self.nodes):
            inputs = tuple(indices[value] if value in indices else _get_constant_key(value) for value in node.inputs)
            steps.append((node.op_type, repr(sorted(node.attributes.items())), inputs))
            indices[node.outputs[0]] = index
        return self.channel_count, tuple(steps)


def merge_channel_gates(graph: ir.Graph) -> None:
    """Merges identical gates in place. The graph must be sorted and have shapes, and needs `clean_up_graph` after."""
    gate_groups: dict[Hashable, list[_ChannelGate]] = defaultdict(list)
    depths: dict[ir.Value | None, int] = {}  # the number of global pools on the longest path to each value
    nodes = list(graph)
    for index, node in enumerate(nodes):
        depth = max((depths.get(value, 0) for value in node.inputs), default=0)
        if node.op_type == "GlobalAveragePool":
            depth += 1
            if gate := _match_channel_gate_subgraph(node, nodes[index + 1 :]):
                gate_groups[depth, gate.compute_signature()].append(gate)  # gates of one depth are independent
        depths.update(dict.fromkeys(node.outputs, depth))
    for gates in gate_groups.values():
        if len(gates) > 1:
            _merge_gates_along_batch_axis(graph, gates)


def _match_channel_gate_subgraph(pool: ir.Node, later_nodes: list[ir.Node]) -> _ChannelGate | None:
    """Returns the subgraph from `pool` to a sigmoid, if its only other inputs are constants and it has one output."""
    means = pool.outputs[0]
    gate_values, nodes = {means}, []
    for node in later_nodes:
        activations = {value for value in node.inputs if value and value.const_value is None}
        if activations and activations <= gate_values and len(node.outputs) == 1:
            gate_values.add(node.outputs[0])
            nodes.append(node)
            if node.op_type == "Sigmoid":
                break
    else:
        return None
    is_self_contained = all(consumer in nodes for node in (pool, *nodes[:-1]) for consumer in node.successors())
    input_shape, output_shape = (value.shape[1:] if value.shape else () for value in (means, nodes[-1].outputs[0]))
    if is_self_contained and input_shape == output_shape and len(input_shape) == 3 and isinstance(input_shape[0], int):
        return _ChannelGate(means, nodes, input_shape[0])
    return None


def _merge_gates_along_batch_axis(graph: ir.Graph, gates: list[_ChannelGate]) -> None:
    """Feeds the means of all `gates` to the first gate, as additional batch rows, and splits its output."""
    first, tape = gates[0], ir.tape.Tape(graph)

    def add_reshape(value: ir.Value, channel_count: int) -> ir.Value:
        return tape.op("Reshape", [value, tape.op("Constant", [], {"value": ir.tensor([-1, channel_count, 1, 1])})])

    output_uses = [list(gate.output.uses()) for gate in gates]
    input_uses = list(first.means.uses())
    batched_means = add_reshape(tape.op("Concat", [gate.means for gate in gates], {"axis": 1}), first.channel_count)
    for node, index in input_uses:
        node.replace_input_with(index, batched_means)
    for node in first.nodes:
        node.outputs[0].shape = None
    split_sizes = tape.op("Constant", [], {"value": ir.tensor([first.channel_count] * len(gates))})
    concatenated = add_reshape(first.output, first.channel_count * len(gates))
    outputs = tape.op_multi_out("Split", [concatenated, split_sizes], {"axis": 1}, num_outputs=len(gates))
    for uses, output in zip(output_uses, outputs, strict=True):
        for node, index in uses:
            node.replace_input_with(index, output)


def _get_constant_key(constant: ir.Value | None) -> Hashable:
    assert constant is not None
    assert constant.const_value is not None
    array = constant.const_value.numpy()
    return array.dtype.str, array.shape, array.tobytes()
