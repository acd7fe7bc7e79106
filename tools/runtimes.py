"""The runtimes under which a random graph is run. Each changes the graph after gradcheckpoint has edited it.

oneDNN is not among them, as ``TF_ENABLE_ONEDNN_OPTS`` sets it for a whole process.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

import tensorflow as tf
from tensorflow.core.protobuf import device_properties_pb2, rewriter_config_pb2
from tensorflow.python.framework import tensor_shape
from tensorflow.python.grappler import cluster, tf_optimizer

from gradcheckpoint.tf import defs

v1 = tf.compat.v1
RUNTIMES = {
    "default": "a session with default settings",
    "clustered": "XLA's auto-clustering",
    "mixed": "automatic mixed precision in float16, with the GPU's lists of ops",
    "bfloat16": "oneDNN's automatic mixed precision",
    "gpu": "Grappler's passes for a GPU, among them the layout pass; needs oneDNN, which has NCHW kernels",
}
NARROWING = ("mixed", "bfloat16")  # these round differently, so the plain graph is run under them too
LOOSE_DRAW = "loose_draw_"  # the name scope of a stateless draw that lies in no wrapped function, before its number
_GPU = "/job:localhost/replica:0/task:0/device:GPU:0"
_ON = rewriter_config_pb2.RewriterConfig.ON


@contextlib.contextmanager
def tensor_shapes(is_v1: bool) -> Iterator[None]:
    """Let a ``TensorShape`` hold ``Dimension`` objects, as it does after ``disable_v2_behavior``."""
    before = tensor_shape._TENSORSHAPE_V2_OVERRIDE
    tensor_shape._TENSORSHAPE_V2_OVERRIDE = False if is_v1 else before
    try:
        yield
    finally:
        tensor_shape._TENSORSHAPE_V2_OVERRIDE = before


def config_of(runtime: str) -> v1.ConfigProto:
    config = v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True, operation_timeout_in_ms=30_000)
    options = config.graph_options
    if runtime == "clustered":
        options.optimizer_options.global_jit_level = v1.OptimizerOptions.ON_1
        options.optimizer_options.cpu_global_jit = True
    elif runtime == "mixed":
        # By default this pass only emulates float16, and then crashes if a reader is listed before its source.
        os.environ["TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_EMULATE_FP16"] = "false"
        options.rewrite_options.auto_mixed_precision_cpu = _ON
    elif runtime == "bfloat16":
        options.rewrite_options.auto_mixed_precision_onednn_bfloat16 = _ON
    elif runtime == "gpu":
        options.rewrite_options.disable_meta_optimizer = True
    return config


def graph_for(runtime: str, graph: tf.Graph, ends: Sequence[str]) -> tf.Graph:
    """Return the graph that a session with ``config_of(runtime)`` is to run. ``ends`` are its feeds and fetches."""
    if runtime == "gpu":
        graph_def = optimized_for_gpu(graph.as_graph_def(add_shapes=True), ends)
    elif runtime == "clustered":
        graph_def = _with_single_draws_pinned(graph.as_graph_def())
    else:
        return graph
    with tf.Graph().as_default() as loaded:
        tf.graph_util.import_graph_def(graph_def, name="")
    return loaded


def optimized_for_gpu(graph_def: v1.GraphDef, ends: Sequence[str]) -> v1.GraphDef:
    """Return what Grappler makes of a graph on a made-up A100, with the ops then placed on the CPU again."""
    meta_graph = v1.MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.extend(ends)
    for node in meta_graph.graph_def.node:
        node.device = _GPU
    gpu = device_properties_pb2.NamedDevice(name=_GPU)
    gpu.properties.type = "GPU"
    gpu.properties.environment.update({"architecture": "8.0", "cuda": "12000", "cudnn": "9000"})
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.layout_optimizer = _ON
    result = tf_optimizer.OptimizeGraph(config, meta_graph, verbose=False, cluster=cluster.Cluster(devices=[gpu]))
    for node in defs.all_nodes(result):
        node.device = ""
        node.attr.pop("_output_shapes", None)
    return result


def _with_single_draws_pinned(graph_def: v1.GraphDef) -> v1.GraphDef:
    """Keep the stateless draws that have no copy out of XLA's clusters, so that they give the plain graph's numbers.

    A draw that has a copy is left as it is, as seeing to that is gradcheckpoint's job.
    """
    draws = [
        (node, match[1])
        for node in defs.all_nodes(graph_def)
        if node.op.startswith("StatelessRandom") and (match := re.search(rf"{LOOSE_DRAW}(\d+)", node.name))
    ]
    copied = {number for node, number in draws if defs.copy_of(node)}
    for node, number in draws:
        if number not in copied:
            node.attr["_XlaCompile"].b = False
    return graph_def
