"""The cloner: it makes one op like another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.tf import marks, private, private_loops

Create = Callable[[tf.Graph, Any, Sequence[tf.Tensor], Sequence[tf.Operation]], tf.Operation]


def clone(
    model: tf.Operation,
    name: str,
    inputs: Sequence[tf.Tensor],
    controls: Sequence[tf.Operation],
    *,
    graph: tf.Graph | None = None,
    create: Create = private.create_op,
    fallback_device: str = "",
    **attributes: Any,
) -> tf.Operation:
    """Make an op like ``model`` in ``graph``, or in the default one, with some attributes changed or removed by None.

    It has the gradient function of ``model``, and is in no scope.
    """
    graph = tf.compat.v1.get_default_graph() if graph is None else graph
    node_def = private.unwired(model)
    node_def.name = graph.unique_name(name)
    node_def.device = node_def.device or fallback_device
    if model.graph is not graph:  # The names of one function's ops mean nothing in another.
        node_def.attr.pop("_class", None)
    for key, value in {marks.SCOPE: None, "_output_shapes": None, **attributes}.items():
        node_def.attr.pop(key, None)
        if value is not None:
            node_def.attr[key].CopyFrom(value)
    op = create(graph, node_def, inputs, list(dict.fromkeys(controls)))
    private.inherit(op, model)
    return op


def copy_shapes(model: tf.Operation, op: tf.Operation) -> None:
    """Tell the outputs of ``op`` what is known of those of ``model``, which have the same values."""
    for known, output in zip(model.outputs, op.outputs):
        if private.static_shape(output) != private.static_shape(known):
            output.set_shape(known.shape)
        if known.dtype == tf.variant:
            private_loops.copy_handle_data(known, output)


def mark(text: str) -> Any:
    """Return the value of an attribute in ``marks``."""
    return private.AttrValue(s=marks.encode(text).encode())
