"""Trains a config plain and checkpointed, and measures both."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

import gradcheckpoint
from gradcheckpoint.front import trials
from gradcheckpoint.network.builder import Network, build
from gradcheckpoint.network.config import Config
from gradcheckpoint.report.comparison import Comparison

_SEED = 1


def compare(config: Config, *, batch: int, time: int, steps: int, progress: Callable[[str], None]) -> Comparison:
    """Needs ``measure.enable_statistics()`` to have run before TensorFlow was loaded."""
    progress("building the checkpointed graph")
    network = build(config, seed=_SEED)
    shapes = network.shapes(batch, time)
    step = _adam_step(network, batch, time)
    return trials.compare(
        step,
        lambda: gradcheckpoint.rewrite(*step.fetches, shapes=shapes, **network.options),
        lambda: _adam_step(build(config, scopes=False, seed=_SEED), batch, time),
        steps,
        progress,
    )


def _adam_step(network: Network, batch: int, time: int) -> trials.AdamStep:
    optimizer = tf.compat.v1.train.AdamOptimizer(trials.LEARNING_RATE, beta1=trials.BETA1)
    train_op = network.minimize(optimizer)
    slots = (optimizer.get_slot(variable, "m") for variable in network.variables.values())
    return trials.AdamStep(
        network.graph,
        fetches=[network.loss, train_op],
        variables=network.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES),
        moments=[slot for slot in slots if slot is not None],
        random_feed=lambda seed: network.random_feed(batch, time, seed=seed),
    )
