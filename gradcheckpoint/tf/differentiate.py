"""Call ``tf.gradients``, with checks before it and errors that name the cause."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import ConfigError, GradientError
from gradcheckpoint.ops.facts import CALLS, Kind, kind_of
from gradcheckpoint.tf import marks, private, replaced, walk

_WRONG_COUNT = re.compile(r'Num gradients (\d+) generated for op name: "([^"]+)".* do not match num inputs (\d+)', re.S)
_NO_GRADIENT = re.compile(r"No gradient defined for operation ?'([^']+)'")
_COPIED = "recomputes it. List it in keep= there, or return it from the function under recompute_grad"
_IN_PIECES = "computes it in pieces. List it in keep= there, or pass chunk=False"


class _State(threading.local):
    busy = False


_state = _State()


@dataclass(frozen=True)
class Taken:
    """Gradients, and what the engine needs to know about them."""

    results: list[Any]
    losses: list[tf.Tensor]
    sources: list[tf.Tensor]
    variables: dict[tf.Operation, list[tf.Operation]]  # variable: the ops that any update of it will come after


def is_nested() -> bool:
    """Return whether this thread is inside ``differentiate``."""
    return _state.busy


def differentiate(call: dict[str, Any]) -> Taken:
    """Return the gradients for the arguments ``call`` of ``tf.gradients``."""
    if tf.executing_eagerly() and not all(hasattr(y, "op") for y in _listed(call["ys"])):
        raise ConfigError("gradients needs a graph, but the code runs eagerly; use gradcheckpoint.recompute_grad")
    losses = [y.values if isinstance(y, tf.IndexedSlices) else _as_tensor(y) for y in _listed(call["ys"])]
    sources = [_as_tensor(getattr(x, "handle", x)) for x in _listed(call["xs"])]
    if not losses:
        return Taken(private.plain_gradients(**call), [], [], {})
    graph = losses[0].graph
    sources = [source for source in sources if hasattr(source, "op")]
    refuse_recomputed(losses, sources, may_be_loaded=True)
    _state.busy = True
    try:
        with graph.as_default():
            results = private.plain_gradients(**call)
    except (ValueError, LookupError) as error:
        explained = _explained(graph, error)
        if explained is None:
            raise
        raise explained from error
    finally:
        _state.busy = False
    results = [tf.nest.map_structure(_out_of_call, result, expand_composites=True) for result in results]
    variables: dict[tf.Operation, list[tf.Operation]] = {}
    for index, x in enumerate(_listed(call["xs"])):
        variable = _variable_behind(x)
        if variable is not None and results[index] is not None:
            results[index], op = _with_waiting_op(results[index], variable)
            variables.setdefault(variable, []).append(op)
    return Taken(results, losses, sources, variables)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _as_tensor(value: Any) -> Any:
    return value if isinstance(value, tf.Tensor) else tf.convert_to_tensor(value)


def _variable_behind(x: Any) -> tf.Operation | None:
    op = getattr(_as_tensor(getattr(x, "handle", x)), "op", None)
    while op is not None and op.type in ("Identity", "ReadVariableOp"):
        op = op.inputs[0].op
    return op if op is not None and kind_of(op.type) is Kind.VARIABLE else None


def _out_of_call(tensor: Any) -> Any:
    """A call is inlined only if the caller holds none of its outputs."""
    if tensor is None or tensor.op.type not in CALLS:
        return tensor
    with tensor.graph.as_default(), tensor.graph.device(tensor.device):
        return tf.identity(tensor, name="gradient")


def _with_waiting_op(gradient: Any, variable: tf.Operation) -> tuple[Any, tf.Operation]:
    """Give a gradient an op of its own that can wait for copies, without holding up the rest of the backward pass."""
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    values = gradient.values if is_sparse else gradient
    readers = variable.outputs[0].consumers()
    if variable.type == "VarHandleOp" and all(kind_of(op.type) is Kind.READ or _is_update(op) for op in readers):
        return gradient, values.op  # no copy reads it in place, so nothing will have to wait
    with values.graph.as_default(), values.graph.colocate_with(values.op):
        values = tf.identity(values, name="gradient")
    return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape) if is_sparse else values, values.op


def _is_update(op: tf.Operation) -> bool:
    return op.type.startswith(("Assign", "ResourceApply"))


def refuse_recomputed(losses: list[tf.Tensor], sources: list[tf.Tensor], may_be_loaded: bool = False) -> None:
    """The path through a copy does not lead back to its original, so that gradient would lack a part.

    A rewrite makes such an original unfeedable. A saved graph forgets that, so there any op with inputs may be one.
    """
    roots = [loss.op for loss in losses if hasattr(loss, "op")]
    graph = roots[0].graph if roots else None
    own = [x for x in sources if getattr(x, "graph", 0) is graph]
    suspects = _by_marked_name(x.op for x in own if not x.graph.is_feedable(x) or (may_be_loaded and x.op.inputs))
    for op in walk.ancestors(roots) if suspects else ():
        in_pieces = None if replaced.is_noted(op) else marks.read(op, marks.SPLITS)
        ways = {**dict.fromkeys((in_pieces or "").split(), _IN_PIECES), marks.read(op, marks.COPY_OF) or "": _COPIED}
        for name, way in ways.items():
            for source in suspects.get(name, ()):
                if op.name.startswith(source.name.removesuffix(name)):
                    raise GradientError(
                        f"cannot take a gradient with respect to {marks.describe(source)}: an earlier rewrite or "
                        f"gradient {way}"
                    )


def _by_marked_name(ops: Iterable[tf.Operation]) -> dict[str, list[tf.Operation]]:
    """Return the ops by each name that a mark may have for them. An import puts a prefix on names, but not on marks."""
    found: dict[str, list[tf.Operation]] = {}
    for op in ops:
        parts = op.name.split("/")
        for start in range(len(parts)):
            found.setdefault("/".join(parts[start:]), []).append(op)
    return found


def _explained(graph: tf.Graph, error: Exception) -> GradientError | None:
    wrong_count, no_gradient = _WRONG_COUNT.search(str(error)), _NO_GRADIENT.search(str(error))
    try:
        if wrong_count:
            op = graph.get_operation_by_name(wrong_count[2])
            code = private.gradient_function(op).__code__
            return GradientError(
                f"the gradient function of {marks.describe(op)} returned {wrong_count[1]} values, but the op has "
                f"{wrong_count[3]} inputs. Make {code.co_name} at {code.co_filename}:{code.co_firstlineno} return one "
                "gradient for each input, with None for those that have none"
            )
        if no_gradient:
            op = graph.get_operation_by_name(no_gradient[1])
            return GradientError(
                f"{marks.describe(op)} lies on the gradient's path but has no gradient function. Wrap its result in "
                "tf.stop_gradient, or give it one with tf.custom_gradient or tf.RegisterGradient"
            )
    except KeyError:  # the op is inside a function
        return GradientError(str(error))
    return None
