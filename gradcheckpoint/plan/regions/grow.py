"""Grow a region from one large tensor, along one of its axes, until the tensors at its edge are small.

An *owned* op runs only in the region's loops, and whoever else reads its result gets that from them. A *borrowed* op,
such as the maker of a mask that every layer reads, is repeated in the loops, and stays for its other readers.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Container
from math import prod

from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Cut, Member, Place
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.plan.regions.terrain import Terrain

_MOST_MEMBERS = 600  # Nothing is recomputed within a piece, so a longer region would gain little.
_DEEPEST_BORROWING = 16
_LEAST_BORROWED = 1 / 256  # of the seed's bytes
_MOST_SMALL = 96  # the small ops that are looked at, beyond the edge


class Growth:
    """The members of one region. A tensor with more than ``least`` elements is *large*, and draws its readers in."""

    def __init__(self, terrain: Terrain, seed: Tensor, axis: int, least: int, taken: Container[Node]) -> None:
        self.terrain, self.seed, self.axis, self._least, self._taken = terrain, seed, axis, least, taken
        self.rows = seed.shape[axis]
        self.members: dict[Node, Member] = {}
        self.owned: dict[Node, None] = {}
        self.hindrance: Why | None = None  # the first op that would have a large tensor made whole
        self._pending: list[Member] = []
        self._prices: dict[Place, tuple[int, list[Member]]] = {}
        if first := self._join(seed, Cut(axis, 1), seed.node, matters=True):
            self._own(first)
            self._settle()

    @property
    def is_too_long(self) -> bool:
        return len(self.members) > _MOST_MEMBERS

    def is_large(self, tensor: Tensor) -> bool:
        return prod(tensor.shape) > self._least

    def is_inner(self, member: Member, slot: int) -> bool:
        """Return whether ``member`` can take an input piece by piece from the op that makes it."""
        tensor = member.site.inputs[slot]
        maker = self.members.get(tensor.node)
        return (
            maker is not None
            and member.cuts_in[slot] is not None
            and maker.cuts_out[tensor.index] == member.cuts_in[slot]
        )

    def with_tails(self) -> Growth:
        """Return a growth that also owns the small ops after the forward members, such as a loss's mask and sum."""
        wider, forward = copy.copy(self), self.terrain.view.forward
        wider.members, wider.owned, wider._prices = dict(self.members), dict(self.owned), {}
        # A metric is no part of the forward pass, but reads nothing else.
        starts = [n for n in self.owned if all(t.node in forward for t, _ in self.members[n].split_inputs())]
        for member in self._small_ops(
            lambda maker, reader: True, [n for n in starts if n in forward or n.kind is not Kind.HEAVY]
        ):
            wider._own(member)
        wider._settle()
        return wider

    def _join(self, tensor: Tensor, cut: Cut, node: Node, matters: bool = False) -> Member | None:
        why = self.terrain.obstacle(node)
        member = None
        if why is None and node not in self._taken and node.device == self.seed.node.device:
            member = self.members.get(node) or self.terrain.cuts.join(tensor, cut, self.rows, node)
        if member is not None and (tensor, cut) in member.places():
            return member
        if matters and self.hindrance is None:
            self.hindrance = why or Why(Reason.NEEDS_WHOLE, (node.name, node.type))
        return None

    def _own(self, member: Member) -> None:
        if member.node not in self.owned:
            self.members[member.node], self.owned[member.node] = member, None
            self._pending.append(member)

    def _settle(self) -> None:
        """Follow the large tensors, and then the small ones that lead from one member to another."""
        forward = self.terrain.view.forward
        while self._pending and not self.is_too_long:
            while self._pending and not self.is_too_long:
                self._spread(self._pending.pop())
            small = self._small_ops(lambda maker, reader: (maker in forward) == (reader in forward), list(self.owned))
            for member in sorted(small, key=lambda member: -self.terrain.position[member.node]):
                readers = (reader for tensor in member.node.outputs for reader in self.terrain.readers(tensor))
                if any(r in self.members and (r in forward) == (member.node in forward) for r in readers):
                    self._own(member)
            for member in list(self.members.values()):
                if any(t.node in self.owned and self.is_inner(member, s) for s, t in enumerate(member.site.inputs)):
                    self._own(member)

    def _spread(self, member: Member) -> None:
        forward = self.terrain.view.forward
        for tensor, cut in member.split_outputs():
            for reader in self.terrain.readers(tensor) if self.is_large(tensor) else ():
                matters = reader.type != "IdentityN" or self.terrain.obstacle(reader) is not None
                if not self.terrain.only_measures(reader) and (joined := self._join(tensor, cut, reader, matters)):
                    self._own(joined)
        for place in member.split_inputs():
            for maker in self._price(place, _DEEPEST_BORROWING)[1]:
                is_large_gradient = maker.node not in forward and any(map(self.is_large, maker.node.outputs))
                if is_large_gradient or self._must_be_owned(maker.node):
                    self._own(maker)
                else:
                    self.members.setdefault(maker.node, maker)

    def _must_be_owned(self, node: Node) -> bool:
        terrain = self.terrain
        return node.kind in (Kind.HEAVY, Kind.NOISE) or terrain.is_tied(node) or not terrain.may_repeat(node)

    def _price(self, place: Place, depth: int) -> tuple[int, list[Member]]:
        """Return the bytes of the largest tensor that must be there whole to get ``place``, and the ops from there."""
        if place[0].node in self.members:
            return 0, []
        if place not in self._prices:
            self._prices[place] = self._find_price(*place, depth)
        return self._prices[place]

    def _find_price(self, tensor: Tensor, cut: Cut, depth: int) -> tuple[int, list[Member]]:
        view, node = self.terrain.view, tensor.node
        is_made = view.behind[tensor] or (view.uses[node].constant and node.kind is not Kind.CONSTANT)
        whole = tensor.nbytes if is_made else 0
        if not depth or whole <= _LEAST_BORROWED * self.seed.nbytes or node in view.graph.ends:
            return whole, []
        maker = self._join(tensor, cut, node)
        if maker is None or self._must_be_owned(node):
            is_worth_owning = maker is not None and self.is_large(tensor) and node.kind is not Kind.STEP
            return (0, [maker]) if maker and is_worth_owning else (whole, [])
        prices = [self._price(place, depth - 1) for place in maker.split_inputs()]
        price = max((nbytes for nbytes, _ in prices), default=0)
        if price >= whole:
            return whole, []
        return price, [*{other.node: other for _, others in prices for other in others}.values(), maker]

    def _small_ops(self, may_follow: Callable[[Node, Node], bool], starts: list[Node]) -> list[Member]:
        """Return the light ops beyond the region's edge that could be split with it."""
        found: dict[Node, Member] = {}
        ends, members = self.terrain.view.graph.ends, [self.members[node] for node in starts]
        for member in members:
            for tensor, cut in member.split_outputs():
                for reader in self.terrain.readers(tensor):
                    if reader in self.members or reader in found or reader in ends or reader.kind is Kind.HEAVY:
                        continue
                    joined = self._join(tensor, cut, reader) if may_follow(member.node, reader) else None
                    if joined and len(found) < _MOST_SMALL + len(starts):
                        found[reader] = joined
                        members.append(joined)
        return list(found.values())
