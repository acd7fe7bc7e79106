"""Under ``jit_compile=True``, let XLA's compiler judge a few plans.

XLA fuses and orders the ops itself, and a gate can undo a fusion. So a prediction may be far off, and a plan may need
more memory than the plain step. Each candidate is therefore made in a *twin* of the function, which is only compiled.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import BudgetError
from gradcheckpoint.front.options import Memory
from gradcheckpoint.front.pipeline import Outlook
from gradcheckpoint.quoting import one_line
from gradcheckpoint.read.compiled_calls import why_not_compiled_here
from gradcheckpoint.report import Report
from gradcheckpoint.sizes import format_bytes
from gradcheckpoint.tf import clone, private_loops, private_tape, private_trace, private_xla, walk

PLAIN = Memory(share=1000.0)  # a budget that the step meets as it is
_WORTH_ASKING = 16 * 2**20  # the least plain peak for which it pays to compile a step several times

# Rewrites a twin for a value of ``memory=``. It is given the op of the twin for each op of the function.
Rewrite = Callable[[tf.Graph, Mapping[tf.Operation, tf.Operation], Memory], None]


@dataclass(frozen=True)
class Verdict:
    """The ``memory=`` to plan with, and the compiler's bytes for the plain step and for that plan, if it gave any."""

    memory: Memory
    warnings: Sequence[str]
    notes: Sequence[str] = ()
    peaks: tuple[int, int] | None = None

    def stated_in(self, report: Report) -> Report:
        """Return the report of the chosen plan with the compiler's figures."""
        report = replace(report, notes=(*report.notes, *self.notes))
        if self.peaks is None:
            return report
        before, after = self.peaks
        by_device = dict.fromkeys(report.peaks_by_device, after)
        return replace(report, peak_before=before, peak_after=after, peaks_by_device=by_device)


class _NoAnswerError(Exception):
    """The compiler cannot be asked about this function."""


def judge(
    graph: Any, roots: Sequence[tf.Operation], memory: Memory, outlook: Outlook, rewrite: Rewrite
) -> Verdict | None:
    """Return the plan for a finished function that XLA compiles, or None if it is too small to ask about.

    ``roots`` are the ops that ``rewrite`` needs beside those of the function's results and side effects.
    """
    if outlook.plain_peak < _WORTH_ASKING:
        return None
    notes = outlook.budget.notes() if outlook.budget else ()
    try:
        twins = _Twins(graph, roots, outlook, rewrite)
        verdict = _for_goal(twins, memory) if memory.goal else _for_budget(twins, memory, outlook)
    except _NoAnswerError as error:
        warning = f"XLA's compiler was not asked about the plan, as {error}. So it may need more than the report says"
        return Verdict(replace(memory, is_unchecked=True), [*outlook.warnings, warning], notes)
    return replace(verdict, warnings=[*outlook.warnings, *verdict.warnings], notes=notes)


def _for_goal(twins: _Twins, memory: Memory) -> Verdict:
    plain, ours = twins.bytes_of(PLAIN), twins.bytes_of(memory)
    if ours < plain:
        return Verdict(memory, (), peaks=(plain, ours))
    warning = (
        f"nothing is recomputed: XLA compiles the plain step into {format_bytes(plain)}, and the plan for "
        f'memory="{memory.goal}" into {format_bytes(ours)}'
    )
    return Verdict(PLAIN, [warning], peaks=(plain, plain))


def _for_budget(twins: _Twins, memory: Memory, outlook: Outlook) -> Verdict:
    """Return the first candidate that fits. They come in the order of their cost in time."""
    assert outlook.budget is not None
    plain = twins.bytes_of(PLAIN)
    limit = outlook.budget.nbytes if memory.share is None else int(memory.share * plain)
    if plain <= limit:
        return Verdict(PLAIN, (), peaks=(plain, plain))
    least = plain
    for candidate in (Memory(share=max(limit, 1) / plain), Memory(goal="auto"), Memory(goal="min")):
        try:
            ours = twins.bytes_of(candidate)
        except BudgetError:  # by the prediction alone
            continue
        if ours <= limit:
            return Verdict(candidate, (), peaks=(plain, ours))
        least = min(least, ours) if candidate.goal else least  # Another budget would get another plan.
    resident = sum(outlook.budget.resident or ())
    total = " total" if outlook.budget.resident else ""
    raise BudgetError(
        f"no plan fits in {format_bytes(limit + resident)}{total}: XLA compiles the plain step into "
        f"{format_bytes(plain)}, and the smallest plan into {format_bytes(least)}. Ask for "
        f'memory="{least + resident}{total}", or use a smaller batch',
        least,
    )


class _Twins:
    """Compiles the function as each candidate would leave it."""

    def __init__(self, graph: Any, roots: Sequence[tf.Operation], outlook: Outlook, rewrite: Rewrite) -> None:
        self._graph, self._rewrite = graph, rewrite
        ends = [*(tensor.op for tensor in (*graph.inputs, *graph.outputs)), *graph.control_outputs]
        self._ops = walk.in_order([*ends, *roots])
        self._captured = {inner.op: outer for outer, inner in graph.captures if private_tape.is_eager(outer)}
        self._arguments = [tensor for tensor in graph.inputs if tensor.op not in self._captured]
        self._specs = [tf.TensorSpec(outlook.shapes.get(x.name) or _any_size(x), x.dtype) for x in self._arguments]
        if cause := why_not_compiled_here(outlook.machine):
            raise _NoAnswerError(cause)
        if any(op.type.startswith("Collective") for op in self._ops):
            raise _NoAnswerError("the step has collective ops")
        for argument in self._arguments:
            if argument.dtype in (tf.resource, tf.variant):
                raise _NoAnswerError(f"the size of the argument {argument.op.name} is not known")

    def bytes_of(self, memory: Memory) -> int:
        def step(*values: tf.Tensor) -> list[tf.Tensor]:
            twin = tf.compat.v1.get_default_graph()
            private_loops.share_functions(self._graph, twin)
            given = {argument.op: value.op for argument, value in zip(self._arguments, values)}
            given.update((op, twin.capture(outer).op) for op, outer in self._captured.items())
            made = clone.clone_all(self._ops, twin, given)
            private_trace.when_traced(twin, lambda twin: self._rewrite(twin, made, memory))
            return [clone.counterpart(made, tensor) for tensor in self._graph.outputs]

        signature = [tf.TensorSpec(argument.shape, argument.dtype) for argument in self._arguments]
        with tf.init_scope(), private_tape.stop_recording():
            function = tf.function(step, signature, autograph=False, jit_compile=True).get_concrete_function()
            try:
                return private_xla.compiled_bytes(function, self._specs)
            except (ValueError, tf.errors.OpError) as error:  # It may need the value of an argument, say.
                raise _NoAnswerError(f"it cannot compile the step from sizes alone ({one_line(error):.200})") from None


def _any_size(argument: tf.Tensor) -> list[int]:
    """Return a shape for an argument that the step does not read."""
    return [1 if size is None else size for size in (argument.shape.as_list() if argument.shape.rank else ())]
