"""Gates: the control edges that make the executor follow a plan.

The executor runs whatever is ready, and Grappler merges a copy with its original unless their inputs differ. So each op
that allocates much waits for the ops before it in the plan that allocate or free much, unless it already depends on
them. Only ops that compute are waited for, as Grappler removes constants, identities and no-ops. Where memory is below
the peak, the latest ops are not waited for as long as what they hold fits in half the difference, so threads stay busy.

A gate must not add to what an op needs (see ``analysis/needs.py``). Nobody fetches a copy, so it may need whatever
all its readers need. An original that would run ahead, such as weight noise, is *moved*: its readers get a gated copy.
Nor may a gate come between two ops that a runtime merges (see ``merges.py``).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf
from operator import and_, or_

from gradcheckpoint.analysis.regrouping import regroupable, regrouped_products
from gradcheckpoint.analysis.variable_buffers import old_value_readers
from gradcheckpoint.analysis.view import Use, View
from gradcheckpoint.ir.build import synthetic
from gradcheckpoint.ir.graph import Node
from gradcheckpoint.ops.facts import SWITCHES, Kind
from gradcheckpoint.plan.merges import Merges, find_merges, mismatched_activations
from gradcheckpoint.plan.order import can_move, lazy_nodes
from gradcheckpoint.plan.steps import Plan, Step, spell_out
from gradcheckpoint.plan.timeline import Timeline

_WINDOW = 64  # how many of the latest ops an op may be made to wait for
_LONGEST_LAG = 8  # how many of the latest ops may still be running
_ALL = (1 << _WINDOW) - 1


def gated_plan(timeline: Timeline, notable: int) -> Plan:
    """Return the steps of ``timeline``, each with its ``gates``, its ``needs`` and ``is_moved``."""
    view, plan = timeline.view, spell_out(timeline)
    originals = {step.node: step for step in plan.steps if not step.is_copy}
    allowed = _allowed_needs(view, plan)
    merges = find_merges(plan.steps, originals)
    regrouped = {inner for inner, _, _ in regrouped_products(view)}
    _chain(view, plan, originals, allowed, notable, merges, regrouped)
    for step in plan.steps:
        if not step.is_copy and step.needs != view.needs[step.node]:
            step.is_copy = step.is_moved = True
    for step in plan.steps:
        step.guards = _unordered(step.guards)
    mismatched = dict.fromkeys(mismatched_activations(plan.steps, view.machine), 1)
    fenced = {} if view.machine.compiles else {**mismatched, **merges.fenced}
    steps = []
    for step in plan.steps:
        if step in fenced:
            steps.append(_gate_input(view, step, fenced[step]))
        elif step.gates and step.node.type == "Pow":
            # Grappler turns a small whole power into products, which are many times faster, unless the Pow has a gate.
            # It may then regroup the products, so each of them must wait through the input.
            steps.append(_gate_input(view, step, 0))
        elif step.gates and step.node in regrouped:
            # Grappler drops a gate that the product's gradient implies, and may take that input away afterwards.
            steps.append(_gate_input(view, step, 1))
        elif step.gates and step in merges.without_controls and not view.machine.compiles:
            # A gate on the op itself would undo its merge. A bias gradient is then summed in bfloat16, and far off.
            steps.append(_gate_input(view, step, 1))
        steps.append(step)
    return Plan(view, steps, {op: _unordered(readers) for op, readers in plan.outside_guards.items()})


def _gate_input(view: View, step: Step, slot: int) -> Step:
    """Pass an input of ``step`` through a new op that takes over its gates. Grappler never removes an EnsureShape."""
    node, tensor = step.node, view.inputs[step.node][slot]
    fence = synthetic("EnsureShape", "gate", [tensor], node, [tensor])
    gate = Step(fence, Use(), [step.sources[slot]], needs=step.needs)
    gate.gates, step.gates = step.gates, ()
    step.sources = [*step.sources[:slot], gate, *step.sources[slot + 1 :]]
    return gate


def _unordered(readers: Sequence[Step]) -> list[Step]:
    """Originals are ordered against updates as they were before."""
    return [step for step in readers if step.is_copy or not step.node.placed]


def _allowed_needs(view: View, plan: Plan) -> dict[Step, int]:
    lazy = lazy_nodes(view)
    fixed = set(view.graph.ends)
    fixed.update(other for step in plan.steps for other in step.controls)
    shared: dict[Step, int] = {}  # what all of a step's readers may need
    allowed = {}
    for step in reversed(plan.steps):
        node = step.node
        is_private = step.is_copy or ((node in lazy or step.use.alias) and node not in fixed and can_move(view, node))
        # What lies before a branch must not die with it: a gradient that is taken later reads it on both sides.
        sides = view.needs[node.outputs[0]] ^ view.needs[node.outputs[1]] if node.type in SWITCHES else 0
        allowed[step] = needs = view.needs[node] | shared.get(step, 0) & ~sides if is_private else view.needs[node]
        for source in step.sources:
            shared[source] = shared.get(source, needs) & needs
    return allowed


def _chain(
    view: View,
    plan: Plan,
    originals: dict[Node, Step],
    allowed: dict[Step, int],
    notable: int,
    merges: Merges,
    regrouped: set[Node],
) -> None:
    unreliable, last_readers = regroupable(view), _last_readers(view, plan.steps)
    histories: dict[str, list[Step]] = {}  # for each device, the steps that allocate or free much
    # For each step, the length of its device's history then, and a bit for each late entry that is its ancestor.
    after: dict[Step, tuple[int, int]] = {}

    def may_wait_for(other: Step) -> bool:
        return not other.needs & ~allowed[step] and merges.closed_until.get(other, -1) < position

    for position, step in enumerate(plan.steps):  # noqa: B007
        node, use = step.node, step.use
        history = histories.setdefault(node.device, [])
        count, needs, through = len(history), view.needs[node], []
        for source in (*step.sources, *(originals[other] for other in step.controls)):
            then, ancestors = after[source]
            is_near = source.node.device == node.device and count - then < _WINDOW
            through.append(ancestors << count - then if is_near else 0)
            needs |= source.needs & ~view.needs[source.node]
        # A Merge runs as soon as one input is there. In the gradient of a cond, that may be zeros, which come early.
        covered = reduce(and_, through) if node.type == "Merge" else reduce(or_, through, 0)
        # A gate could move the read of a variable past an update that nothing orders it against.
        computes = node.kind not in (Kind.LOOP, Kind.READ) and bool(use.reads or use.makes)
        allocates = computes and use.scratch + sum(map(view.nbytes, use.makes)) >= notable
        # Grappler would merge an ungated copy with its original, or regroup an ungated product.
        must_wait = computes and (node in regrouped or (step.is_copy and not any(s.is_copy for s in step.sources)))
        if allocates or must_wait:
            covered = 0 if node in regrouped else covered
            step.gates, covered = _choose_gates(
                view, step, history, after, covered, may_wait_for, unreliable, must_wait
            )
        if step in last_readers and may_wait_for(last_readers[step]):
            step.gates = [*step.gates, last_readers[step]]
        for gate in step.gates:
            needs |= gate.needs
        step.needs = needs
        # What follows a cond cannot wait for the ops in its branches, but it can wait for their Merge.
        reads = view.behind[node.outputs[0]] if node.type == "Merge" else use.reads if computes else ()
        if allocates or any(view.nbytes(buffer) >= notable for buffer in reads):
            history.append(step)
            covered = covered << 1 | 1
        after[step] = len(history), covered & _ALL


def _last_readers(view: View, steps: Sequence[Step]) -> dict[Step, Step]:
    """Return, for each update of a variable, the last step before it that reads the old value in the backward pass."""
    readers, found = old_value_readers(view), {}
    positions: dict[Node, int] = {}
    for position, step in enumerate(steps):
        if earlier := [positions[node] for node in readers.get(step.node, ()) if node in positions]:
            found[step] = steps[max(earlier)]
        if not step.is_copy:
            positions[step.node] = position
    return found


def _choose_gates(
    view: View,
    step: Step,
    history: list[Step],
    after: dict[Step, tuple[int, int]],
    covered: int,
    may_wait_for: Callable[[Step], bool],
    unreliable: set[Node],
    must_wait: bool,
) -> tuple[list[Step], int]:
    """Return what ``step`` waits for, and the bits of the history that are then its ancestors."""
    count, gates, passed = len(history), [], None
    slack = step.slack // 2  # ops that overlap leave holes in the allocator's memory
    uncovered = ~covered & (1 << min(count, _WINDOW)) - 1
    while uncovered or (must_wait and passed and not gates):
        if uncovered:
            age = (uncovered & -uncovered).bit_length()
            uncovered &= uncovered - 1
            other = history[-age]
            held = _held_if_late(view, other, step)
            if age <= _LONGEST_LAG and held <= slack:
                slack -= int(held)
                passed = other if may_wait_for(other) else passed
                continue
            if not may_wait_for(other):
                continue
        elif passed:
            other = passed
        gates.append(other)
        then, ancestors = after[other]
        covered |= (1 if other.node in unreliable else ancestors) << count - then
        uncovered &= ~covered
    return gates, covered


def _held_if_late(view: View, late: Step, step: Step) -> float:
    """Return the bytes beyond the plan's that are in use during ``step`` if the earlier ``late`` has not finished."""
    if late.run is None or step.run is None:
        return inf
    now = step.run.time
    values = (*late.run.reads, *(value for value in late.run.makes if not value.readers))
    return late.use.scratch + sum(view.nbytes(value.buffer) for value in values if value.end <= now)
