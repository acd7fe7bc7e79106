"""Reference variables that a loop reads. They are updated in place, so a copy in a loop must run before the update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Optional

import tensorflow as tf

from gradcheckpoint.graph import walk
from gradcheckpoint.graph.facts import EXITS, NEXT_ITERATIONS, PASSES_ON, Kind
from gradcheckpoint.graph.loops import CHANGED, INVARIANT, Iteration, Loop, loops_in, references
from gradcheckpoint.graph.variables import watch_variables
from gradcheckpoint.graph.view import Node, Tensor, View

Gradients = Optional[Mapping[tf.Operation, Sequence[tf.Operation]]]


def watched_inputs(view: View, gradients: Gradients) -> dict[Loop, dict[Tensor, str | None]]:
    """Return, for each backward loop, the inputs of its forward loop that point into a reference variable.

    Each comes with the reason why the backward loop may not read it, or None if every update comes after that loop.
    """
    known = references(view.nodes, {})
    probes: dict[Loop, dict[Tensor, Node]] = {}
    for loop in loops_in(view):
        if loop.forward is not None:
            slots = [slot for slot in loop.forward.slots if slot.start in known and slot.inside.node.type == INVARIANT]
            probes[loop] = {slot.inside: Node("", "", Kind.UNKNOWN, [slot.start], forward=True) for slot in slots}
    asking = [probe for group in probes.values() for probe in group.values()]
    probed = replace(view, nodes=view.nodes + asking, waiters={})
    unpaired = watch_variables(probed, gradients) if asking else []
    for variable in unpaired:  # its update will follow its gradient, which is one of these
        shape = variable.outputs[0].shape
        alike = [t for t in view.fetches if t.is_float and t.shape[1:] == shape[1:]]
        probed.waiters[variable] = [t.real.op if t.node.placed else t.node.near for t in alike]
    watched: dict[Loop, dict[Tensor, str | None]] = {}
    for loop, group in probes.items():
        # The results of a functional loop do not wait for each other.
        later = walk.descendants(op for op in loop.node.members if op.type in EXITS) if group else set()
        watched[loop] = {}
        for tensor, probe in group.items():
            updates = [op for variable in probe.watches for op in probed.waiters[variable]]
            is_ordered = bool(probe.watches) and all(op in later for op in updates)
            unordered = f"reads {known[probe.inputs[0]].node.name}, whose update may not wait for the backward loop"
            watched[loop][tensor] = probe.kept or (None if is_ordered else unordered)
    outers = list(watched)
    for outer in outers:
        reasons = watched[outer]
        known = references(outer.forward.body.nodes if outer.forward else (), {tensor: tensor for tensor in reasons})
        for loop in loops_in(outer.body):
            if loop.forward is not None:
                slots = [s for s in loop.forward.slots if s.start in known and s.inside.node.type == INVARIANT]
                watched[loop] = {slot.inside: reasons.get(known[slot.start], CHANGED) for slot in slots}
                outers.append(loop)
    return watched


def watch_iteration(view: Iteration, gradients: Gradients) -> None:
    """Do for the body of a v1 loop what ``watch_variables`` cannot, as the variables lie outside it."""
    known = references(view.nodes, {tensor: tensor for tensor in view.variables})
    ends = [node.op for node in view.loop.body.nodes if node.op.type in NEXT_ITERATIONS]
    for tensor, variable in view.variables.items():
        own = None if gradients is None else list(gradients.get(variable, ()))
        view.waiters[tensor.node] = own if own is not None else ends or [goal.op for goal in view.goals]
    is_passed_in = {
        tensor: any(op.type in PASSES_ON and op.type.startswith("Ref") for op in variable.outputs[0].consumers())
        for tensor, variable in view.variables.items()
    }
    for node in view.nodes:
        read = [known[tensor] for tensor in node.inputs if known.get(tensor) in view.variables]
        if read and node.forward and not node.alias and node.kept is None:
            node.watches = tuple(dict.fromkeys(tensor.node for tensor in read))
            if any(is_passed_in[tensor] for tensor in read):
                node.kept = CHANGED
