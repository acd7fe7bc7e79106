"""What a device holds before a step starts. A peak leaves it out, and a total budget includes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Iterator

import tensorflow as tf

from gradcheckpoint.ir.graph import Graph, Node, Tensor
from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.machine.allocator import Resident
from gradcheckpoint.machine.model import Machine
from gradcheckpoint.ops.facts import PURE, Kind, kind_of
from gradcheckpoint.read.machine import device_name
from gradcheckpoint.tf import private, private_tape, walk


def find_resident(
    whole: tf.Graph, step: Graph, forward: Container[Node], folded: Container[Node], machine: Machine
) -> Resident:
    """Return the bytes on the fullest device of the machine's type. Variables count even if the step uses none."""
    weights, slots, inputs, initial = tables = [Counter[str]() for _ in Resident._fields]
    constants: dict[Hashable, tuple[str, int]] = {}
    for op, placement, spec in _variables(whole):
        device, nbytes = device_name(placement, machine), _nbytes(spec)
        (weights if step.by_op.get(op) in forward else slots)[device] += nbytes
        if (value := _constant_initial_value(op, machine)) is not None:
            constants[device, _identity(value)] = device, nbytes
    for device, nbytes in constants.values():
        initial[device] += nbytes
    for tensor in _given(step, folded):
        inputs[tensor.node.device] += tensor.nbytes
    type_ = machine.device.partition(":")[0]
    devices = {device for table in tables for device in table if f"{type_}:" in device}
    return max((Resident(*(table[d] for table in tables)) for d in sorted(devices)), key=sum, default=Resident())


def borrowing_variables(step: Graph, machine: Machine) -> dict[Node, int]:
    """Return the bytes of each variable that shares the buffer of its initial value until it is first updated."""
    handles = (node for node in step.nodes if node.type == "VarHandleOp" and node.placed)
    return {node: _nbytes(_spec(node.op)) for node in handles if _constant_initial_value(node.op, machine) is not None}


def _given(step: Graph, folded: Container[Node]) -> list[Tensor]:
    """Return the feeds, and the constants that are left once Grappler has folded what it can."""
    feeds = [node.outputs[0] for node in step.nodes if node.kind is Kind.FEED and not node.inputs]
    read = {
        tensor for node in step.nodes if node not in folded for tensor in step.inputs[node] if tensor.node in folded
    }
    constants = {(t.node.device, _identity(t.real) if t.node.placed and t.node.type == "Fill" else t): t for t in read}
    return [*feeds, *constants.values()]


def _constant_initial_value(variable: tf.Operation, machine: Machine) -> tf.Tensor | None:
    """Return the initial value if it is a constant. A session keeps each constant of the ops that it has run."""
    if variable.graph.building_function:
        return None
    assignments = [op for op in variable.outputs[0].consumers() if op.type in ("Assign", "AssignVariableOp")]
    if not assignments:
        return None
    value = walk.before(min(assignments, key=private.serial).inputs[1])
    if value.op.type not in ("Const", "Fill") and _nbytes(_spec(variable)) >= machine.folded_bytes:
        return None
    sources = reach([value.op], lambda op: [tensor.op for tensor in op.inputs] if kind_of(op.type) in PURE else ())
    return value if all(kind_of(op.type) in (*PURE, Kind.CONSTANT) for op in sources) else None


def _identity(value: tf.Tensor) -> Hashable:
    """Return a key that is the same for the fills that Grappler merges, such as the zeros of Adam's two moments."""
    filling = tf.get_static_value(value.op.inputs[1]) if value.op.type == "Fill" else None
    if filling is None or any(op.control_inputs for op in (value.op, value.op.inputs[1].op)):
        return value.op
    colocated = {*value.op.colocation_groups()} - {f"loc:@{value.op.name}".encode()}
    return repr(filling), value.dtype, str(value.shape), *sorted(colocated)


def _spec(variable: tf.Operation) -> tf.TensorSpec:
    return tf.TensorSpec(variable.get_attr("shape"), variable.get_attr("dtype"))


def _nbytes(spec: tf.TensorSpec) -> int:
    return (spec.shape.num_elements() or 0) * spec.dtype.size


def _variables(graph: tf.Graph) -> Iterator[tuple[tf.Operation, str, tf.TensorSpec]]:
    """Yield the op, the device and the type of each variable that the graph makes or, as a function, is given."""
    for op in graph.get_operations():
        if kind_of(op.type) is Kind.VARIABLE:
            yield op, op.device, _spec(op)
    devices = {inner.op: outer.device for outer, inner in getattr(graph, "captures", ())}
    for handle in getattr(graph, "inputs", ()):
        if handle.dtype == tf.resource and (spec := private_tape.variable_spec(handle)) is not None:
            device = devices.get(handle.op, "")
            yield handle.op, "" if "COMPOSITE" in device else device, spec  # one handle for the copies of all replicas
