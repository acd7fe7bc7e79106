"""The checks that run around every edit. A failure leaves the graph as it was."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from gradcheckpoint.errors import CheckpointError
from gradcheckpoint.graph import walk
from gradcheckpoint.graph.facts import COPYABLE
from gradcheckpoint.graph.view import View
from gradcheckpoint.plan.order import can_move
from gradcheckpoint.plan.steps import Plan

_FAULT = "This is a fault in gradcheckpoint, and the graph is unchanged. Listing its output in keep= avoids it."


def verify_plan(view: View, plan: Plan) -> None:
    """Refuse a plan that repeats what cannot be repeated, or that makes a target need more than it did."""
    goals = {*view.goals, *(loss.node for loss in view.losses)}
    for step in plan.steps:
        node = step.node
        may_repeat = node.kind in COPYABLE or (step.is_moved and can_move(node))
        if step.is_copy and (node.effect or not may_repeat):
            raise CheckpointError(f"the plan would run {node.name} ({node.type}) twice. {_FAULT}")
        if step.is_moved and node in goals:
            raise CheckpointError(f"the plan would make {node.name} need a new feed or side effect. {_FAULT}")


def verify_graph(ops: Iterable[tf.Operation], view: View) -> None:
    """Raise ``CycleError`` if the edited graph has a cycle, and refuse one that still runs an inlined op."""
    for op in walk.in_order(ops):
        if op in view.inlined:
            raise CheckpointError(f"the edit would run {op.name} ({op.type}) twice. {_FAULT}")
