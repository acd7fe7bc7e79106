"""TensorFlow's private API for following a backward pass as it is built, and for adding copies of ops to it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import imperative_grad
from tensorflow.python.ops import control_flow_util, control_flow_util_v2, gradients_util

from gradcheckpoint.tf import patches, private

# It is given a function that takes the gradients, their targets and their sources, and these keywords:
# - by_tape: a GradientTape is asking, and not tf.gradients.
# - of_body: TensorFlow is building the backward function of a call, a cond or a loop.
# - stops: the tensors that tf.gradients is to treat as constants.
GradientWrapper = Callable[..., Any]
_STAND_IN = "_gradcheckpoint_stand_in"
_for_good = contextlib.ExitStack()


def _stops(more: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return more[5] if len(more) > 5 else keywords.get("stop_gradients")


@contextlib.contextmanager
def wrapping_gradients(wrapper: GradientWrapper) -> Iterator[None]:
    """Send each ``tape.gradient`` and ``tf.gradients``, on all threads, through ``wrapper``."""

    def of_tape(proceed: Any, tape: Any, ys: Any, xs: Any, *more: Any, **keywords: Any) -> Any:
        return wrapper(lambda: proceed(tape, ys, xs, *more, **keywords), ys, xs, by_tape=True, of_body=False, stops=())

    def of_graph(proceed: Any, ys: Any, xs: Any, *more: Any, **keywords: Any) -> Any:
        facts = {"by_tape": False, "of_body": keywords.get("src_graph") is not None, "stops": _stops(more, keywords)}
        return wrapper(lambda: proceed(ys, xs, *more, **keywords), ys, xs, **facts)

    with patches.everywhere(imperative_grad, "imperative_grad", of_tape):
        with patches.everywhere(gradients_util, "_GradientsHelper", of_graph):
            yield


@functools.cache
def wrap_gradients_for_good(wrapper: Callable[..., Any]) -> None:
    """Send each later ``tf.gradients`` through ``wrapper``.

    It is given a function that takes the gradients for a list of sources, and then the targets, the sources, and the
    tensors at which the gradients stop.
    """

    def of_graph(proceed: Any, ys: Any, xs: Any, *more: Any, **keywords: Any) -> Any:
        xs, stops = (list(gradients_util._AsList(each)) for each in (xs, _stops(more, keywords)))
        return wrapper(lambda sources: proceed(ys, sources, *more, **keywords), ys, xs, stops)

    _for_good.enter_context(patches.everywhere(gradients_util, "_GradientsHelper", of_graph))


def mark_stand_in(op: tf.Operation) -> None:
    """Note that the first input of an ``IdentityN`` is a scratch variable that stands in for its last input."""
    op._set_attr(_STAND_IN, private.AttrValue(b=True))


def seeing_through_stand_ins() -> contextlib.AbstractContextManager[None]:
    """Let a functional loop that makes scratch variables have a gradient, which needs only their shapes.

    TensorFlow follows each handle in the body back to an input of the loop, and refuses one that it cannot follow.
    """

    def find(proceed: Any, name: str, inputs: Any, nodes: dict[str, Any], functions: Any) -> Any:
        marked = {key: node for key, node in nodes.items() if _STAND_IN in node.attr}
        real = {key: [x for x in node.input if not x.startswith("^")][-1] for key, node in marked.items()}
        aliases = {key: private.NodeDef(op="Identity", input=[source]) for key, source in real.items()}
        return proceed(name, inputs, {**nodes, **aliases}, functions)

    return patches.everywhere(control_flow_util_v2, "resource_input_index", find)


def naming_rewritten_functions_apart() -> contextlib.AbstractContextManager[None]:
    """A gradient edits a loop's or a cond's functions, and adds a fixed suffix to their names.

    An op and its copy start with the same functions, so a second gradient would give two different edits one name.
    """
    taken: set[str] = set()

    def create(proceed: Any, graph: Any) -> Any:
        if graph.name.endswith("_rewritten"):
            while graph.name in taken:
                graph.name += "_"
            taken.add(graph.name)
        return proceed(graph)

    return patches.everywhere(control_flow_util_v2, "create_new_tf_function", create)


def making_ops(
    graph: tf.Graph, wrapper: Callable[[Callable[[Sequence[tf.Tensor]], tf.Operation], str, list[tf.Tensor]], Any]
) -> contextlib.AbstractContextManager[None]:
    """Send each op that this thread adds to ``graph`` through ``wrapper(make, type, inputs)``.

    The inputs are as the op's maker gave them: the graph has not yet captured them, or stacked them for a loop.
    """

    def create(proceed: Any, op_type: str, inputs: Sequence[tf.Tensor], *more: Any, **keywords: Any) -> Any:
        return wrapper(lambda given: proceed(op_type, list(given), *more, **keywords), op_type, list(inputs))

    return patches.here(graph, "_create_op_internal", create)


def create_in_context(
    graph: tf.Graph, node_def: Any, inputs: Sequence[tf.Tensor], controls: Sequence[tf.Operation]
) -> tf.Operation:
    """Add an op as TensorFlow does, which brings its inputs into the open branch, loop or function."""
    with graph.control_dependencies(controls), graph.device(node_def.device or None):
        types = [tensor.dtype.base_dtype for tensor in inputs]
        attributes = dict(node_def.attr)
        return graph._create_op_internal(node_def.op, list(inputs), None, types, f"{node_def.name}/", attributes)


@contextlib.contextmanager
def within(graph: tf.Graph, context: Any) -> Iterator[None]:
    """Make ops in a Switch/Merge branch or loop of ``graph``, or outside all, whatever the caller has open."""
    with private.bare(graph), graph.name_scope("recompute/"):
        graph._set_control_flow_context(context)
        yield


def loops_around(op: tf.Operation) -> list[Any]:
    """Return the Switch/Merge loops that ``op`` lies in, from the outermost."""
    loops = []
    context = private.context_of(op)
    while (loop := control_flow_util.GetContainingWhileContext(context)) is not None:
        loops.append(loop)
        context = loop.outer_context
    return loops[::-1]


def iteration_count(loop: Any) -> tf.Tensor:
    """Return the result that the gradient of a Switch/Merge loop adds to it. Every push on a stack comes before it."""
    return loop.loop_exits[-1]


def owner_of(forward: Any, backward: tf.Graph) -> tuple[tf.Operation, Sequence[tf.Tensor]] | None:
    """If ``backward`` is the gradient of the branch or body ``forward``, return its op and what that passes to it."""
    if forward is not getattr(backward, "_forward_graph", backward):
        return None
    if hasattr(forward, "_while"):
        return forward._while, forward._while.inputs
    return forward._forward_cond, forward._forward_cond.inputs[1:]


def is_loop_gradient(graph: tf.Graph) -> bool:
    """Return whether ``graph`` is the body of the gradient of a functional loop."""
    return hasattr(graph, "_forward_while_op")


def import_functions(names: Sequence[str], source: tf.Graph, graph: tf.Graph) -> None:
    """Let the ops of ``graph`` call these functions of ``source``."""
    for name in names:
        function = source._get_function(name)
        if function is not None and graph._get_function(name) is None:
            graph._add_function_recursive(function)


def set_attr_keeping_trace(op: tf.Operation, name: str, value: Any) -> None:
    """Set an attribute. A loop keeps the traced body from which its gradient is built."""
    op._set_attr(name, value)


def catch_up(copy: tf.Operation, model: tf.Operation, inputs: Sequence[tf.Tensor]) -> None:
    """Give the copy of a call, a cond or a loop the results that the gradient has since added to ``model``."""
    count = len(copy.outputs)
    for name, value in model.node_def.attr.items():
        if not name.startswith("_") or name == "_num_original_outputs":
            copy._set_attr(name, value)
    if inputs:
        controls = copy.control_inputs
        private.set_controls(copy, [])  # A session refuses a NodeDef that lists inputs after them.
        with copy.graph.as_default():
            copy._add_while_inputs([tf.identity(tensor).op.inputs[0] for tensor in inputs])
        private.add_controls(copy, controls)
    copy._add_outputs([t.dtype for t in model.outputs[count:]], [t.shape for t in model.outputs[count:]])
    for old, new in zip(model.outputs[count:], copy.outputs[count:]):
        private.copy_handle_data(old, new)
