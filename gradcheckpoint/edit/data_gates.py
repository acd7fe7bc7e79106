"""Gates for XLA, which ignores control edges, merges each copy with its original, and picks its own order.

A gated input goes through ``where(never, 0, x)``. ``never`` asks whether one element of an earlier result is greater
than infinity. That is false for every value, NaN too, so ``x`` passes bit for bit, but the compiler has to wait for it.

Only *landmarks* are waited for: products and reductions, whose results XLA puts in memory anyway. And only the smallest
input of an op is gated. So elementwise ops are still fused.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

import tensorflow as tf

from gradcheckpoint.analysis.buffers import notable_size
from gradcheckpoint.analysis.view import View
from gradcheckpoint.edit.copier import Made
from gradcheckpoint.ir.graph import Node
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.plan.steps import Step
from gradcheckpoint.tf.barriers import never_true, unless

_FEWEST_ELEMENTS = 64  # a smaller result may be a shape or a bound, which XLA must know when it compiles
_REDUCTIONS = frozenset({"BiasAddGrad", "Max", "Mean", "Min", "Prod", "Sum", "UnsortedSegmentSum"})
# The inputs that XLA takes at run time though they may be integers.
_INTEGER_SLOTS = {"Cast": 0, "GatherV2": 1, "OneHot": 0, "ResourceGather": 1, "UnpackBits": 0}


class DataGates:
    """Is shown the steps of a plan in order, and gates those that XLA would merge or run early."""

    def __init__(self, view: View) -> None:
        self._view, self._notable, self._conditions = view, notable_size(view), view.conditions
        self._never: dict[str, tf.Tensor] = {}  # for each device
        # Asking about a result holds it until the gate. So a landmark is forgotten once a later one follows from it.
        self._unawaited: dict[Step, None] = {}
        self._follows: dict[Step, set[Step]] = {}
        self._burst: set[Step] = set()  # the copies since the last original that are gated, or read a gated copy

    def gated(self, step: Step, inputs: list[tf.Tensor], made: Mapping[Step, Made]) -> list[tf.Tensor]:
        """Return the inputs that the op of ``step`` is to take. ``made`` has the steps before it."""
        node = step.node
        follows = {other for source in step.sources for other in self._follows[source] if other in self._unawaited}
        self._follows[step] = follows
        if step.is_copy and any(source in self._burst for source in step.sources):
            self._burst.add(step)
        elif not step.is_copy and step.use.makes:
            self._burst.clear()
        if not step.use.makes or step.needs & self._conditions:
            return inputs
        if self._is_landmark(node) and (not step.is_copy or step in self._burst):
            for other in follows:
                del self._unawaited[other]
        slot = _smallest_input(self._view, node)
        if slot is not None and self._needs_gate(step, node.inputs[slot].nbytes):
            with tf.name_scope("gate"), tf.device((node.op if node.placed else node.near).device or None):
                never = self._wait(node.device, made)
                if never is not None:
                    inputs = [*inputs[:slot], unless(never, inputs[slot]), *inputs[slot + 1 :]]
                    if step.is_copy:
                        self._burst.add(step)
        if self._is_landmark(node):
            self._unawaited[step] = None
            self._follows[step] = {step}
        return inputs

    def _needs_gate(self, step: Step, input_bytes: int) -> bool:
        node = step.node
        if step.is_copy and step not in self._burst:
            return any(prod(tensor.shape) >= _FEWEST_ELEMENTS for tensor in step.use.makes)
        # Holding these back keeps weight gradients from lagging behind. The gate costs a copy of the input.
        is_next = node.kind is Kind.HEAVY and node not in self._view.forward and bool(self._unawaited)
        return is_next and step.use.makes[0].nbytes >= max(input_bytes, self._notable)

    def _is_landmark(self, node: Node) -> bool:
        if not node.outputs[0].dtype.startswith(("float", "bfloat")):
            return False
        read = max((tensor.nbytes for tensor in self._view.inputs[node] if self._view.behind[tensor]), default=0)
        if node.kind is Kind.HEAVY:
            return max(read, node.outputs[0].nbytes) >= self._notable
        return read >= self._notable and node.type in _REDUCTIONS

    def _wait(self, device: str, made: Mapping[Step, Made]) -> tf.Tensor | None:
        """Return a false scalar that follows every landmark of ``device`` so far."""
        never = self._never.get(device)
        for step in [step for step in self._unawaited if step.node.device == device]:
            del self._unawaited[step]
            found = never_true(made[step].outputs[0])
            never = self._never[device] = found if never is None else never | found
        return never


def _smallest_input(view: View, node: Node) -> int | None:
    slots = [slot for slot, tensor in enumerate(node.inputs) if tensor.is_float or tensor.dtype == "bool"]
    if node.kind is Kind.NOISE:
        slots = [1]  # the seed, or the key
    elif node.type in _INTEGER_SLOTS:
        slots = [_INTEGER_SLOTS[node.type]]
    elif node.type in ("LinSpace", "Range"):
        slots = []
    # A constant is left for XLA to fold, as it does with the exponent of a power.
    slots = [slot for slot in slots if not view.uses[view.inputs[node][slot].node].constant] or slots
    return min(slots, key=lambda slot: node.inputs[slot].nbytes, default=None)
