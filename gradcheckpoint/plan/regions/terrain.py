"""What the search for regions asks of one schedule, time and again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from gradcheckpoint.analysis.cuts import Cuts
from gradcheckpoint.analysis.keeps import as_op
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Site
from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.ops.facts import PURE, SIZED_BY_DATA, STAND_INS, Kind
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.plan.timeline import Schedule

_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
_FORMULA = (Kind.ALIAS, Kind.ELEMENTWISE, Kind.STEP)


class Terrain:
    """The edges of a schedule in both directions, and the rules on which of its nodes may join a region."""

    def __init__(self, schedule: Schedule) -> None:
        self.view = view = schedule.view
        self.cuts = Cuts(view)
        self.position = {node: number for number, node in enumerate(schedule.order)}
        self._readers = view.graph.readers(schedule.order)
        self._waiters: dict[Node, list[Node]] = {}
        for node in schedule.order:
            for other in view.controls[node]:
                self._waiters.setdefault(other, []).append(node)

    def readers(self, tensor: Tensor) -> Sequence[Node]:
        return self._readers.get(tensor, ())

    def waiters(self, node: Node) -> Sequence[Node]:
        return self._waiters.get(node, ())

    def successors(self, node: Node) -> list[Node]:
        return [*(reader for tensor in node.outputs for reader in self.readers(tensor)), *self.waiters(node)]

    def only_measures(self, node: Node) -> bool:
        """Return whether ``node`` reads only shapes, and may be replaced by a node that works them out."""
        view = self.view
        is_private = node not in view.graph.ends and view.kept.keys().isdisjoint(node.outputs)
        return node.kind is Kind.SHAPE and is_private and not view.needs[node] & view.conditions

    def is_small_constant(self, tensor: Tensor) -> bool:
        return tensor.node.kind is Kind.CONSTANT and not tensor.shape and tensor not in self.view.kept

    def obstacle(self, node: Node) -> Why | None:
        """Return why ``node`` may join no region, whatever the axis."""
        view = self.view
        if view.needs[node] & view.conditions or node.branch is not None:
            return Why(Reason.IN_BRANCH, (node.name,))
        if node.type in ("Pieces", "PackBits", "UnpackBits"):  # The search has chosen these over a split.
            return Why(Reason.NO_LOWER)
        for why in (view.kept.get(node), *map(view.kept.get, node.outputs)):
            if why and why.reason not in (Reason.CHOICE, Reason.FETCHED):
                return Why(Reason.HELD_WHOLE, (node.name,), why)
        site = self.cuts.site(node)
        if site is None or (view.machine.compiles and self._is_sized_by_data and not node.outputs[0].static):
            return Why(Reason.NO_AXIS_RULE, (node.name, node.type))
        if node.kind is Kind.NOISE and view.machine.compiles:  # XLA lays its numbers out in another order.
            return Why(Reason.NO_AXIS_RULE, (node.name, node.type))
        if site.axes.keeps_dims and any(other.type != "Reshape" for other in self.readers(node.outputs[0])):
            return Why(Reason.NO_AXIS_RULE, (node.name, node.type))
        if node.type == "IdentityN" and not self._ends_a_formula(node):
            return Why(Reason.NO_AXIS_RULE, (node.name, node.type))
        if node in view.graph.ends and not _can_stand_in(site):
            return Why(Reason.TARGET, (node.name,))
        return None

    def _ends_a_formula(self, node: Node) -> bool:
        """Return whether an ``IdentityN`` hands on one result, which is an elementwise function of its other inputs."""
        inputs = self.view.inputs
        result, *arguments = inputs[node]
        sources = reach([result], lambda t: inputs[t.node] if t not in arguments and t.node.kind in _FORMULA else ())
        is_formula = all(tensor in sources or self.is_small_constant(tensor) for tensor in arguments)
        return is_formula and not any(map(self.readers, node.outputs[1:]))

    def may_repeat(self, node: Node) -> bool:
        """Return whether several loops may each compute ``node``."""
        if node in self.view.forward:
            return node not in self.view.kept
        return node.kind in PURE and not (as_op(node).jumps and node.inputs[0].is_float)

    def is_tied(self, node: Node) -> bool:
        return not self.view.tied.isdisjoint(node.outputs)

    def waits_of(self, node: Node) -> list[Node]:
        """Return what a loop that runs ``node`` must wait for.

        Gradient code ties its ops together by control edges. Those order nothing that a loop could get wrong, unless
        the op that is waited for reads a reference variable.
        """
        view = self.view

        def is_group(other: Node) -> bool:
            return other.type == "NoOp" and other not in view.forward

        found = reach(view.controls[node], lambda other: view.controls[other] if is_group(other) else ())
        return [other for other in found if not (is_group(other) or self._orders_nothing(other))]

    def _orders_nothing(self, node: Node) -> bool:
        is_pure = (node.kind in PURE or node.kind is Kind.CONSTANT) and node not in self.view.forward
        return is_pure and self._references.keys().isdisjoint(self.view.inputs[node])

    @cached_property
    def _references(self) -> dict[Tensor, Tensor]:
        return self.view.references()

    @cached_property
    def _is_sized_by_data(self) -> bool:
        """XLA pads such a tensor, and cannot take the size of a piece from its shape."""
        return any(node.type in SIZED_BY_DATA and not self.view.uses[node].constant for node in self.view.nodes)

    @cached_property
    def effects(self) -> int:
        """The bits of ``needs`` that stand for side effects. A node's own bit is the highest that it has."""
        return self._own_bits([node for node in self.view.nodes if node.effect])

    @cached_property
    def harmless(self) -> int:
        """The bits of ``needs`` that an op may gain. A finished function runs all its checks in any case."""
        view = self.view
        return self._own_bits(
            [node for node in view.nodes if node.effect and node.type in _CHECKS and view.graph.closed]
        )

    def _own_bits(self, nodes: Sequence[Node]) -> int:
        return sum({1 << self.view.needs[node].bit_length() >> 1 for node in nodes})


def _can_stand_in(site: Site) -> bool:
    """Return whether the op can be given small inputs from which it makes any result, exactly."""
    node, labels = site.node, [set(own) for own in site.axes.inputs if own is not None]
    if node.type not in STAND_INS or site.axes.keeps_dims:
        return False
    if node.kind is not Kind.HEAVY:
        return True
    # A product may conjugate a complex input, or widen its inputs' type.
    dtypes = {tensor.dtype for tensor in site.dims}
    is_real = len(dtypes) == 1 and "float" in dtypes.pop()
    return is_real and len(labels) == 2 and bool(labels[0] & labels[1] - {*site.axes.outputs[0]})
