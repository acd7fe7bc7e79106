"""Plans for a GPU, measured on the CPU after Grappler's passes for a made-up GPU have changed the graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator

import tensorflow as tf

from tools import runtimes
from tools.benchmarks import ruler, runs
from tools.benchmarks.models import Model
from tools.benchmarks.ruler import Row, Settings, Step


@contextlib.contextmanager
def _open_step(model: Model, mode: str) -> Iterator[Step]:
    block, options = runs.block_and_options(model, mode)
    built = runs.build(model, block, options and {**options, "device": "gpu"})
    with built.graph.as_default():
        initializer = tf.compat.v1.global_variables_initializer().name
    targets = [each.name for each in tf.nest.flatten(built.targets, expand_composites=True)]
    feeds = {tensor.name: value for tensor, value in built.feeds.items()}
    start = time.perf_counter()
    graph = runtimes.graph_for("gpu", built.graph, [initializer, *targets, *feeds])
    facts = {**built.facts, "grappler_seconds": time.perf_counter() - start}
    config = runtimes.config_of("gpu")
    config.operation_timeout_in_ms = 0  # On some CPUs, convolutions in a GPU's layout are very slow.
    with contextlib.closing(tf.compat.v1.Session(graph=graph, config=config)) as session:
        session.run(initializer)
        yield Step(functools.partial(session.run, targets, feeds), list, facts)


def measure(model: Model, variant: str, settings: Settings) -> list[Row]:
    """Return the peak of the plain step and of each budget. The fuzzer checks the gradients under these passes."""
    modes = ["plain", *(settings.modes or ["50%", "30%"])]
    steps = {mode: functools.partial(_open_step, model, mode) for mode in modes}
    return ruler.compare(steps, dataclasses.replace(settings, timed_repeats=0), lambda mode: None)
