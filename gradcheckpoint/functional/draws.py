"""Random numbers that a second trace of a function draws again."""

from __future__ import annotations

import collections
import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit import replay
from gradcheckpoint.graph import pins, private, private_tape


def fresh_seed() -> tf.Tensor:
    """A scalar int32 that differs in each run, repeats under ``tf.random.set_seed`` and shifts no other op's seed."""
    seed = private_tape.global_seed()
    # The raw op takes no number from the graph's sequence of seeds. With two zeros it seeds itself.
    stream = 0 if seed is None else 1 if tf.executing_eagerly() else tf.compat.v1.get_default_graph().version + 1
    return tf.raw_ops.RandomUniformInt(
        shape=tf.constant([], tf.int32),
        minval=tf.int32.min,
        maxval=tf.int32.max,
        seed=(seed or 0) % tf.int64.max,
        seed2=stream << 32,
        name="seed",
    )


def derived_seed(seed: tf.Tensor, number: tf.Tensor | int) -> tf.Tensor:
    """A scalar int32 that follows from ``seed``, and is another for each ``number``."""
    derived = tf.random.stateless_uniform([], tf.stack([seed, number]), minval=None, maxval=None, dtype=tf.int32)
    if not tf.executing_eagerly():
        pins.pin_repeated([derived.op, *(tensor.op for tensor in derived.op.inputs)])
    return derived


class Draws:
    """Swaps each stateful random op for its stateless twin while a function is traced.

    The n-th op of a type gets a seed made of ``seed``, ``step`` and n. An op in a loop or in a ``tf.function`` of the
    function's own is left alone: it may run many times, and one seed would give it the same numbers each time.
    """

    def __init__(self, seed: tf.Tensor, step: tf.Tensor | int = 0) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._seed, self._step = seed, step
        self._graph = tf.compat.v1.get_default_graph()
        self._loop = private_tape.enclosing_loop(self._graph)
        self._swaps: replay.Replaced = {}
        self._in_initializer = False

    @contextlib.contextmanager
    def swapping(self) -> Iterator[None]:
        with private_tape.op_callback(self._swap), tf.variable_creator_scope(self._create_variable):
            yield

    def _swap(self, op_type: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> Any:
        if graph is not None and isinstance(op_type, str) and pins.is_seeded(op_type):
            pins.pin(outputs[0].op)
        if op_type not in replay.TWINS or self._in_initializer or not self._runs_once(graph):
            return outputs
        salt = zlib.crc32(f"{op_type} {self.counts[op_type]}".encode()) >> 1
        self.counts[op_type] += 1
        draw = outputs[0].op
        twin = replay.twin(draw, tf.stack([tf.bitwise.bitwise_xor(self._seed, salt), self._step]))
        self._swaps[twin.op] = draw, inputs[0]
        return [twin]

    def _runs_once(self, graph: tf.Graph | None) -> bool:
        while graph is not self._graph:
            if graph is None or not private.is_branch(graph):
                return False
            graph = graph.outer_graph
        return private_tape.enclosing_loop(graph) is self._loop

    def _create_variable(self, next_creator: Callable[..., Any], **options: Any) -> Any:
        """Leave initializers their own draws: they are no part of the step, and the second call makes none."""
        value = options.get("initial_value")
        if self._swaps and isinstance(value, tf.Tensor) and not private_tape.is_eager(value):
            options["initial_value"], draws = replay.restore_draws(value, self._swaps)
            self.counts.subtract(draw.type for draw in draws)
        was_in_initializer, self._in_initializer = self._in_initializer, True
        try:
            return next_creator(**options)
        finally:
            self._in_initializer = was_in_initializer
