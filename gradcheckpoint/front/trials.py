"""Trains a step in a ``Session``, plain and checkpointed, and measures both.

There are three graphs. The *plain* one has no scopes, and gives the plain peak and time. The *checkpointed* one is
rewritten. A scope replaces random ops, so those two draw different numbers; gradients are therefore compared with a
*twin*, which is a copy of the checkpointed graph from before its rewrite.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheckpoint import measure
from gradcheckpoint.errors import ConfigError
from gradcheckpoint.report.comparison import Comparison, Cost, all_finite, relative_error

LEARNING_RATE = 1e-4
BETA1 = 0.9


@dataclass(frozen=True)
class AdamStep:
    """A training step with Adam, whose ``beta1`` is ``BETA1``."""

    graph: tf.Graph
    fetches: Sequence[Any]
    variables: Sequence[tf.Variable]
    moments: Sequence[tf.Variable]  # Adam's moving averages of the gradients
    random_feed: Callable[[int], Mapping[tf.Tensor, Any]]  # takes a seed


class _Trainer:
    """Runs a step in its own graph, or in a copy whose ops have the same names."""

    def __init__(self, step: AdamStep, graph: tf.Graph) -> None:
        self._step, self._graph = step, graph

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        with tf.compat.v1.Session(graph=self._graph) as self._session:
            self._run([variable.initializer for variable in self._step.variables])
            yield

    def stepper(self, seed: int = 0) -> measure.Step:
        feed = self._step.random_feed(seed)
        return lambda: self._run(self._step.fetches, feed)

    def copy_state(self, other: _Trainer) -> None:
        """A variable that changes its shape, as a kept recurrent state does, is left to follow by itself."""
        variables = [variable for variable in self._step.variables if variable.shape.is_fully_defined()]
        initializers = [variable.initializer for variable in variables]
        self._run(initializers, {op.inputs[1]: value for op, value in zip(initializers, other._run(variables))})

    def applied_gradients(self, seed: int) -> list[np.ndarray]:
        """Train one step, and read the gradients back from Adam's moving average of them.

        Fetching gradient tensors would check another computation: the train op may have backward ops of its own, and
        a fetch changes what Grappler fuses.
        """
        before = [np.array(moment) for moment in self._run(self._step.moments)]
        self.stepper(seed)()
        return [(new - BETA1 * old) / (1 - BETA1) for old, new in zip(before, self._run(self._step.moments))]

    def _run(self, fetches: Sequence[Any], feed: Mapping[tf.Tensor, Any] | None = None) -> Any:
        names = [self._step.graph.as_graph_element(item).name for item in fetches]
        return self._session.run(names, {tensor.name: value for tensor, value in (feed or {}).items()})


def compare(
    step: AdamStep,
    rewrite: Callable[[], object],
    build_plain: Callable[[], AdamStep],
    steps: int,
    progress: Callable[[str], None],
) -> Comparison:
    """``rewrite`` edits the graph of ``step``. Needs ``measure.enable_statistics()`` before TensorFlow was loaded."""
    with tf.Graph().as_default() as twin:
        tf.import_graph_def(step.graph.as_graph_def(), name="")
    progress("rewriting it")
    rewrite()
    checkpointed = _Trainer(step, step.graph)
    with checkpointed.started():
        error = _gradient_error(checkpointed, _Trainer(step, twin), steps, progress)
        progress("building the plain graph")
        plain_step = build_plain()
        plain = _Trainer(plain_step, plain_step.graph)
        with plain.started():
            both = [plain.stepper(), checkpointed.stepper()]
            progress("measuring memory")
            peaks = [measure.peak_bytes(stepper, repeats=steps) for stepper in both]
            progress("measuring time")
            seconds = measure.step_seconds(both, repeats=steps)
    return Comparison(Cost(peaks[0], seconds[0]), Cost(peaks[1], seconds[1]), error)


def _gradient_error(checkpointed: _Trainer, twin: _Trainer, steps: int, progress: Callable[[str], None]) -> float:
    worst = 0.0
    with twin.started():
        for step in range(steps):
            progress(f"comparing gradients, step {step + 1} of {steps}")
            # Adam magnifies rounding where a gradient is near zero, so the two would drift apart if left alone.
            twin.copy_state(checkpointed)
            expected = twin.applied_gradients(step)
            if not all_finite(expected):
                raise ConfigError(f"without checkpointing too, the gradients are not finite in step {step + 1}")
            actual = checkpointed.applied_gradients(step)
            worst = max(worst, relative_error(actual, expected))
            if not all_finite(actual):  # The weights are spoilt, so the twin cannot take another step from them.
                break
    return worst
