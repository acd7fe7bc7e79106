"""Find the ops that read a variable's current contents, and the ops that change them.

``ReadVariableOp`` gives a value that later updates leave alone, so a copy can simply reuse it. A reference variable is
updated in place, under every tensor that points into it, and ``ResourceGather`` reads through the handle. A copy of
such a reader has to run before the update.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gradcheckpoint.analysis.keeps import Keeps
from gradcheckpoint.analysis.view import Table, View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.sharing import shared_inputs
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.ops.reasons import Reason, Why

_FORWARD, _BACKWARD = 1, 2


@dataclass(frozen=True)
class Surroundings:
    """What is known of the ops of the ``tf.Graph``, which has more of them than the step needs."""

    writers: Callable[[Any], Sequence[Any]]  # for the op of a variable, the ops that may change it
    descendants: Callable[[Iterable[Any]], set[Any]]
    # For each variable, the ops that give its gradient, if the caller knows them. Later updates come after those.
    gradients: Mapping[Any, Sequence[Any]] | None = None


def with_watches(view: View, around: Surroundings) -> tuple[View, list[Node]]:
    """Return ``view`` with ``watches`` and ``waiters``, and with the readers kept that no ordering makes safe.

    The second result lists the reference variables of which neither an update nor the gradient is known.
    """
    watches = _find_watches(view)
    watchers: dict[Node, list[Node]] = {}
    for node, variables in watches.items():
        for variable in variables:
            watchers.setdefault(variable, []).append(node)
    kept, waiters, unpaired = Keeps(view), Table[Node, Sequence[Any]](()), []
    phases = _Phases(view)
    for variable, nodes in watchers.items():
        why, updates = _updates(view, variable, around, phases)
        if why is None and not updates and view.graph.fetches:
            # A second optimizer or a moving average may yet update it. Hold it or the results, whichever is smaller.
            results = sum(view.nbytes(tensor) for node in nodes for tensor in node.outputs)
            is_smaller = around.gradients is not None and results <= variable.outputs[0].nbytes
            if variable.type == "VarHandleOp" or is_smaller:
                why = Why(Reason.UPDATE_MISSING, (variable.name,))
            else:
                unpaired.append(variable)
        waiters[variable] = updates
        for node in nodes:
            if why:
                kept.setdefault(node, why)
    return replace(view, kept=kept, watches=watches, waiters=waiters), unpaired


def _find_watches(view: View) -> Table[Node, Sequence[Node]]:
    points_into: dict[Tensor, tuple[Node, ...]] = {}
    watches: Table[Node, Sequence[Node]] = Table(())
    for node in view.nodes:
        seen = tuple({variable: None for tensor in view.inputs[node] for variable in points_into.get(tensor, ())})
        shares = seen and any(tensor in points_into for tensor in shared_inputs(node, view.folded))
        for tensor in node.outputs:
            if tensor.dtype == "resource" or tensor.is_reference:
                points_into[tensor] = seen or (node,)
            elif shares:
                points_into[tensor] = seen
        if seen and node in view.forward and node not in view.kept and not view.uses[node].alias:
            watches[node] = seen
    return watches


def _updates(view: View, variable: Node, around: Surroundings, phases: _Phases) -> tuple[Why | None, list[Any]]:
    """Return why no copy may read ``variable``, if that is so, and the ops that have to wait for a copy that does."""
    graph, why, updates = view.graph, None, []
    if graph.closed:  # an update in the caller waits for the reads that TensorFlow traced, and not for copies
        why = Why(Reason.CALLER_UPDATES)
    elif variable.kind is not Kind.VARIABLE or variable.op.graph.building_function:
        why = Why(Reason.UPDATES_UNKNOWN)
    for op in around.writers(variable.op) if why is None else ():
        phase, node = phases.of(op), graph.by_op.get(op)
        if phase & _BACKWARD and not (node and node.members) and op not in graph.inlined:
            updates.append(op)
        elif phase:
            why = Why(Reason.UPDATED_IN_STEP, (variable.name, op.name))
    return why, [*updates, *(around.gradients or {}).get(variable.op, ())]


class _Phases:
    """Tells whether an op follows the forward pass, the backward pass, or neither, as an initializer does."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._known: dict[Any, int] = {}

    @cached_property
    def _inside(self) -> dict[Node, int]:
        view, inside = self._view, dict[Node, int]()
        for node in view.nodes:
            use = view.uses[node]
            own = (_FORWARD if node in view.forward else _BACKWARD) if use.reads or use.makes else 0
            inside[node] = max([own, *(inside[other] for other in view.graph.predecessors[node])])
        return inside

    def of(self, op: Any) -> int:
        by_op, known = self._view.graph.by_op, self._known
        if op in by_op:
            return _FORWARD if by_op[op] in self._view.forward else self._inside.get(by_op[op]) or _FORWARD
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
