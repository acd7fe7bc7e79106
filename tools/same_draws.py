"""Let an unwrapped function draw the numbers that the wrapped one draws, so that their gradients can be compared.

In a graph, ``recompute_grad`` swaps a random op without a ``seed=`` for a stateless one, and ``scan`` swaps every one.
That keeps the distribution but not the numbers. The twin gets the same swap here, and nothing else of either.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from unittest import mock

import tensorflow as tf
from tensorflow.python.framework import random_seed

from gradcheckpoint.functional import draws


def numbered() -> contextlib.AbstractContextManager:
    """Seed each random op of a graph by how many came before it. TensorFlow counts ops of every kind."""
    get_seed, numbers = random_seed.get_seed, itertools.count(100)

    def counting(op_seed):
        return get_seed(next(numbers) if op_seed is None and not tf.executing_eagerly() else op_seed)

    return mock.patch.object(random_seed, "get_seed", counting)


def as_in_recompute_grad() -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if tf.executing_eagerly() else draws.Draws().swapping()


def _seed_of_scan(number: int) -> tf.Tensor:
    # Eager ops with equal seeds share one stream, and ``fresh_seed`` draws from that of the global seed, which is 7.
    return draws.drawn_number(8, number << 32)  # in the upper bits, as ``fresh_seed`` has it


def seeding_scan(number: int) -> contextlib.AbstractContextManager:
    """Give a call of ``scan`` the seed that ``as_in_scan(number)`` uses."""
    return mock.patch("gradcheckpoint.functional.traced_step.fresh_seed", lambda: _seed_of_scan(number))


def as_in_scan(number: int, needs_seed: bool) -> Callable[[tf.Tensor], contextlib.AbstractContextManager]:
    """Call this where the loop stands. It returns the block for the step with a given index.

    A ``scan`` draws no seed if each of its draws has a ``seed=``. One more would shift the draws of a scan around it.
    """
    seed = _seed_of_scan(number) if needs_seed else tf.constant(0)
    graph, is_eager = tf.compat.v1.get_default_graph(), tf.executing_eagerly()
    context = graph._get_control_flow_context()

    def outside(function, *arguments):
        with (
            tf.init_scope() if is_eager else graph.as_default(),
            mock.patch.object(graph, "_control_flow_context", context),
        ):
            return function(*arguments)

    return lambda index: draws.Draws(draws.StepSeeds(seed, index, outside)).swapping()
