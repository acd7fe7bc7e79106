"""Where the random ops of a wrapped function get their seeds. ``edit/replay.py`` swaps each for its stateless twin."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit import replay
from gradcheckpoint.functional import context
from gradcheckpoint.tf import pins, private_tape
from gradcheckpoint.tf.host import on_host

# Takes a stateful random op, and whether the user gave it a seed. Gives its twin's seed, or None to leave it as it is.
Source = Callable[[tf.Operation, bool], Any]
# Keeps the seeds of nested calls apart from the numbers that a function draws from [seed, small number].
_NESTED = 1 << 30


def fresh_seed() -> tf.Tensor:
    """A scalar int32 that differs in each run, repeats under ``tf.random.set_seed`` and shifts no other op's seed."""
    seed = private_tape.global_seed()
    # The raw op takes no number from the graph's sequence of seeds. With two zeros it seeds itself.
    stream = 0 if seed is None else 1 if tf.executing_eagerly() else tf.compat.v1.get_default_graph().version + 1
    return drawn_number((seed or 0) % tf.int64.max, stream << 32)


def next_seed(given: Any = None) -> tf.Tensor:
    """The seed of a wrapped call: the one given, one that follows from that of the call around it, or a fresh one."""
    if given is not None:
        return tf.cast(given, tf.int32)
    parent = context.get_recompute_context()
    if parent is None or not context.runs_once_in(parent):
        return fresh_seed()
    return derived_seed(parent.seed, _NESTED + context.next_child(parent))


def drawn_number(seed: int, seed2: int) -> tf.Tensor:
    """A scalar int32 from a stateful op with these two attributes."""
    limits = {"minval": tf.int32.min, "maxval": tf.int32.max}
    shape = tf.constant([], tf.int32)
    with on_host(shape):
        return tf.raw_ops.RandomUniformInt(shape=shape, seed=seed, seed2=seed2, name="seed", **limits)


def derived_seed(seed: tf.Tensor, number: tf.Tensor | int) -> tf.Tensor:
    """A scalar int32 that follows from ``seed``, and is another for each ``number``."""
    both = tf.stack([seed, number])
    with on_host(both):
        derived = tf.random.stateless_uniform([], both, minval=None, maxval=None, dtype=tf.int32)
    if not tf.executing_eagerly():
        pins.pin_repeated([derived.op, *(tensor.op for tensor in derived.op.inputs)])
    return derived


class Draws:
    """Has the random ops of one trace swapped, and notes the seeds that they get.

    An op in a loop or in a ``tf.function`` of the function's own is left alone: it may run many times, and one seed
    would give it the same numbers each time.
    """

    def __init__(self, source: Source | None = None) -> None:
        """By default the seeds come from the ``Draws`` around this one, or else each from a small stateful op."""
        self._place, outer = context.place(), _current.get()
        self._source = source or (outer._seed_for if outer is not None and outer._place == self._place else _own_seed)
        self._log: list[tuple[tf.Operation, bool, tf.Tensor]] = []
        self._automatic: Any = None

    @contextlib.contextmanager
    def swapping(self) -> Iterator[None]:
        with context.holding(_current, self), private_tape.noting_automatic_seeds(self._note):
            with replay.seeding(self._seeder):
                yield

    @property
    def seeds(self) -> dict[tuple[str, bool], list[tf.Tensor]]:
        """The seeds in order, by the type of op and whether it has a ``seed=``. An initializer's draw is left out."""
        found = collections.defaultdict(list)
        for draw, is_given, seed in self._log:
            if not draw.outputs[0].consumers():
                found[draw.type, is_given].append(seed)
        return dict(found)

    def _note(self, seeds: Any) -> None:
        self._automatic = seeds

    def _seeder(self, draw: tf.Operation) -> tf.Tensor | None:
        seeds = draw.get_attr("seed"), draw.get_attr("seed2")
        is_given = any(seeds) and seeds != self._automatic
        self._automatic = None
        return self._seed_for(draw, is_given) if context.place() == self._place else None

    def _seed_for(self, draw: tf.Operation, is_given: bool) -> tf.Tensor | None:
        seed = self._source(draw, is_given)
        if seed is not None:
            self._log.append((draw, is_given, seed))
        return seed


_current: contextvars.ContextVar[Draws | None] = contextvars.ContextVar("draws", default=None)


def _own_seed(draw: tf.Operation, is_given: bool) -> tf.Tensor | None:
    """A draw with a ``seed=`` may be paired with one outside the function, so it keeps its own numbers."""
    return None if is_given else replay.drawn_seed(draw)


class StepSeeds:
    """The source for the step of a loop. It draws nothing inside the loop, so that the loop can run again."""

    def __init__(self, seed: tf.Tensor, index: tf.Tensor, outside: Callable[..., tf.Tensor]) -> None:
        """``outside(function, *arguments)`` calls the function where the loop stands."""
        self._seed, self._index, self._outside = seed, index, outside
        self._count = 0
        self.given: dict[tuple[int, int], tf.Tensor] = {}

    def __call__(self, draw: tf.Operation, is_given: bool) -> tf.Tensor:
        # Equal seeds give equal numbers at each step. Ours follow the size of the graph, which a second trace changes.
        if is_given and not replay.is_our_seed(draw):
            seeds = draw.get_attr("seed"), draw.get_attr("seed2")
            if seeds not in self.given:
                self.given[seeds] = self._outside(drawn_number, *seeds)
            return tf.stack([self.given[seeds], self._index])
        self._count += 1
        salt = zlib.crc32(f"{draw.type} {self._count}".encode()) >> 1
        with on_host(draw):
            return tf.stack([tf.bitwise.bitwise_xor(self._seed, salt), self._index])
