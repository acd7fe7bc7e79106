"""Show ``If``, ``Case`` and calls in the graph as the ops of their bodies.

TensorFlow lowers a functional conditional to Switch and Merge when it runs it. Doing so first lets one planner and one
copier serve both kinds of cond, and reach scopes inside a branch. These ops are made only if a plan is applied.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from gradcheckpoint.ir.build import fill, spec, synthetic
from gradcheckpoint.ir.graph import Branch, Node, Tensor
from gradcheckpoint.ir.loops import unwrapped
from gradcheckpoint.machine.model import Machine
from gradcheckpoint.ops.facts import CALLS, WHILES, kind_of
from gradcheckpoint.tf import marks, private_tape, walk
from gradcheckpoint.tf.functions import Body, Functions


@dataclass(frozen=True)
class _Place:
    """A branch, or the level of the inlined op itself, and the tensors that were passed into it."""

    caller: Node
    branch: Branch | None = None
    outer: _Place | None = None
    passed: dict[Tensor, Tensor] = field(default_factory=dict)


class Inliner:
    """Adds the nodes of a function's body in place of the op that calls it."""

    def __init__(
        self,
        nodes: list[Node],
        add: Callable[[Node], tuple[Sequence[Tensor], Node]],
        passed_on: Callable[[Tensor, Tensor], None],
        machine: Machine,
    ) -> None:
        """``add`` completes a node that has an op. ``passed_on`` is told of a tensor that is another's value."""
        self._passed_on = passed_on
        self._nodes = nodes
        self._add = add
        self.functions = Functions(machine.has_gpu)
        self._is_compiled = machine.compiles
        self._is_under_tape: bool | None = None
        self._tests: dict[tuple[Tensor, int], Tensor] = {}
        # Once an If has a gradient, it hands its intermediates out wrapped in optionals.
        self._wrapped: dict[
            tuple[Tensor, Tensor, int], Tensor
        ] = {}  # by the merged optional, the selector and the side

    def is_opaque(self, op: tf.Operation) -> bool:
        """Return whether ``op`` has to stay one op."""
        # The first op asked about is in the graph itself, and the ops of bodies share its fate.
        if self._is_under_tape is None:
            self._is_under_tape = op.graph.building_function and private_tape.any_tape_records()
        if self._is_compiled:  # XLA inlines calls, but it has no Switch and Merge
            return op.type not in CALLS or self.functions.bodies(op)[0].opaque
        if op.type not in CALLS and self._is_under_tape:
            return True  # TensorFlow cannot take the gradient of a function that holds them
        return self.functions.must_stay(op)

    def inline(self, caller: Node) -> tuple[Sequence[Tensor], Node]:
        """Add the nodes that do what ``caller`` does. Return its outputs, and a node that runs after them all."""
        bodies = self.functions.bodies(caller.op)
        place = _Place(caller, caller.branch)
        if caller.type in CALLS:
            return self._run(bodies[0], caller.inputs, place, "")
        selector, arguments = caller.inputs[0], caller.inputs[1:]
        results, places = [], []
        for index, body in enumerate(bodies):
            inside = place
            if index < len(bodies) - 1:  # the last branch of a Case also takes every index out of range
                test = selector if caller.type.endswith("If") else self._test(caller, selector, index)
                places.append(place)
                inside, place = self._fork(place, test)
            outputs, end = self._run(body, arguments, inside, f"branch_{index}/", (unwrapped(selector), index))
            flag = inside.branch.pivot if inside.branch else selector
            results.append([*outputs, self._pass_on("end", flag, inside, [end])])
        merged = results[-1]
        for taken, place in zip(results[-2::-1], places[::-1]):
            merged = [self._merge(place, other, tensor) for other, tensor in zip(merged, taken)]
        for index, outputs in enumerate(results):
            for result, tensor in zip(merged, outputs):
                self._wrapped[result, unwrapped(selector), index] = tensor
        return merged[:-1], merged[-1].node

    def _run(
        self, body: Body, arguments: Sequence[Tensor], place: _Place, prefix: str, side: Any = None
    ) -> tuple[Sequence[Tensor], Node]:
        caller = place.caller
        given = {tensor.op: argument for tensor, argument in zip(body.graph.inputs, arguments)}
        made: dict[tf.Operation, tuple[Sequence[Tensor], Node]] = {}
        # An op without inputs must die with its branch, even if it lies in a call that the branch makes.
        start = [*(() if place.outer else caller.controls), *([place.branch.pivot.node] if place.branch else ())]

        def value(tensor: tf.Tensor) -> Tensor:
            op = tensor.op
            return self._pass(place, given[op]) if op in given else made[op][0][tensor.value_index]

        for op in body.ops:
            if op in given:
                continue
            if op.type == "OptionalGetValue" and side and op.inputs[0].op in given:
                content = self._content(given[op.inputs[0].op], side, place)
                if content is not None:
                    made[op] = [content], content.node
                    continue
            inputs = [value(tensor) for tensor in op.inputs]
            controls = [value(c.outputs[0]).node if c in given else made[c][1] for c in walk.controls(op)]
            # A control edge from a Switch does not tell the branches apart, so the pivot is added too.
            if not inputs or (not place.outer and any(tensor.op in given for tensor in op.inputs)):
                controls += start
            near = caller.op if caller.placed else caller.near
            if op.type in WHILES and controls and not near.graph.building_function:
                # A later gradient adds inputs to the loop, and a session refuses those after control inputs.
                inputs, controls = [self._pass_on("input", tensor, place, controls) for tensor in inputs], []
            mark = marks.read(op, marks.SCOPE)
            node = Node(f"{caller.name}/{prefix}{op.name}", op.type, kind_of(op.type), (*inputs,), (*controls,), op=op)
            mark = caller.mark if mark is None else mark and f"{mark}@{caller.name}"
            made[op] = self._add(fill(node, near=near, device=caller.device, branch=place.branch, mark=mark))
        outputs = [value(tensor) for tensor in body.graph.outputs]
        effects = [made[op][1] for op in body.graph.control_outputs]
        if effects:
            outputs = [self._pass_on("result", t, place, effects) for t in outputs]
        ends = [*start, *effects, *(tensor.node for tensor in outputs if tensor.dtype != "variant")]
        return outputs, self._node("NoOp", "done", [], place, [], ends)

    def _content(self, optional: Tensor, side: tuple[Tensor, int], place: _Place) -> Tensor | None:
        """Return what an inlined cond put in ``optional`` on this side. It waits for what the optional did."""
        waits: list[Node] = []

        def before_identities(tensor: Tensor) -> Tensor:
            while tensor.node.type == "Identity":
                waits.extend(tensor.node.controls)
                tensor = tensor.node.inputs[0]
            return tensor

        wrapped = self._wrapped.get((before_identities(optional), *side))
        wrapper = None if wrapped is None else before_identities(wrapped).node
        if wrapper is None or wrapper.type != "OptionalFromValue" or len(wrapper.inputs) != 1:
            return None
        if not waits:
            return wrapper.inputs[0]
        return self._pass_on("content", wrapper.inputs[0], place, list(dict.fromkeys(waits)))

    def _pass_on(self, suffix: str, tensor: Tensor, place: _Place, controls: Sequence[Node]) -> Tensor:
        result = self._node("Identity", suffix, [tensor], place, [tensor], controls).outputs[0]
        self._passed_on(tensor, result)
        return result

    def _test(self, caller: Node, selector: Tensor, index: int) -> Tensor:
        """Return ``selector == index``. A Case and its gradient get one tensor, so their branches are seen to agree."""
        if (selector, index) not in self._tests:
            source = selector if index == 0 else self._tests[selector, index - 1].node.inputs[0]
            place = _Place(replace(caller, controls=()), caller.branch)
            if index:
                source = self._node("Decrement", "index", [source], place, [selector]).outputs[0]
            test = self._node("IsZero", "test", [source], place, [spec(caller, "bool", 1, ())])
            self._tests[selector, index] = test.outputs[0]
        return self._tests[selector, index]

    def _fork(self, place: _Place, test: Tensor) -> tuple[_Place, _Place]:
        test = self._pass(place, test)
        switch = self._node("Switch", "Switch", [test, test], place, [test, test], place.caller.controls)
        sides = []
        for taken in (True, False):
            pivot = self._node("Identity", "pivot", [switch.outputs[taken]], place, [test]).outputs[0]
            fill(pivot.node, branch=Branch(test, pivot, taken, place.branch))
            sides.append(_Place(place.caller, pivot.node.branch, place))
        return sides[0], sides[1]

    def _pass(self, place: _Place, tensor: Tensor) -> Tensor:
        """Return ``tensor`` as it is seen in ``place``, behind one Switch for each branch on the way."""
        path = []
        while place.outer and tensor not in place.passed:
            path.append(place)
            place = place.outer
        seen = place.passed.get(tensor, tensor)
        for step in reversed(path):
            assert step.branch is not None
            inputs = [seen, step.branch.predicate]
            switch = self._node("Switch", "Switch", inputs, step, [seen, seen], step.caller.controls)
            self._passed_on(seen, switch.outputs[step.branch.taken])
            seen = switch.outputs[step.branch.taken]
            # Grappler makes 2 * x of x + x. If x comes straight from a Switch, it ties the 2 to the false side.
            if step.branch.taken and seen.dtype not in ("bool", "resource", "variant"):
                seen = self._pass_on("taken", seen, step, ())
            step.passed[tensor] = seen
        return seen

    def _merge(self, place: _Place, if_false: Tensor, if_true: Tensor) -> Tensor:
        larger = max(if_false, if_true, key=lambda tensor: tensor.nbytes)
        merge = self._node("Merge", "Merge", [if_false, if_true], place, [larger, spec(place.caller, "int32", 4, ())])
        one, other, known = if_false.known_shape, if_true.known_shape, None
        if one is not None and other is not None and len(one) == len(other):
            known = tuple(size if size == others else None for size, others in zip(one, other))
        return fill(merge.outputs[0], static=known is not None and None not in known, partial=known)

    def _node(
        self,
        type_: str,
        suffix: str,
        inputs: list[Tensor],
        place: _Place,
        like: list[Tensor],
        controls: Sequence[Node] = (),
    ) -> Node:
        node = synthetic(type_, suffix, inputs, place.caller, like, branch=place.branch, controls=tuple(controls))
        self._nodes.append(node)
        return node
