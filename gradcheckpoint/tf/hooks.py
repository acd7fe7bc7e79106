"""Checks that the hooks into TensorFlow's private API still take effect.

A private name that is gone raises an error by itself. A hook that TensorFlow no longer calls would fail in silence, so
each feature tries its hooks on a tiny graph before it first relies on them.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import CheckpointWarning, unsupported_tensorflow
from gradcheckpoint.tf import private, private_backward, private_eager, private_tape, private_trace

v1 = tf.compat.v1
NEWEST_TESTED = (2, 22)
_one_at_a_time = threading.Lock()  # some trials patch TensorFlow for the whole process


def _once(purpose: str) -> Callable[[Callable[[], bool]], Callable[[], None]]:
    """Turn a trial into a function that raises ``CheckpointError`` unless the trial has passed in this process."""

    def decorate(trial: Callable[[], bool]) -> Callable[[], None]:
        def in_a_new_graph() -> bool:
            with tf.Graph().as_default():
                return trial()

        @private_tape.hide_from_autograph
        @functools.cache
        def check() -> None:
            _warn_if_untested()
            problem = unsupported_tensorflow(tf.__version__, purpose)
            # A new thread has none of the caller's open graphs, tapes, scopes and strategies.
            with _one_at_a_time, ThreadPoolExecutor(1) as thread:
                try:
                    passed = thread.submit(in_a_new_graph).result()
                except Exception as error:
                    raise problem from error
            if not passed:
                raise problem

        return check

    return decorate


@functools.cache
def _warn_if_untested() -> None:
    if tuple(map(int, tf.__version__.split(".")[:2])) > NEWEST_TESTED:
        newest = ".".join(map(str, NEWEST_TESTED))
        message = f"gradcheckpoint is tested up to TensorFlow {newest}, but this is {tf.__version__}"
        warnings.warn(message, CheckpointWarning, stacklevel=1)


def _scalar(name: str) -> tf.Tensor:
    return v1.placeholder(tf.float32, [], name)


@_once("edit the ops of a graph")
def check_edits() -> bool:
    old, new = _scalar("old"), _scalar("new")
    node_def = private.unwired(tf.sin(old).op)
    node_def.name = "copy"
    op = private.create_op(old.graph, node_def, [old])
    private.set_input(op, 0, new)
    private.add_controls(op, [new.op])
    private.set_controls(op, [old.op])
    private.set_attr(op, "_trial", private.AttrValue(b=True))
    node = op.graph.as_graph_def().node[-1]
    return list(node.input) == ["new", "^old"] and node.attr["_trial"].b and op.inputs[0] is new


@_once("mark ops and replace random draws as they are made")
def check_scopes() -> bool:
    stand_in = _scalar("stand_in")
    with private.attr_scope(stand_in.graph, "_trial", "marked"):
        marked = tf.sin(stand_in)
    with private.replacing_outputs(lambda op: [stand_in], {"RandomUniform"}):
        drawn = tf.raw_ops.RandomUniform(shape=[1], dtype=tf.float32)
    return drawn is stand_in and private.text_attr(marked.op, "_trial") == "marked"


@_once("take the place of tf.gradients in optimizers")
def check_optimizers() -> bool:
    calls = []

    def noting(*arguments: Any, **keywords: Any) -> Any:
        calls.append(arguments)
        return private.plain_gradients(*arguments, **keywords)

    x = _scalar("x")
    with private.replacing_gradients(noting):
        v1.train.GradientDescentOptimizer(1.0).compute_gradients(tf.sin(x), [x])
    return bool(calls)


@_once("edit a tf.function when its trace ends")
def check_trace_end() -> bool:
    variable = tf.Variable(0.0)

    def drop_the_update(graph: Any) -> None:
        (update,) = (op for op in graph.control_outputs if op.type == "AssignVariableOp")
        with graph.as_default():
            private.drop_ops(graph, {update: tf.no_op("stand_in")})

    def step() -> None:
        graph = v1.get_default_graph()
        variable.assign(1.0, read_value=False)
        if private_trace.is_being_traced(graph):
            private_trace.when_traced(graph, drop_the_update)

    definition = tf.function(step, autograph=False).get_concrete_function().function_def
    return "stand_in" in definition.control_ret and all(node.op != "AssignVariableOp" for node in definition.node_def)


@_once("see the gradients that a tf.function takes")
def check_traced_gradients() -> bool:
    targets: list[str] = []
    traces: list[str | None] = []
    keys: list[str | None] = [None]
    inner = tf.function(lambda: traces.append(keys[0]), autograph=False)

    def step() -> None:
        x = tf.constant(1.0)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(x)
        tape.gradient(y, x)
        private.plain_gradients(tf.cos(x), x)
        inner()
        keys[0] = "another"
        inner()

    with private_trace.Patches(lambda ys, _: targets.extend(y.op.type for y in ys), lambda: keys[0]).applied():
        tf.function(step, autograph=False).get_concrete_function()
    return {"Sin", "Cos"} <= set(targets) and "another" in traces


@_once("give one op a gradient of its own")
def check_own_gradients() -> bool:
    x, stand_in = _scalar("x"), _scalar("stand_in")
    y = tf.sin(x)
    private_tape.set_gradient(y.op, lambda op, upstream: [stand_in])
    with tf.GradientTape() as tape:
        tape.watch(x)
        with private_tape.stop_recording():
            z = tf.cos(x)
        private_tape.record_operation("Trial", [z], [x], lambda upstream: [stand_in])
    return private.plain_gradients(y, x)[0] is stand_in and tape.gradient(z, x) is stand_in


@_once("follow a backward pass as it is built")
def check_backward_passes() -> bool:
    x, stand_in = _scalar("x"), _scalar("stand_in")
    thread, asked = threading.get_ident(), []
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.sin(x)

    def follow(take: Callable[[], Any], *arguments: Any, by_tape: bool, **facts: Any) -> Any:
        if threading.get_ident() == thread:
            asked.append(by_tape)
        return take()

    def swap(make: Callable[..., tf.Operation], op_type: str, inputs: list[tf.Tensor]) -> tf.Operation:
        return make([stand_in if tensor is x else tensor for tensor in inputs])

    with private_backward.wrapping_gradients(follow), private_backward.making_ops(x.graph, swap):
        private.plain_gradients(y, x)
        tape.gradient(y, x)
    return asked == [False, True] and [op.type for op in stand_in.consumers()] == ["Cos", "Cos"]


@_once("see the ops and the variables that eager code uses")
def check_eager_watching() -> bool:
    seen: list[str] = []

    def run_op(run: private_eager.Run, op_type: str, inputs: list[tf.Tensor], attributes: Any) -> list[tf.Tensor]:
        seen.append(op_type)
        return run(inputs)

    def call(proceed: Callable[[Any], Any], function: Any, inputs: list[tf.Tensor]) -> Any:
        seen.append("call")
        return proceed(function)

    with private_tape.eager_mode(), tf.device("CPU:0"):
        x, variable = tf.constant(1.0), tf.Variable(1.0)
        with private_eager.running_ops(run_op), private_eager.calling_functions(call):
            with private_eager.noting_custom_gradients(lambda *_: seen.append("custom")):
                tf.raw_ops.Mul(x=x, y=variable)
                tf.function(tf.sin, autograph=False)(x)
                tf.custom_gradient(lambda x: (x, lambda upstream: upstream))(x)
    return {"ReadVariableOp", "Mul", "call", "custom"} <= set(seen)
