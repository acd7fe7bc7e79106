"""A timeline spelled out for the editor: every op that will run, with the outputs that it reads."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradcheckpoint.analysis.view import Use, View
from gradcheckpoint.ir.graph import COPY_SUFFIX, Node, Tensor
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.plan.timeline import Run, Timeline, Value


@dataclass(eq=False, repr=False)
class Step:
    """One op of the rewritten graph. ``sources[i]`` is the step whose output stands for input ``i``."""

    node: Node
    use: Use
    sources: list[Step]
    controls: Sequence[Node] = ()  # the nodes whose originals it waits for in any plan
    is_copy: bool = False  # whether the editor makes a new op, beside the node's own
    is_moved: bool = False  # a copy that takes the place of the original, so that it can be gated
    gates: Sequence[Step] = ()
    guards: Sequence[Step] = ()  # readers of a variable that this step may change
    needs: int = 0
    run: Run | None = None
    slack: int = 0  # how far memory is below the device's peak meanwhile

    @property
    def name(self) -> str:
        return self.node.name + COPY_SUFFIX * self.is_copy


@dataclass(frozen=True)
class Plan:
    """The steps in order, and the guards of updates that are not among them."""

    view: View
    steps: list[Step]
    outside_guards: dict[Any, list[Step]] = field(default_factory=dict)

    def dump(self) -> str:
        """Return one line for each step, with ``^`` before the steps that it waits for."""
        lines = []
        for step in self.steps:
            inputs = [*(other.name for other in step.sources), *(f"^{o.name}" for o in (*step.gates, *step.guards))]
            lines.append(f"{step.name} = {step.node.type}({', '.join(inputs)})")
        return "\n".join(lines)


def spell_out(timeline: Timeline) -> Plan:
    """Return the steps of ``timeline``, with the aliases that lead from each copy to its readers."""
    view = timeline.view
    speller = _Speller(view)
    slack = (timeline.memory.max(axis=1, keepdims=True) - timeline.memory).tolist()
    runs = iter([run for run in timeline.runs if run.alive])
    run = next(runs, None)
    for time, node in enumerate(timeline.schedule.order):
        while run is not None and run.time <= time:
            speller.add_run(run).slack = slack[timeline.device(run.node)][timeline.slot(run.time)]
            run = next(runs, None)
        if node not in speller.originals:
            speller.add_original(node)
    originals = speller.originals
    needed = {originals[node] for node in view.graph.ends}
    for step in reversed(speller.steps):
        if step in needed:
            needed.update(step.sources, (originals[node] for node in step.controls))
    return _guard_updates(view, [step for step in speller.steps if step in needed], originals)


class _Speller:
    def __init__(self, view: View) -> None:
        self._view = view
        self.steps: list[Step] = []
        self.originals: dict[Node, Step] = {}
        self._of_run: dict[Run, Step] = {}
        self._aliases: dict[tuple[Any, ...], Step] = {}

    def add_original(self, node: Node) -> None:
        sources = [self.originals[tensor.node] for tensor in self._view.inputs[node]]
        self.originals[node] = step = Step(node, self._view.uses[node], sources, self._view.controls[node])
        self.steps.append(step)

    def add_run(self, run: Run) -> Step:
        copied = {value.buffer: value for value in run.reads if value.run.is_copy}
        sources = [self._source(tensor, copied) for tensor in self._view.inputs[run.node]]
        step = Step(run.node, run.use, sources, self._view.controls[run.node], run.is_copy, run=run)
        self._of_run[run] = step
        self.steps.append(step)
        if not run.is_copy:
            self.originals[run.node] = step
        return step

    def _source(self, wanted: Tensor, copied: dict[Tensor, Value]) -> Step:
        """Return the step that gives ``wanted``, repeating the aliases between it and the copied buffers."""
        view = self._view
        if not any(buffer in copied for buffer in view.behind[wanted]):
            return self.originals[wanted.node]
        found: dict[Tensor, Step] = {}
        stack = [wanted]
        while stack:
            tensor = stack[-1]
            node, inputs = tensor.node, view.inputs[tensor.node]
            if tensor in copied:
                found[tensor] = self._of_run[copied[tensor].run]
            elif not any(buffer in copied for buffer in view.behind[tensor]):
                found[tensor] = self.originals[node]
            elif node.type == "IdentityN" and node not in view.forward:  # each output is the input of that number
                source = inputs[tensor.index]
                if source not in found:
                    stack.append(source)
                    continue
                found[tensor] = self._alias(node, [found.get(t) or self.originals[t.node] for t in inputs])
            else:
                missing = [source for source in inputs if source not in found]
                if missing:
                    stack += missing
                    continue
                found[tensor] = self._alias(node, [found[source] for source in inputs])
            stack.pop()
        return found[wanted]

    def _alias(self, node: Node, sources: list[Step]) -> Step:
        key = (node, *sources)
        if key not in self._aliases:
            self._aliases[key] = Step(node, self._view.uses[node], sources, self._view.controls[node], is_copy=True)
            self.steps.append(self._aliases[key])
        return self._aliases[key]


def _guard_updates(view: View, steps: list[Step], originals: dict[Node, Step]) -> Plan:
    """Make each update of a variable wait for the steps that read its current contents."""
    guards: dict[Any, list[Step]] = {}
    for step in steps:
        if step.is_copy or step.node.kind is not Kind.LOOP:
            for variable in view.watches[step.node]:
                for waiter in view.waiters[variable]:
                    guards.setdefault(waiter, []).append(step)
    position = {step: number for number, step in enumerate(steps)}
    in_order = True
    outside = {}
    for op, readers in guards.items():
        waiter = originals.get(view.graph.by_op.get(op))  # type: ignore[arg-type]
        if waiter not in position:
            outside[op] = readers
        elif waiter is not None and waiter.node not in view.forward:
            waiter.guards = readers
            in_order = in_order and all(position[reader] < position[waiter] for reader in readers)
    return Plan(view, steps if in_order else _delay_updates(steps, position, originals), outside)


def _delay_updates(steps: list[Step], position: dict[Step, int], originals: dict[Node, Step]) -> list[Step]:
    """A copy has only forward ancestors, so an update can always be put after it."""
    successors: dict[Step, list[Step]] = {step: [] for step in steps}
    waiting = dict.fromkeys(steps, 0)
    for step in steps:
        for other in (*step.sources, *step.guards, *(originals[node] for node in step.controls)):
            successors[other].append(step)
            waiting[step] += 1
    ready = [position[step] for step in steps if not waiting[step]]
    ordered = []
    while ready:
        ordered.append(steps[heapq.heappop(ready)])
        for step in successors[ordered[-1]]:
            waiting[step] -= 1
            if not waiting[step]:
                heapq.heappush(ready, position[step])
    return ordered
