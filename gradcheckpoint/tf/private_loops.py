"""TensorFlow's private API for loops. Each call is the same from 2.13 to 2.22."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import (
    cond_v2,
    control_flow_ops,
    control_flow_util,
    control_flow_util_v2,
    control_flow_v2_func_graphs,
    handle_data_util,
    list_ops,
    while_v2,
)

from gradcheckpoint.tf import private

functional_loop = while_v2.while_loop  # whether or not the process has turned such loops off
define = control_flow_util_v2.create_new_tf_function
empty_list = list_ops.empty_tensor_list
push = list_ops.tensor_list_push_back
pop = list_ops.tensor_list_pop_back

_GRAPHS = {"While": "_body_graph", "If": "_{}_graph", "Case": "_branch_graph_{}"}


class _InFrame(control_flow_ops.ControlFlowContext):
    """Puts new ops in a v1 loop, and unlike the loop's own context takes their inputs as they are."""

    def __init__(self, loop: Any) -> None:
        super().__init__()
        self._outer_context = loop

    def to_control_flow_context_def(self, context_def: Any, export_scope: Any = None) -> None:
        raise AssertionError("no op stays in this context")

    def AddOp(self, op: tf.Operation) -> None:
        private.join_context(op, self._outer_context)
        if all(control_flow_util.IsLoopConstantEnter(tensor.op) for tensor in op.inputs):
            private.add_controls(op, [self._outer_context.GetControlPivot().op])


@contextlib.contextmanager
def beside(op: tf.Operation) -> Iterator[None]:
    """Make ops in the v1 loop whose body ``op`` is part of, if there is one."""
    graph, loop = op.graph, control_flow_util.GetContainingWhileContext(control_flow_util.GetOutputContext(op))
    before = graph._get_control_flow_context()
    graph._set_control_flow_context(before if loop is None else _InFrame(loop))
    try:
        yield
    finally:
        graph._set_control_flow_context(before)


def variable_shape(handle: tf.Tensor) -> tuple[int | None, ...] | None:
    """Return the shape of the variable behind a handle, if the graph knows it."""
    known = handle_data_util.get_resource_handle_data(handle).shape_and_type
    shape = tf.TensorShape(known[0].shape if known else None)
    return None if shape.rank is None else tuple(shape.as_list())


def function_of(op: tf.Operation, name: str) -> Any:
    """Return a fresh ``FuncGraph`` of the ``"body"`` or the ``"cond"`` of a functional loop."""
    shapes = [tf.TensorShape(shape) for shape in op.get_attr("output_shapes")] or None
    graph = control_flow_util_v2.get_func_graph(op, shapes, op.get_attr(name).name)
    for outside, inside in zip(op.inputs, graph.inputs):
        if outside.dtype == tf.resource:
            private.copy_handle_data(outside, inside)
    return graph


def attach_functions(op: tf.Operation) -> None:
    """Give a functional loop or cond that was not traced the graphs that ``tf.gradients`` looks for, at every depth.

    TensorFlow would read them without the types of the variables, and then lose an inner loop's gradient for those.
    """
    pending = [op]
    for other in pending:
        if other.type not in _GRAPHS or not any(tensor.dtype == tf.resource for tensor in other.inputs):
            continue
        if getattr(other, _GRAPHS[other.type].format("true" if other.type == "If" else 0), None) is None:
            graphs = [function_of(other, "body")] if other.type == "While" else cond_v2.get_func_graphs(other)
            for key, graph in zip(("true", "false") if other.type == "If" else range(len(graphs)), graphs):
                setattr(other, _GRAPHS[other.type].format(key), graph)
                pending += graph.get_operations()


def function_attributes(op: tf.Operation, name: str) -> Any:
    """Return the attributes of the function ``name`` that ``op`` calls."""
    graph = op.graph
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return private.function_defs(graph, [name])[0].attr


def blank_function(graph: Any, outer: tf.Graph) -> Any:
    """Return an empty function in ``outer`` that is named after ``graph``, and may call what ``graph`` does."""
    with outer.as_default():
        name = f"{graph.name.rpartition('_edit_')[0] or graph.name}_edit_{ops.uid()}"
        while outer._is_function(name):  # from a graph that another process has edited
            name += "_"
        twin = control_flow_v2_func_graphs.ControlFlowFuncGraph(name)
    share_functions(graph, twin)
    return twin


def share_functions(source: tf.Graph, graph: tf.Graph) -> None:
    """Let the ops of ``graph`` call the functions that those of ``source`` may."""
    for function in source._functions.values():
        graph._add_function_recursive(function)


def widen(op: tf.Operation, body: Any, cond: Any, starts: Sequence[tf.Tensor]) -> None:
    """Give a functional loop more variables, as its gradient does. ``body`` and ``cond`` take them already."""
    count = len(op.outputs)
    shapes = [*map(tf.TensorShape, op.get_attr("output_shapes")), *(start.shape for start in starts)]
    private.set_attr(op, "body", body)
    private.set_attr(op, "cond", cond)
    op._set_type_list_attr("T", [tensor.dtype for tensor in (*op.outputs, *starts)])
    op._set_shape_list_attr("output_shapes", shapes)
    controls = op.control_inputs
    private.set_controls(op, [])  # a session refuses a NodeDef that lists inputs after them
    op._add_while_inputs(list(starts))
    private.add_controls(op, controls)
    op._add_outputs([start.dtype for start in starts], [start.shape for start in starts])
    op._set_attr("_num_original_outputs", private.AttrValue(i=len(op.outputs)))
    for start, result in zip(starts, op.outputs[count:]):
        private.copy_handle_data(start, result)


def traced_body(op: tf.Operation) -> Any:
    """Return the graph in which the body of a functional loop was traced, or None if the loop was loaded."""
    return getattr(op, "_body_graph", None)


def is_finished_body(graph: tf.Graph) -> bool:
    """Return whether ``graph`` is the body of a functional loop whose trace has ended."""
    return isinstance(graph, control_flow_v2_func_graphs.WhileBodyFuncGraph) and bool(graph.outputs)


def set_traced_body(op: tf.Operation, body: Any) -> None:
    op._body_graph = body
