"""The checks that run around every edit. A failure leaves the graph as it was."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from gradcheckpoint.errors import CheckpointError
from gradcheckpoint.ir.graph import Graph
from gradcheckpoint.ir.lint import lint
from gradcheckpoint.ops.facts import COPYABLE
from gradcheckpoint.plan.order import can_move
from gradcheckpoint.plan.steps import Plan
from gradcheckpoint.tf import walk

_FAULT = "This is a fault in gradcheckpoint, and the graph is unchanged. Listing its output in keep= avoids it."


def verify_plan(plan: Plan) -> None:
    """Refuse a plan that repeats what cannot be repeated, or that makes a target need more than it did."""
    lint(plan.view.graph)
    for step in plan.steps:
        node = step.node
        may_repeat = node.kind in COPYABLE or (step.is_moved and can_move(plan.view, node))
        if step.is_copy and (node.effect or not may_repeat):
            raise CheckpointError(f"the plan would run {node.name} ({node.type}) twice. {_FAULT}")
        if step.is_moved and node in plan.view.graph.ends:
            raise CheckpointError(f"the plan would make {node.name} need a new feed or side effect. {_FAULT}")


def verify_graph(ops: Iterable[tf.Operation], read: Graph) -> None:
    """Raise ``CycleError`` if the edited graph has a cycle, and refuse it if an inlined op would still run."""
    for op in walk.in_order(ops):
        if op in read.inlined:
            raise CheckpointError(f"the edit would run {op.name} ({op.type}) twice. {_FAULT}")
