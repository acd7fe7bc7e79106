"""Where the rows of a region lie in each tensor of one loop, at the sizes of the step that runs.

The plan has matched axes by their planned sizes. A step may have others: an axis may be empty, or be 1 on one side of
a broadcast. So the loop checks all that the plan has assumed. If that fails, it takes the whole as its only row, and
each op then does just what it did in the plain graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from gradcheckpoint.edit.pieces.arithmetic import either, is_int, minimum, minus, product, quotient, times, vector
from gradcheckpoint.edit.pieces.sizes import Shapes
from gradcheckpoint.ir.pieces import Cut, Member, Pieces, Place, Selection, Touching
from gradcheckpoint.ops.axes import Dim
from gradcheckpoint.ops.facts import Kind


class Blocks(NamedTuple):
    """A tensor, seen as ``before`` blocks that each have all rows, with ``after`` elements in a row."""

    before: Dim
    after: Dim


class Layout:
    """The sizes that one loop needs. All are made ahead of the loop, within a ``Host``, so that equal ones are one."""

    def __init__(self, pieces: Pieces, inputs: Sequence[tf.Tensor]) -> None:
        sweep = pieces.sweep
        known = {tensor: dims for member in sweep.members for tensor, dims in member.site.dims.items()}
        self.shapes = Shapes(known, pieces.shapes, inputs)
        self._equal: dict[tuple[int, int], tuple[Dim, Dim]] = {}
        rows, self._outer = self.size(sweep.anchors[0]), dict.fromkeys(sweep.anchors, 1)
        for anchor in sweep.anchors:
            self._require(self.size(anchor), rows)
        self._rows: dict[Selection | None, Dim] = {None: rows}
        self.pickers: dict[Selection, tuple[Member, Place]] = {}  # each with the place from which it picks
        touching = Touching(sweep.members)
        for place in touching.reached_from(sweep.anchors):
            for member in touching[place]:
                if sides := member.sides():
                    self._follow_selection(member, *sides)
                else:
                    self._follow(member, place)
        self._holds = self._check()
        self._rows = {selection: self._either(count, 1) for selection, count in self._rows.items()}
        self.rows = self._rows[None]
        self._units = {place: quotient(self.size(place), self.rows_at(place[1])) for place in touching}
        ends = {*sweep.results, *sweep.reads}
        self.blocks = {p: self._blocks(p) for p in touching if p[0] in ends or p[0].node.kind is Kind.NOISE}
        self._inner = {
            place: self._either(quotient(self._units[place], self._outer[place]), self._units[place])
            for member in sweep.members
            if member.label in member.site.axes.indexed or member.node.type == "MatrixBandPart"
            for place in member.places()
        }

    def size(self, place: Place) -> Dim:
        return self.shapes[place[0]][place[1].axis]

    def rows_at(self, cut: Cut) -> Dim:
        """Return the number of the region's rows, or of those that are picked if ``cut`` is one of these."""
        return self._rows[cut.selection]

    def unit(self, place: Place) -> Dim:
        """Return how much of the axis at ``place`` belongs to one row."""
        return self._units[place]

    def inner(self, place: Place) -> Dim:
        """Return how many neighbouring positions on the axis at ``place`` belong to one row."""
        return self._inner[place]

    def _before(self, place: Place, outer: Dim = 1) -> Dim:
        return product([*self.shapes[place[0]][: place[1].axis], outer])

    def _follow(self, member: Member, known: Place) -> None:
        """Carry what is known at one place of ``member`` to its others, and note what must hold for that."""
        site, outer, rows = member.site, self._outer[known], self.rows_at(known[1])
        for place in member.places():
            if site.axes.is_reshape and place != known:
                blocks = self._before(known, outer)
                if place not in self._outer:
                    before = self._before(place)
                    self._outer[place] = 1 if before is blocks else quotient(blocks, before)
                self._require(self._before(place, self._outer[place]), blocks)
                self._require(_rest(self.size(place), product([self._outer[place], rows])), 0)
            else:
                self._require(self._outer.setdefault(place, outer), outer)
                self._require(self.size(place), self.size(known))
        for tensor, labels, cut in zip(site.inputs, site.axes.inputs, member.cuts_in):
            if cut is None and labels and member.label in labels:
                self._require(self.shapes[tensor][labels.index(member.label)], 1)
        if site.axes.keeps_dims and member.cuts_out[0] is None:
            self._require(self.shapes[site.node.outputs[0]][known[1].axis], 1)
        elif site.axes.keeps_dims and known[1].selection:  # It would sum over a single row, and so over an empty piece.
            self._require(minimum(rows, 2), 2)

    def _follow_selection(self, member: Member, whole: Place, picked: Place) -> None:
        """All ops that pick the same rows, or put them back, must see the same axis."""
        selection = picked[1].selection
        assert selection is not None
        _, first = self.pickers.setdefault(selection, (member, whole))
        self._require(self._outer.setdefault(whole, self._outer[first]), self._outer[first])
        self._require(self.size(whole), self.size(first))
        self._require(self._outer.setdefault(picked, 1), 1)
        listed = self.shapes[member.indices][0]
        self._require(self.size(picked), self._rows.setdefault(selection, listed))

    def _require(self, one: Dim, other: Dim) -> None:
        if one is not other and not (is_int(one) and is_int(other, one)):
            self._equal[id(one), id(other)] = one, other

    def _check(self) -> tf.Tensor | None:
        """Return whether the plan's layout holds in a step, or None if it always does."""
        varying = {id(dim): dim for dims in self.shapes.values() for dim in dims if not is_int(dim)}
        if not varying and not self._equal:
            return None
        pairs = [*self._equal.values(), (tf.reduce_min(vector([1, *varying.values()])), 1)]
        ones, others = (vector([pair[side] for pair in pairs]) for side in (0, 1))
        return tf.reduce_all(tf.equal(ones, others))

    def _either(self, planned: Dim, otherwise: Dim) -> Dim:
        return planned if self._holds is None else either(self._holds, planned, otherwise)

    def _blocks(self, place: Place) -> Blocks:
        count = product(self.shapes[place[0]])
        before = self._before(place, self._outer[place])
        if self._holds is not None:
            before = self._either(before, minimum(count, 1))
        return Blocks(before, quotient(count, product([before, self.rows_at(place[1])])))


def _rest(whole: Dim, part: Dim) -> Dim:
    return 0 if whole is part else minus(whole, times(quotient(whole, part), part))
