"""Make gradients that compare values compare one computation of them.

A copy may round differently from its original, as Grappler fuses them differently. The gradient of ``y = max(x)``
looks for ``y`` in ``x``, and finds nothing if only one of the two is a copy.
"""

from __future__ import annotations

from dataclasses import replace

from gradcheckpoint.analysis.keeps import Keeps, compared_value, tests_equality
from gradcheckpoint.analysis.view import View
from gradcheckpoint.ops.facts import COMPARES, Kind
from gradcheckpoint.ops.reasons import Reason
from gradcheckpoint.passes.draft import Draft


def retake_maxima(view: View) -> View:
    """Let the backward pass take each maximum or minimum again, from the computation of ``x`` that it reads."""
    draft, tied = Draft(view), set(view.tied)
    found = [n for n in view.nodes if n.type in COMPARES and n in view.forward and n.outputs[0].is_float]
    backward = (node for node in view.nodes if node not in view.forward and node.kind is not Kind.SHAPE)
    readers = view.graph.readers(backward) if found else {}
    for node in found:
        source, result = view.inputs[node][0], node.outputs[0]
        if result not in readers or all(b in draft.kept or view.why_kept(b) for b in view.behind[source]):
            continue
        if result in draft.kept:
            draft.kept.keep([source], Reason.EXTREME_KEPT)
            continue
        again = draft.add(node.type, "again", view.inputs[node], node, forward=False, op=node.op)
        draft.reroute(readers[result], result, again.outputs[0])
        tied.update(view.behind[source])
    return draft.finish(tied=frozenset(tied))


def keep_compared(view: View) -> View:
    """Keep any two forward values that a hand-written gradient tests for equality."""
    kept = Keeps(view)
    for node in view.nodes:
        if tests_equality(node) and node not in view.forward:
            sources = [compared_value(view, tensor, view.forward.__contains__) for tensor in view.inputs[node]]
            if all(tensor.node in view.forward and not view.uses[tensor.node].constant for tensor in sources):
                kept.keep(sources, Reason.EQUALITY)
    return replace(view, kept=kept)
