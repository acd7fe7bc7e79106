"""Random replay: inside a scope, a stateful draw gives way to its stateless twin, which a copy can repeat.

The swap happens as the op is made, so no code ever holds the stateful op's output, and no edit is needed that an open
session could miss.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from gradcheckpoint.graph import pins, private, walk

TWINS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniform,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormal,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormal,
    "RandomUniformInt": tf.raw_ops.StatelessRandomUniformInt,
}

Replaced = dict[tf.Operation, tuple[tf.Operation, tf.Tensor]]  # twin: the draw and its shape


class _State(threading.local):
    def __init__(self) -> None:
        self.replaying: bool | None = None  # None outside every scope
        self.replaced: Replaced = {}


_state = _State()
_hoisted: weakref.WeakKeyDictionary[tf.Graph, int] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def replaying(on: bool) -> Iterator[None]:
    """Turn replay on or off for the ops that this thread makes meanwhile."""
    before = _state.replaying
    with contextlib.ExitStack() as stack:
        if before is None:
            stack.callback(_state.replaced.clear)
            stack.enter_context(private.replacing_outputs(_replace, TWINS))
            stack.enter_context(tf.variable_creator_scope(_create_variable))
        _state.replaying = on
        try:
            yield
        finally:
            _state.replaying = before


def twin(draw: tf.Operation, seed: tf.Tensor) -> tf.Tensor:
    """Return what ``draw`` would give, made from ``seed`` alone, and see that ``draw`` itself costs nothing."""
    shape = draw.inputs[0]
    if draw.type == "RandomUniformInt":
        arguments = {"minval": draw.inputs[1], "maxval": draw.inputs[2]}
    else:
        arguments = {"dtype": draw.get_attr("dtype")}
    result = TWINS[draw.type](shape=shape, seed=seed, name="replay", **arguments)
    pins.pin(result.op)
    result.set_shape(draw.outputs[0].shape)
    if draw.graph.building_function:  # a function runs its stateful ops even if nothing reads them
        # If shape inference saw the zeros, it would refuse a saved graph, which records the draw's first shape.
        private.set_input(draw, 0, tf.compat.v1.placeholder_with_default(tf.zeros_like(shape), shape.shape))
    return result


def _replace(draw: tf.Operation) -> list[tf.Tensor] | None:
    if not _state.replaying:
        return None
    # The seed is drawn outside functional conds, so that their branches hold no state.
    home = draw.graph
    while private.is_branch(home):
        home = home.outer_graph
    seeds = {"seed": draw.get_attr("seed"), "seed2": draw.get_attr("seed2")}
    if home is not draw.graph and any(seeds.values()):
        # Each branch numbers its ops' seeds from 0, which would give every layer the same noise.
        _hoisted[home] = _hoisted.get(home, 0) + 1
        seeds["seed2"] += _hoisted[home] << 32
    with home.as_default():
        seed = tf.raw_ops.RandomUniformInt(shape=[2], minval=0, maxval=2**31 - 1, name="seed", **seeds)
    shape = draw.inputs[0]
    result = twin(draw, seed)
    _state.replaced[result.op] = draw, shape
    return [result]


def restore_draws(value: tf.Tensor, replaced: Replaced) -> tuple[tf.Tensor, list[tf.Operation]]:
    """Undo the swaps that ``value`` depends on. Return the tensor that now stands for it, and the restored draws."""
    draws = []
    for op in walk.ancestors([value.op]).keys() & replaced.keys():
        draw, shape = replaced.pop(op)
        draws.append(draw)
        private.set_input(draw, 0, shape)
        for reader, slot in walk.places_of(op.outputs[0]):
            private.set_input(reader, slot, draw.outputs[0])
        if value.op is op:
            value = draw.outputs[0]
    return value, draws


def _create_variable(create: Callable[..., Any], **arguments: Any) -> Any:
    """Give a variable the initial value that it would have outside a scope."""
    value = arguments.get("initial_value")
    if _state.replaced and isinstance(value, tf.Tensor) and hasattr(value, "op"):
        arguments["initial_value"], _ = restore_draws(value, _state.replaced)
    with replaying(False):
        return create(**arguments)
