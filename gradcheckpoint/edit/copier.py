"""Make the ops that a plan adds. Nothing here changes an op that exists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from gradcheckpoint.analysis.view import View
from gradcheckpoint.edit import synthetic
from gradcheckpoint.errors import CycleError
from gradcheckpoint.ir import traversal
from gradcheckpoint.ir.graph import COPY_SUFFIX, Branch, Node, Tensor
from gradcheckpoint.tf import clone, marks, private


class Made(NamedTuple):
    """The op to wait for, and the outputs to read."""

    op: tf.Operation
    outputs: Sequence[tf.Tensor]


class Copier:
    """Makes ops from the view, which is a snapshot: it never walks the graph that it is adding to."""

    def __init__(self, graph: tf.Graph, view: View, most_ops: int) -> None:
        self._graph, self._view = graph, view
        self._remaining = most_ops
        self._originals: dict[Node, Made] = {}
        self._in_branch: list[tuple[tf.Operation, Branch]] = []

    def original(self, node: Node) -> Made:
        """Return the op that is ``node``. If the graph lacks it, it is made, with any ancestors it lacks."""
        if node.placed:
            return Made(node.op, [tensor.real for tensor in node.outputs])
        if node not in self._originals:

            def lacking(other: Node) -> list[Node]:
                earlier = (*(tensor.node for tensor in self.wired_inputs(other)), *self._view.controls[other])
                return [n for n in earlier if not n.placed and n not in self._originals]

            for other in traversal.sort([node], lacking, repr):
                self.make(other, [*map(self.tensor, self.wired_inputs(other))], self.controls(other), False)
        return self._originals[node]

    def wired_inputs(self, node: Node) -> Sequence[Tensor]:
        """Return the inputs that the op of ``node`` takes, without those that only show which memory it holds."""
        return self._view.inputs[node][: len(node.ports) or None]

    def tensor(self, tensor: Tensor) -> tf.Tensor:
        return tensor.real if tensor.node.placed else self.original(tensor.node).outputs[tensor.index]

    def controls(self, node: Node) -> list[tf.Operation]:
        """Return the control inputs that every op made for ``node`` has."""
        controls = self._view.controls[node]
        if node.placed:  # a loop is one node, so the op tells which of its ops is waited for
            inlined = [self.original(other).op for other in controls if not other.placed]
            kept = {other.op for other in controls if other.placed and not other.members}
            loops = {op for other in controls for op in other.members}
            return [op for op in node.op.control_inputs if op in kept or op in loops] + inlined
        waits = []
        for other in controls:
            waits += [t.real.op for t in other.outputs] if other.members else [self.original(other).op]
        return waits

    def make(self, node: Node, inputs: Sequence[tf.Tensor], controls: Sequence[tf.Operation], is_copy: bool) -> Made:
        """Make one op for ``node``: a copy, or the original of a node that the graph lacks."""
        self._remaining -= 1
        if self._remaining < 0:
            raise CycleError(f"copying {node.name} would exceed the planned number of ops, so the copier stopped")
        name = self._name(node) + COPY_SUFFIX * is_copy
        near = node.op if node.placed else node.near
        if node.op is None:
            with self._graph.name_scope(name), self._graph.device(near.device):
                with self._graph.control_dependencies(controls):
                    made = Made(*synthetic.build(node, inputs))
        else:
            made = self._clone(node, name, inputs, controls, is_copy)
        if node.branch is not None:
            self._in_branch.append((made.op, node.branch))
        elif not node.placed:
            private.join_context(made.op, private.context_of(near))
        if not is_copy:
            self._originals[node] = made
        return made

    def _name(self, node: Node) -> str:
        """A call may still be fetched. Grappler then inlines it too, and aborts if a name that it wants is taken."""
        return node.name if node.op is None or node.op.graph is self._graph else f"{node.name}/inlined"

    def _clone(
        self, node: Node, name: str, inputs: Sequence[tf.Tensor], controls: Sequence[tf.Operation], is_copy: bool
    ) -> Made:
        model = node.op
        if is_copy:
            attributes = {marks.COPY_OF: clone.mark(self._name(node))}
        else:
            scope = self._view.scopes[node]
            attributes = {} if scope is None else {marks.SCOPE: clone.mark(scope)}
        device = "" if model.graph is self._graph else node.near.device
        op = clone.clone(model, name, inputs, controls, graph=self._graph, fallback_device=device, **attributes)
        return Made(op, op.outputs)

    def join_branches(self) -> None:
        """Give the ops of inlined conds the contexts that ``tf.gradients`` needs to differentiate them again."""
        contexts: dict[Branch | None, Any] = {None: None}
        while self._in_branch:
            op, innermost = self._in_branch.pop()
            path = []
            branch: Branch | None = innermost
            while branch not in contexts and branch is not None:
                path.append(branch)
                branch = branch.outer
            for branch in reversed(path):
                predicate, pivot = self.tensor(branch.predicate), self.tensor(branch.pivot)
                contexts[branch] = private.cond_context(predicate, pivot, branch.taken, contexts[branch.outer])
            private.join_context(op, contexts[innermost])
