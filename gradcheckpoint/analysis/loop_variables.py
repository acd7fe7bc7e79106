"""Reference variables that a loop reads. They are updated in place, so a copy in a loop must run before the update."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Optional

from gradcheckpoint.analysis.keeps import Keeps
from gradcheckpoint.analysis.variables import Surroundings, with_watches
from gradcheckpoint.analysis.view import Table, View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.loops import INVARIANT, Iteration, Loop, Slot, loops_in
from gradcheckpoint.ops.facts import EXITS, NEXT_ITERATIONS, PASSES_ON, Kind
from gradcheckpoint.ops.reasons import Reason, Why

Watched = dict[Tensor, Optional[Why]]


def watched_inputs(view: View, around: Surroundings) -> dict[Loop, Watched]:
    """Return, for each backward loop, the inputs of its forward loop that point into a reference variable.

    Each comes with the reason why the backward loop may not read it, or None if every update comes after that loop.
    """
    known = view.references()
    # A probe is a made-up forward op that reads such an input. The rules for ops then say what holds for it.
    probes = {
        loop: {slot.inside: Node("", "", Kind.UNKNOWN, (slot.start,)) for slot in _slots_into(loop.forward, known)}
        for loop in loops_in(view.graph)
        if loop.forward is not None
    }
    probed = _with_probes(view, [probe for group in probes.values() for probe in group.values()], around)
    watched: dict[Loop, Watched] = {}
    for loop, group in probes.items():
        # The results of a functional loop do not wait for each other.
        later = around.descendants(op for op in loop.node.members if op.type in EXITS) if group else set()
        watched[loop] = {}
        for tensor, probe in group.items():
            updates = [op for variable in probed.watches[probe] for op in probed.waiters[variable]]
            is_ordered = bool(probed.watches[probe]) and all(op in later for op in updates)
            unordered = Why(Reason.UPDATE_UNORDERED, (known[probe.inputs[0]].node.name,))
            watched[loop][tensor] = probed.kept.get(probe) or (None if is_ordered else unordered)
    outers, changed = list(watched), Why(Reason.LOOP_MAY_UPDATE_REFERENCE)
    for outer in outers:
        known = view.bodies[outer.forward].references(watched[outer]) if outer.forward else {}
        for loop in loops_in(outer.body):
            if loop.forward is not None:
                slots = _slots_into(loop.forward, known)
                watched[loop] = {slot.inside: watched[outer].get(known[slot.start], changed) for slot in slots}
                outers.append(loop)
    return watched


def _slots_into(loop: Loop, references: dict[Tensor, Tensor]) -> list[Slot]:
    return [slot for slot in loop.slots if slot.start in references and slot.inside.node.type == INVARIANT]


def _with_probes(view: View, probes: Sequence[Node], around: Surroundings) -> View:
    if not probes:
        return view
    graph = replace(view.graph, nodes=(*view.nodes, *probes))
    probed, unpaired = with_watches(replace(view, graph=graph, forward=view.forward.union(probes)), around)
    waiters = dict(probed.waiters)
    for variable in unpaired:  # its update will follow its gradient, which is one of these
        alike = [t for t in graph.fetches if t.is_float and t.shape[1:] == variable.outputs[0].shape[1:]]
        waiters[variable] = [t.real.op if t.node.placed else t.node.near for t in alike]
    return replace(probed, waiters=waiters)


def with_outer_watches(view: View, around: Surroundings) -> View:
    """Do for the body of a v1 loop what ``with_watches`` cannot, as the variables lie outside the loop."""
    graph = view.graph
    if not isinstance(graph, Iteration):
        return view
    kept = Keeps(view)
    watches: Table[Node, Sequence[Node]] = Table((), view.watches)
    waiters: Table[Node, Sequence[Any]] = Table((), view.waiters)
    ends = [node.op for node in graph.loop.body.nodes if node.op.type in NEXT_ITERATIONS]
    is_passed_in = {}
    for tensor, variable in graph.variables.items():
        own = None if around.gradients is None else around.gradients.get(variable, ())
        waiters[tensor.node] = own if own is not None else ends or [goal.op for goal in graph.goals]
        readers = variable.outputs[0].consumers()
        is_passed_in[tensor] = any(op.type in PASSES_ON and op.type.startswith("Ref") for op in readers)
    known = view.references(graph.variables)
    for node in view.nodes:
        read = [known[tensor] for tensor in view.inputs[node] if known.get(tensor) in graph.variables]
        if read and node in view.forward and not view.uses[node].alias and node not in kept:
            watches[node] = tuple(dict.fromkeys(tensor.node for tensor in read))
            if any(is_passed_in[tensor] for tensor in read):
                kept[node] = Why(Reason.LOOP_MAY_UPDATE_REFERENCE)
    return replace(view, kept=kept, watches=watches, waiters=waiters)
