"""Keep a ``tf.custom_gradient`` usable after its op has been taken out of a function's body.

Its gradient function is a closure over the tensors of the trace that made the body, and those mean nothing outside it.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import GradientError
from gradcheckpoint.graph import cycles, marks, private
from gradcheckpoint.graph.facts import PURE, SUMS, Kind, kind_of

_ATTRIBUTE = "_gradient_op_type"


def rebind(op: tf.Operation) -> None:
    """If ``op`` has a custom gradient, let that read the tensors around ``op`` in place of the traced ones."""
    if not _name(op).startswith("CustomGradient"):
        return

    def gradient(op: tf.Operation, *upstream: Any) -> Any:
        closure = private.registered_gradient(_name(op))
        function = tf.function(lambda: closure(op, *upstream), autograph=False).get_concrete_function()
        function.set_external_captures([_counterpart(tensor, op) for tensor in function.captured_inputs])
        return function()

    private.set_gradient_function(op, gradient)


def _name(op: tf.Operation) -> str:
    return (op.type == "IdentityN" and private.text_attr(op, _ATTRIBUTE)) or ""


def _counterpart(tensor: tf.Tensor, op: tf.Operation) -> tf.Tensor:
    """Return a tensor that is, where ``op`` lies, what ``tensor`` was in the trace."""
    home = getattr(tensor, "graph", None)
    if home is None or not home.building_function or home in private.enclosing_graphs(op.graph):
        return tensor
    known = _matched([(traced, op) for traced in home.get_operations() if _name(traced) == _name(op)])

    def lacking(other: tf.Operation) -> list[tf.Operation]:
        return [source.op for source in other.inputs if source.name not in known]

    # What the forward function made for its gradient alone is no ancestor of ``op``.
    for other in cycles.sort([] if tensor.name in known else [tensor.op], lacking, marks.describe):
        if kind_of(other.type) not in (*PURE, Kind.CONSTANT):
            raise GradientError(
                f"the custom gradient of {marks.describe(op)} reads {other.name} in a function that an earlier rewrite "
                "has inlined. Take all gradients first, and then call rewrite once"
            )
        inputs, attributes = [known[source.name] for source in other.inputs], dict(other.node_def.attr)
        made = op.graph.create_op(other.type, inputs, name=other.name, attrs=attributes)
        known.update((old.name, new) for old, new in zip(other.outputs, made.outputs))
    return known[tensor.name]


def _matched(pairs: list[tuple[tf.Operation, tf.Operation]]) -> dict[str, tf.Tensor]:
    """Walk back from traced ops and their counterparts in step. Only a sum can have been given other values."""
    known: dict[str, tf.Tensor] = {}
    for traced, op in pairs:
        for old, new in zip(traced.inputs, op.inputs):
            if old.name not in known:
                known[old.name] = new
                if _is_made_from(new.op, old.op) and old.op.type not in SUMS:
                    pairs.append((old.op, new.op))
    return known


def _is_made_from(op: tf.Operation, traced: tf.Operation) -> bool:
    return op.type == traced.type and (marks.read(op, marks.COPY_OF) or op.name).endswith(f"/{traced.name}/inlined")
