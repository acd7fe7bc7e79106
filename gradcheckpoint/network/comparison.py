"""Trains a config plain and checkpointed, and measures both.

Three graphs are built. The *plain* one has no scopes, and gives the plain peak and time. The *checkpointed* one is
rewritten. A scope replaces random ops, so those two draw different numbers; gradients are therefore compared with a
*twin*, which has the scopes and the seed of the checkpointed graph but is not rewritten.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

import gradcheckpoint
from gradcheckpoint import measure
from gradcheckpoint.errors import ConfigError
from gradcheckpoint.network.builder import Network, build
from gradcheckpoint.network.config import Config
from gradcheckpoint.report.comparison import Comparison, Cost, all_finite, relative_error

_SEED = 1
_LEARNING_RATE = 1e-4
_BETA1 = 0.9


class _Trainer:
    """A network with an Adam step, and once ``started`` a session."""

    def __init__(self, network: Network) -> None:
        self.network = network
        optimizer = tf.compat.v1.train.AdamOptimizer(_LEARNING_RATE, beta1=_BETA1)
        self.train_op = network.minimize(optimizer)
        self.variables = network.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        slots = (optimizer.get_slot(variable, "m") for variable in network.variables.values())
        self._moments = [slot for slot in slots if slot is not None]

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        with tf.compat.v1.Session(graph=self.network.graph) as self.session:
            self.session.run([variable.initializer for variable in self.variables])
            yield

    def step(self, feed: Mapping[tf.Tensor, Any]) -> None:
        self.session.run([self.network.loss, self.train_op], feed)

    def stepper(self, batch: int, time: int) -> measure.Step:
        feed = self.network.random_feed(batch, time)
        return lambda: self.step(feed)

    def copy_state(self, other: _Trainer) -> None:
        initializers = [variable.initializer for variable in self.variables]
        state = other.session.run(other.variables)
        self.session.run(initializers, {op.inputs[1]: value for op, value in zip(initializers, state)})

    def applied_gradients(self, feed: Mapping[tf.Tensor, Any]) -> list[np.ndarray]:
        """Train one step, and read the gradients back from Adam's moving average of them.

        Fetching gradient tensors would check another computation: the train op may have backward ops of its own, and
        a fetch changes what Grappler fuses.
        """
        before = [np.array(moment) for moment in self.session.run(self._moments)]
        self.step(feed)
        return [(new - _BETA1 * old) / (1 - _BETA1) for old, new in zip(before, self.session.run(self._moments))]


def compare(config: Config, *, batch: int, time: int, steps: int, progress: Callable[[str], None]) -> Comparison:
    """Needs ``measure.enable_statistics()`` to have run before TensorFlow was loaded."""
    progress("building and rewriting the checkpointed graph")
    network = build(config, seed=_SEED)
    shapes = network.shapes(batch, time)
    checkpointed = _Trainer(network)
    gradcheckpoint.rewrite(network.loss, checkpointed.train_op, shapes=shapes, **network.options)
    with checkpointed.started():
        progress("building its unrewritten twin")
        error = _gradient_error(checkpointed, _Trainer(build(config, seed=_SEED)), batch, time, steps, progress)
        progress("building the plain graph")
        plain = _Trainer(build(config, scopes=False, seed=_SEED))
        with plain.started():
            both = [plain.stepper(batch, time), checkpointed.stepper(batch, time)]
            progress("measuring memory")
            peaks = [measure.peak_bytes(step, repeats=steps) for step in both]
            progress("measuring time")
            seconds = measure.step_seconds(both, repeats=steps)
    return Comparison(Cost(peaks[0], seconds[0]), Cost(peaks[1], seconds[1]), error)


def _gradient_error(
    checkpointed: _Trainer, twin: _Trainer, batch: int, time: int, steps: int, progress: Callable[[str], None]
) -> float:
    worst = 0.0
    with twin.started():
        for step in range(steps):
            progress(f"comparing gradients, step {step + 1} of {steps}")
            # Adam magnifies rounding where a gradient is near zero, so the two would drift apart if left alone.
            twin.copy_state(checkpointed)
            expected = twin.applied_gradients(twin.network.random_feed(batch, time, seed=step))
            if not all_finite(expected):
                raise ConfigError(f"without checkpointing too, the gradients are not finite in step {step + 1}")
            actual = checkpointed.applied_gradients(checkpointed.network.random_feed(batch, time, seed=step))
            worst = max(worst, relative_error(actual, expected))
            if not all_finite(actual):  # The weights are spoilt, so the twin cannot take another step from them.
                break
    return worst
