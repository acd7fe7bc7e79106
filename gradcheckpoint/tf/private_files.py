"""TensorFlow's private API for op definitions and for Grappler, as the commands on saved graphs need it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import variable_pb2
from tensorflow.python.framework import op_def_registry
from tensorflow.python.grappler import tf_optimizer

VariableDef = variable_pb2.VariableDef


def op_def(type_: str) -> Any:
    """Return the ``OpDef`` of a registered op type, or None."""
    return op_def_registry.get(type_)


def forbid_folding(node_def: Any) -> None:
    """Stop Grappler from running this op, as it would if all its inputs were constants."""
    node_def.attr["_grappler_do_not_remove"].b = True


def run_grappler(graph_def: Any, fetches: Iterable[str]) -> Any:
    """Return the ``GraphDef`` that a session with default settings would run for ``fetches``."""
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.extend(fetches)
    return tf_optimizer.OptimizeGraph(tf.compat.v1.ConfigProto(), meta_graph, verbose=False)
