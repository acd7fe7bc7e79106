"""Find the ops that read a variable's current contents, and the ops that change them.

``ReadVariableOp`` gives a value that later updates leave alone, so a copy can simply reuse it. A reference variable is
updated in place, under every tensor that points into it, and ``ResourceGather`` reads through the handle. A copy of
such a reader has to run before the update.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from gradcheckpoint.graph import walk
from gradcheckpoint.graph.facts import PASSES_ON, SLICES, Kind
from gradcheckpoint.graph.view import Node, Tensor, View

_FORWARD, _BACKWARD = 1, 2


def watch_variables(view: View, gradients: Mapping[tf.Operation, Sequence[tf.Operation]] | None) -> list[Node]:
    """Set ``node.watches`` and ``view.waiters``, and keep the readers that no ordering makes safe.

    ``gradients`` maps variables to the ops that give their gradients, if the caller knows them; updates that are made
    later come after those. Returns the reference variables of which neither an update nor the gradient is known.
    """
    points_into: dict[Tensor, tuple[Node, ...]] = {}
    watchers: dict[Node, list[Node]] = {}
    for node in view.nodes:
        seen = tuple(dict.fromkeys(v for tensor in node.inputs for v in points_into.get(tensor, ())))
        for tensor in node.outputs:
            is_ref = tensor.real is not None and tensor.real.dtype != tensor.real.dtype.base_dtype
            if tensor.dtype == "resource" or is_ref:
                points_into[tensor] = seen or (node,)
            elif seen and _may_share_buffer(node, points_into):
                points_into[tensor] = seen
        if seen and node.forward and node.kept is None and not node.alias:
            node.watches = seen
            for variable in seen:
                watchers.setdefault(variable, []).append(node)

    phases = _Phases(view)
    unpaired = []
    for variable, nodes in watchers.items():
        reason = None
        if view.closed:  # an update in the caller waits for the reads that TensorFlow traced, and not for copies
            reason = "reads a variable that the function's caller may update"
        elif variable.kind is not Kind.VARIABLE or variable.op.graph.building_function:
            reason = "reads a variable whose updates cannot be found"
        updates = []
        for op in _writers(variable.op) if reason is None else ():
            phase = phases.of(op)
            node_of_op = view.by_op.get(op)
            if phase & _BACKWARD and not (node_of_op and node_of_op.members) and op not in view.inlined:
                updates.append(op)
            elif phase:
                reason = f"reads {variable.name}, which {op.name} may change during the step"
        updates += (gradients or {}).get(variable.op, ())
        if reason is None and not updates and view.fetches:
            # A second optimizer or a moving average may yet update it. Hold it or the results, whichever is smaller.
            results = sum(tensor.nbytes for node in nodes for tensor in node.outputs)
            if variable.type == "VarHandleOp" or (gradients is not None and results <= variable.outputs[0].nbytes):
                reason = f"reads {variable.name}, whose update is not in the graph yet"
            else:
                unpaired.append(variable)
        view.waiters[variable] = updates
        for node in nodes:
            node.kept = node.kept or reason
    return unpaired


def _may_share_buffer(node: Node, points_into: dict[Tensor, tuple[Node, ...]]) -> bool:
    """Grappler turns ``v * 1`` and its like into ``v``, so they count with the plain aliases."""
    if node.type in SLICES:
        return True
    if node.kind is Kind.ALIAS:
        return node.inputs[0] in points_into or node.type in ("Merge", "IdentityN")
    if node.kind not in (Kind.ELEMENTWISE, Kind.LIGHT) and node.type != "PlaceholderWithDefault":
        return False
    shared = [tensor for tensor in node.inputs if not tensor.node.constant]
    return len(shared) == 1 and shared[0] in points_into and shared[0].nbytes == node.outputs[0].nbytes


def _writers(variable: tf.Operation) -> list[tf.Operation]:
    """Return the ops anywhere in the graph that may change ``variable``."""
    writers = []
    seen = set()
    stack = list(variable.outputs)
    while stack:
        for op in stack.pop().consumers():
            if op in seen:
                continue
            seen.add(op)
            if op.type not in PASSES_ON and walk.has_effect(op) and _takes_variable(op):
                writers.append(op)
            stack += [t for t in op.outputs if t.dtype == tf.resource or t.dtype != t.dtype.base_dtype]
    return writers


def _takes_variable(op: tf.Operation) -> bool:
    return any(arg.is_ref for arg in op.op_def.input_arg) or any(t.dtype == tf.resource for t in op.inputs)


class _Phases:
    """Tells whether an op follows the forward pass, the backward pass, or neither, as an initializer does."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._known: dict[tf.Operation, int] = {}
        self._inside: dict[Node, int] = {}
        for node in view.nodes:
            own = (_FORWARD if node.forward else _BACKWARD) if node.reads or node.makes else 0
            self._inside[node] = max([own, *(self._inside[other] for other in node.predecessors())])

    def of(self, op: tf.Operation) -> int:
        by_op, known = self._view.by_op, self._known
        if op in by_op:
            return _FORWARD if by_op[op].forward else self._inside.get(by_op[op]) or _FORWARD
        stack = [op]
        entered = set()
        while stack:
            top = stack[-1]
            if top in known or top in by_op:
                stack.pop()
                continue
            earlier = [*(tensor.op for tensor in top.inputs), *top.control_inputs]
            if top in entered:
                known[top] = max(
                    (self._inside.get(by_op[o], 0) if o in by_op else known.get(o, 0) for o in earlier), default=0
                )
            else:
                entered.add(top)
                stack += [other for other in earlier if other not in entered]
        return known[op]
