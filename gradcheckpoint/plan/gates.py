"""Gates: the control edges that make the executor follow a plan.

The executor runs whatever is ready, and Grappler merges a copy with its original unless their inputs differ. So each op
that allocates much waits for the ops before it in the plan that allocate or free much, unless it already depends on
them. Only ops that compute are waited for, as Grappler removes constants, identities and no-ops.

A gate must not add to what an op needs (see ``needs.py``). A copy is fetched by no one, so it may need whatever all its
readers need. An original that would run ahead, such as weight noise, is *moved*: its readers get a gated copy.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradcheckpoint.graph.facts import Kind
from gradcheckpoint.graph.view import Node, View, synthetic
from gradcheckpoint.plan.order import can_move, lazy_nodes, regrouped_products
from gradcheckpoint.plan.steps import Plan, Step

_WINDOW = 64  # how many of the latest ops an op may be made to wait for
_REGROUPED = {"Mul": "*", "RealDiv": "*", "Div": "*", "Add": "+", "AddV2": "+", "Sub": "+"}
_ALL = (1 << _WINDOW) - 1


def add_gates(view: View, plan: Plan, notable: int) -> None:
    """Set ``gates``, ``needs`` and ``is_moved`` on the steps of ``plan``."""
    originals = {step.node: step for step in plan.steps if not step.is_copy}
    allowed = _allowed_needs(view, plan)
    _chain(view, plan, originals, allowed, notable)
    for step in plan.steps:
        if not step.is_copy and step.needs != step.node.needs:
            step.is_copy = step.is_moved = True
    for step in plan.steps:
        step.guards = _unordered(step.guards)
    for op, readers in plan.outside_guards.items():
        plan.outside_guards[op] = _unordered(readers)
    plan.steps[:] = [part for step in plan.steps for part in _gated_at_input(step)]


def _gated_at_input(step: Step) -> Sequence[Step]:
    """Grappler turns a small whole power into products, which are many times faster, but not if it has a gate."""
    node = step.node
    if node.type != "Pow" or not step.gates or node.inputs[0].index:
        return (step,)
    gate = synthetic("Identity", "gate", node.inputs[:1], node, node.inputs[:1])
    first = Step(gate, step.sources[:1], gates=step.gates, needs=step.needs)
    step.sources, step.gates = [first, *step.sources[1:]], ()
    return first, step


def _unordered(readers: Sequence[Step]) -> list[Step]:
    """Originals are ordered against updates as they were before."""
    return [step for step in readers if step.is_copy or not step.node.placed]


def _allowed_needs(view: View, plan: Plan) -> dict[Step, int]:
    lazy = lazy_nodes(view)
    fixed = {*view.goals, *(loss.node for loss in view.losses)}
    fixed.update(other for step in plan.steps for other in step.node.controls)
    shared: dict[Step, int] = {}  # what all of a step's readers may need
    allowed = {}
    for step in reversed(plan.steps):
        node = step.node
        is_private = step.is_copy or ((node in lazy or node.alias) and node not in fixed and can_move(node))
        allowed[step] = needs = node.needs | shared.get(step, 0) if is_private else node.needs
        for source in step.sources:
            shared[source] = shared.get(source, needs) & needs
    return allowed


def _regroupable(view: View) -> set[Node]:
    """Return the ops like ``a * b`` in ``(a * b) * constant``, from which Grappler may take either input away."""
    return {
        buffer.node
        for node in view.nodes
        if node.type in _REGROUPED and any(tensor.node.constant for tensor in node.inputs)
        for buffer in node.reads
        if _REGROUPED.get(buffer.node.type) == _REGROUPED[node.type]
    }


def _chain(view: View, plan: Plan, originals: dict[Node, Step], allowed: dict[Step, int], notable: int) -> None:
    regrouped = {inner for inner, _, _ in regrouped_products(view)}
    unreliable = _regroupable(view)
    histories: dict[str, list[Step]] = {}  # for each device, the steps that allocate or free much
    # For each step, the length of its device's history then, and a bit for each late entry that is its ancestor.
    after: dict[Step, tuple[int, int]] = {}
    for step in plan.steps:
        node = step.node
        history = histories.setdefault(node.device, [])
        count, covered, needs = len(history), 0, node.needs
        for source in (*step.sources, *(originals[other] for other in node.controls)):
            then, ancestors = after[source]
            if source.node.device == node.device and count - then < _WINDOW:
                covered |= ancestors << count - then
            needs |= source.needs & ~source.node.needs
        computes = node.kind is not Kind.LOOP and bool(node.reads or node.makes)
        allocates = computes and node.scratch + sum(buffer.nbytes for buffer in node.makes) >= notable
        if allocates or (computes and step.is_copy and not any(source.is_copy for source in step.sources)):
            gates = []
            covered = 0 if node in regrouped else covered  # Grappler is about to take its input from it
            uncovered = ~covered & (1 << min(count, _WINDOW)) - 1
            while uncovered:
                other = history[-(uncovered & -uncovered).bit_length()]
                uncovered &= uncovered - 1
                if not other.needs & ~allowed[step]:
                    gates.append(other)
                    needs |= other.needs
                    if other.node in unreliable:  # wait for what it follows as well
                        covered |= 1 << count - after[other][0]
                    else:
                        covered |= after[other][1] << count - after[other][0]
                    uncovered &= ~covered
            step.gates = gates
        step.needs = needs
        # What follows a cond cannot wait for the ops in its branches, but it can wait for their Merge.
        reads = node.outputs[0].buffers if node.type == "Merge" else node.reads if computes else ()
        if allocates or any(buffer.nbytes >= notable for buffer in reads):
            history.append(step)
            covered = covered << 1 | 1
        after[step] = len(history), covered & _ALL
