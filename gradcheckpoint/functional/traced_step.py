"""The step of a ``scan`` as a function, so that the user's Python runs once however many loops call it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit import synthetic
from gradcheckpoint.errors import GradientError
from gradcheckpoint.functional import context, effects, step_constants, variables
from gradcheckpoint.functional.draws import Draws, StepSeeds, derived_seed, fresh_seed
from gradcheckpoint.tf import pins, private_backward, private_tape, walk

Tensors = list[tf.Tensor]


class TracedStep:
    def __init__(self, step: Any, carry: Sequence[tf.Tensor], sequences: Sequence[tf.Tensor], is_eager: bool) -> None:
        """``step(carry, x)`` takes flat lists. It returns the next carry, the tensors of ``y``, and ``y``."""
        self.name, self._step, self._count = step.name, step, len(carry)
        self._graph, self._is_eager = tf.compat.v1.get_default_graph(), is_eager
        self._specs = [tf.TensorSpec([], tf.int32)] * 2
        self._specs += [tf.TensorSpec(value.shape, value.dtype) for value in carry]
        self._specs += [tf.TensorSpec(value.shape[1:], value.dtype) for value in sequences]
        self._given_seeds: dict[tuple[int, int], tf.Tensor] = {}
        self._was_asked = False
        self.y_layout: Any = None
        self._first = self._trace()
        graph = self._first.graph
        self.y_specs = [tf.TensorSpec(value.shape, value.dtype) for value in graph.outputs[self._count :]]

        # A draw that nothing needs would keep a wrapped function around this scan from copying a loop that holds it.
        needed = walk.ancestors([*(tensor.op for tensor in graph.outputs), *graph.control_outputs])
        self._seed = self._outside(fresh_seed) if graph.inputs[0].op in needed else tf.constant(0)
        handles = [(outer, inner) for outer, inner in graph.captures if outer.dtype == tf.resource]
        unwritten = [outer for outer, inner in handles if not variables.writers(inner, lambda op: True)]
        self.read_only = [handle for handle in unwritten if private_tape.variable_spec(handle) is not None]
        self.captures = [outer for outer, _ in graph.captures]
        self.may_overlap = len(unwritten) == len(handles)
        is_pure = not any(map(effects.unrepeatable, needed))
        self.only_reads_variables = is_pure and len(self.read_only) == len(handles)
        # An update changes a reference variable under every tensor that points into it.
        references = [outer for outer, _ in graph.captures if variables.reference_behind(outer) is not None]
        with variables.waiting_for([*carry, *sequences, *self.captures] if references else ()):
            self._stand_ins = {id(tensor): synthetic.deep_copy(tensor) for tensor in references}

    def for_this_call(self) -> Callable[[tf.Tensor, Tensors, Tensors], tuple[Tensors, Tensors]]:
        """Return ``run(index, carry, x)`` for the segment that is being traced."""
        inside = context.get_recompute_context()
        function = self._second if self._was_asked and inside is not None and inside.is_recomputing else self._first

        def run(index: tf.Tensor, carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
            captures = [self._stand_ins.get(id(tensor), tensor) for tensor in function.captured_inputs]
            results = private_tape.call_traced(function, [self._seed, index, *carry, *x], captures)
            return results[: self._count], results[self._count :]

        return run

    @functools.cached_property
    def _second(self) -> Any:
        """Only a step that reads ``is_recomputing`` is traced again."""
        return self._trace()

    def _trace(self) -> Any:
        def flat(seed: tf.Tensor, index: tf.Tensor, *values: tf.Tensor) -> Tensors:
            step_constants.steps.add(tf.compat.v1.get_default_graph())
            seeds = StepSeeds(seed, index, self._outside)
            seeds.given = self._given_seeds
            with Draws(seeds).swapping(), context.entered(derived_seed(seed, index), False) as inside:
                carry, ys, y = self._step(values[: self._count], values[self._count :])
            pins.pin_repeated(
                tf.compat.v1.get_default_graph().get_operations(), private_backward.set_attr_keeping_trace
            )
            self._was_asked |= context.was_asked(inside)
            self.y_layout = tf.nest.map_structure(lambda leaf: None if leaf is None else 0, y)
            return [*carry, *ys]

        try:
            return private_tape.trace_once("scan_step", flat, self._specs)
        except TypeError as error:
            if re.search(r"expected types \(\[tf\.\w+_ref", str(error)) is None:
                raise
            raise GradientError(
                f"{self.name} updates a reference variable, which the step of a scan cannot do. Make the variable "
                "with use_resource=True, or return the new value in the carry and assign it after the scan."
            ) from error

    def _outside(self, function: Callable[..., tf.Tensor], *arguments: Any) -> tf.Tensor:
        # Each eager call is traced anew, and under a global seed a new trace would draw the same number.
        with tf.init_scope() if self._is_eager else self._graph.as_default():
            return function(*arguments)
