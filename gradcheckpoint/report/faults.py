"""The faults that ``gradcheckpoint check`` looks for in a graph's structure. Each finder returns one line a fault."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import tensorflow as tf

from gradcheckpoint.analysis.scoped import scope_label
from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Tensor
from gradcheckpoint.ops.facts import SWITCHES, Kind, kind_of
from gradcheckpoint.plan.timeline import Timeline
from gradcheckpoint.report.profile import is_held
from gradcheckpoint.report.reasons import in_words
from gradcheckpoint.sizes import format_bytes
from gradcheckpoint.tf import marks, private, private_files

# A cond switches a tensor once on its own predicate, and each gradient that is taken through it does so again.
_LONG_CHAIN = 3
_MANY_TWINS = 16

_STOPS = frozenset({"StopGradient", "ZerosLike", "OnesLike"})
_FLAT = frozenset({"Ceil", "Floor", "Rint", "Round"})  # their gradient functions return None


def repeated_switches(ops: Sequence[tf.Operation]) -> list[str]:
    """Find what a copier leaves when it runs inside a cond: Switch after Switch on one predicate."""
    first: dict[tf.Operation, tf.Operation] = {}
    depth: dict[tf.Operation, int] = {}
    families: dict[tuple[str, str], list[tf.Operation]] = {}
    for op in ops:
        if op.type in SWITCHES and op.inputs[0] is not op.inputs[1]:  # each cond switches the flag itself
            source, predicate = op.inputs[0].op, op.inputs[1]
            continues = source in first and source.inputs[1] is predicate
            first[op], depth[op] = (first[source], depth[source] + 1) if continues else (op, 1)
            families.setdefault((first[op].inputs[0].name, predicate.name), []).append(op)
    return [
        f"{len(family)} Switch ops pass {source} through the one predicate {predicate}, from {family[0].name} to "
        f"{family[-1].name}. Something copied ops while the cond was open; copy them outside it"
        for (source, predicate), family in families.items()
        if len(family) >= _MANY_TWINS or max(depth[op] for op in family) >= _LONG_CHAIN
    ]


def missing_gradients(
    losses: Sequence[tf.Tensor], trainable: Collection[str] | None, step: Collection[tf.Operation]
) -> list[str]:
    """Find the ops with no gradient that cut a variable off from the loss. ``step`` is all that the targets need.

    A gradient function that the user's code registered is not in the file. So an op counts only if the step does not
    update the variable and has no ops that are named as that op's gradient.
    """
    graph = losses[0].graph
    differentiated = {op.name.rpartition("_grad/")[0].partition("/")[2] for op in graph.get_operations()}

    def is_cut(op: tf.Operation) -> bool:
        return op.name not in differentiated and _lacks_gradient(op)

    reached, cuts = _trace([loss.op for loss in losses], is_cut)
    updated = {t.op for op in step if "Apply" in op.type or op.type.startswith("Assign") for t in op.inputs[:1]}
    faults = []
    explained: set[tf.Operation] = set()
    for cut in cuts:
        behind, _ = _trace([t.op for t in cut.inputs if _carries_gradient(t)], lambda op: op in explained)
        explained.update(behind)
        # tf.gradients raises at an op with no gradient function, even if another way leads to the variable.
        lost = [
            op
            for op in behind
            if kind_of(op.type) is Kind.VARIABLE and op not in updated and (op not in reached or _is_unregistered(cut))
            if trainable is None or op.outputs[0].name in trainable
        ]
        if lost:
            more = f" and {len(lost) - 1} more variables" if len(lost) > 1 else ""
            faults.append(
                f"{marks.describe(cut)} has no gradient, and lies between the loss and {lost[0].name}{more}. Give it "
                "one with tf.custom_gradient, or wrap it in tf.stop_gradient if that is meant"
            )
    return faults


def _trace(
    roots: list[tf.Operation], is_cut: Callable[[tf.Operation], bool]
) -> tuple[dict[tf.Operation, None], list[tf.Operation]]:
    """Follow the gradient back from ``roots``. Return the ops that it reaches, and those at which it is cut."""
    reached: dict[tf.Operation, None] = {}
    cuts = []
    stack = list(roots)
    while stack:
        op = stack.pop()
        if op in reached:
            continue
        reached[op] = None
        # A custom gradient replaces those of the ops that it wraps, and the file does not say where they begin.
        if op.type in _STOPS or (op.type == "IdentityN" and _is_overridden(op)):
            continue
        sources = [tensor.op for tensor in op.inputs if _carries_gradient(tensor)]
        if sources and is_cut(op):
            cuts.append(op)
        else:
            stack += sources
    return reached, cuts


def _carries_gradient(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype in (tf.resource, tf.variant)


def _is_overridden(op: tf.Operation) -> bool:
    return private.text_attr(op, "_gradient_op_type") is not None


def _is_unregistered(op: tf.Operation) -> bool:
    try:
        private.gradient_function(op)
    except LookupError:
        return True
    return False


def _lacks_gradient(op: tf.Operation) -> bool:
    if _is_overridden(op) or op.type.endswith("PartitionedCall") or private_files.op_def(op.type) is None:
        return False  # a call is differentiated through its function
    return op.type in _FLAT or _is_unregistered(op) or private.gradient_function(op) is None


def useless_scopes(
    view: View, before: Timeline, after: Timeline, originals: Mapping[str, str], notable: int
) -> list[str]:
    """Find the scopes on the gradient's path whose copies free no more than they hold.

    One that makes only tensors below ``notable`` bytes, such as the noise on a bias, has nothing to save.
    """
    made: dict[str, list[Tensor]] = {}
    for node in view.nodes:
        if node in view.forward and (scope := view.scopes[node]):
            made.setdefault(scope, []).extend(view.uses[node].makes)
    copied_before = set(originals.values())
    freed: Counter[str] = Counter()
    pinned: dict[str, set[Tensor]] = {scope: set() for scope in made}
    for buffer, (original, *copies) in after.values.items():
        if (copies and not is_held(after.view, original)) or buffer.node.name in copied_before:
            freed[view.scopes[buffer.node] or ""] += view.nbytes(buffer)
        was_held = buffer not in before.values or is_held(before.view, before.values[buffer][0])
        for run in () if was_held else original.readers:
            if run.is_copy and (scope := view.scopes[run.node]) in pinned:
                pinned[scope].add(buffer)
    faults = []
    for scope, buffers in made.items():
        held = sum(view.nbytes(buffer) for buffer in pinned[scope])
        largest = max(buffers, key=view.nbytes, default=None)
        if freed[scope] > held or (largest is not None and max(view.nbytes(largest), held) < notable):
            continue
        if largest is None:
            cause = "it makes no tensor that takes memory"
        elif freed[scope]:
            cause = f"it frees {format_bytes(freed[scope])}, but has to hold {format_bytes(held)} of inputs for that"
        else:
            why = view.why_kept(largest)
            reason = in_words(why) if why else "a checkpoint, or not read by the backward pass"
            cause = f"none of its tensors is recomputed. The largest is {largest.name}: {reason}"
        faults.append(f"scope {scope_label(scope)} saves nothing: {cause}")
    return faults
