"""Run the members of a loop on some of the rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit.pieces import draws
from gradcheckpoint.edit.pieces.arithmetic import (
    Host,
    is_int,
    maximum,
    minus,
    numbers,
    over,
    plus,
    product,
    scalar,
    times,
    vector,
)
from gradcheckpoint.edit.pieces.layout import Layout
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Cut, Member, Place, Selection
from gradcheckpoint.ops.axes import Dim
from gradcheckpoint.ops.facts import Kind
from gradcheckpoint.tf import clone, pins, private, private_backward

Synthesize = Callable[[Node, Sequence[tf.Tensor]], tf.Tensor]  # builds a node that has no op to copy


def _without_gradient(node: Node, result: tf.Tensor) -> list[tf.Tensor]:
    message = f"{node.name} has a custom gradient and runs in pieces. Take all gradients first, or pass chunk=False"
    return [tf.raw_ops.PreventGradient(input=result, message=message)]


class Whole:
    """Makes the members' ops in the default graph, on all rows."""

    def __init__(self, layout: Layout, given: Mapping[Tensor, tf.Tensor], synthesize: Synthesize, host: Host) -> None:
        self._layout, self._given, self._synthesize, self._host = layout, given, synthesize, host
        self.made: dict[Tensor, tf.Tensor] = {}

    def run(self, members: Iterable[Member]) -> None:
        for member in members:
            inputs = [self._input(member, slot) for slot in range(len(member.site.inputs))]
            for tensor, cut, result in zip(member.node.outputs, member.cuts_out, self._apply(member, inputs)):
                result.set_shape([dim if is_int(dim) else None for dim in self._dims(tensor, cut)])
                self.made[tensor] = result

    def _dims(self, tensor: Tensor, cut: Cut | None) -> Sequence[Dim]:
        return self._layout.shapes[tensor]

    def _input(self, member: Member, slot: int) -> tf.Tensor:
        site, tensor = member.site, member.site.inputs[slot]
        if slot == site.axes.shape_slot:
            return self._operand(self._dims(site.node.outputs[0], member.cuts_out[0]), tensor.dtype)
        if slot in site.fixed:
            return tf.constant(site.fixed[slot], tensor.dtype)
        if tensor not in self._given and tensor not in self.made:
            self.made[tensor] = self._op(tensor.node, [])[0]  # a scalar constant
        return self._read(member, slot)

    def _read(self, member: Member, slot: int) -> tf.Tensor:
        tensor = member.site.inputs[slot]
        return self.made[tensor] if tensor in self.made else self._given[tensor]

    def _operand(self, dims: Sequence[Dim], dtype: str) -> tf.Tensor:
        with self._host():
            return tf.constant(dims, dtype) if all(map(is_int, dims)) else tf.cast(vector(dims), dtype)

    def _apply(self, member: Member, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        if member.node.type == "EnsureShape":  # it has the shape of the whole
            return [tf.identity(inputs[0])]
        if member.node.type == "AccumulateNV2":  # so has this op, and it cannot run in a loop
            return [tf.add_n(inputs)]
        if member.node.type == "IdentityN":
            return self._with_custom_gradient(member.node, inputs[0])
        if member.site.axes.keeps_dims:
            return self._op(member.node, inputs, keep_dims=private.AttrValue(b=True))
        return self._op(member.node, inputs)

    def _with_custom_gradient(self, node: Node, result: tf.Tensor) -> Sequence[tf.Tensor]:
        constants = {t: self._op(t.node, [])[0] for t in node.inputs if t.node.kind is Kind.CONSTANT}
        at_hand = {**self._given, **self.made, **constants}
        if not all(tensor in at_hand for tensor in node.inputs[1:]):
            return _without_gradient(node, result)
        return self._op(node, [result, *(at_hand[tensor] for tensor in node.inputs[1:])])

    def _op(self, node: Node, inputs: Sequence[tf.Tensor], **attributes: Any) -> Sequence[tf.Tensor]:
        if node.op is None:
            return [self._synthesize(node, inputs)]
        create, name = private_backward.create_in_context, node.name.rpartition("/")[2].lstrip("_") or node.type
        op = clone.clone(node.op, name, inputs, (), create=create, same_values=False, _class=None, **attributes)
        return op.outputs


class Piece(Whole):
    """Makes the members' ops on ``count`` rows from the row ``start`` on."""

    def __init__(self, whole: Whole, start: Dim, count: Dim) -> None:
        super().__init__(whole._layout, whole._given, whole._synthesize, whole._host)
        self._start, self._count = start, count
        self._slices: dict[Place, tf.Tensor] = {}
        self._sizes: dict[Place, Dim] = {}
        self._picked: dict[Selection, tuple[tf.Tensor, tf.Tensor]] = {}
        self._cuts: dict[Tensor, Cut | None] = {}

    def as_lines(self, place: Place) -> tuple[tf.Tensor, tf.Tensor]:
        """See a tensor as one line for each row of each block. Return the numbers of this piece's lines, and those."""
        (tensor, cut), (before, after), count = place, self._layout.blocks[place], self.count_at(place[1])
        with contextlib.nullcontext() if cut.selection else self._host():  # The picked rows are found on the device.
            lines = self._picks(cut)[0] if cut.selection else numbers(self._start, count)
            if not is_int(before, 1):
                firsts = tf.expand_dims(times(numbers(0, before), self._layout.rows_at(cut)), scalar(1))
                lines = tf.reshape(plus(firsts, lines), vector([-1]))
            lines = tf.cast(lines, tf.int32)
        with self._host():
            shape = vector([product([before, count]), after])
        return lines, tf.reshape(self.made[tensor], shape)

    def count_at(self, cut: Cut) -> Dim:
        """Return how many rows this piece has, or how many of the picked ones if ``cut`` is one of these."""
        return self._picks(cut)[1] if cut.selection else self._count

    def _picks(self, cut: Cut) -> tuple[tf.Tensor, tf.Tensor]:
        """Return which of the picked rows come from this piece, and how many those are."""
        assert cut.selection is not None
        if cut.selection not in self._picked:
            member, whole = self._layout.pickers[cut.selection]
            indices = self._given[member.indices]
            # If the layout does not hold, all that is picked is one row, even if it is nothing.
            flags = tf.concat([self._from_first_row(member, indices, whole)[0], [True]], 0)
            with self._host():
                first, count = vector([0]), vector([self._layout.rows_at(cut)])
            picks = tf.reshape(tf.where(tf.slice(flags, first, count)), [-1])
            self._picked[cut.selection] = picks, tf.size(picks, tf.int64)
        return self._picked[cut.selection]

    def _size(self, place: Place) -> Dim:
        if place not in self._sizes:
            count = self.count_at(place[1])
            with self._host():
                self._sizes[place] = product([self._layout.unit(place), count])
        return self._sizes[place]

    def _dims(self, tensor: Tensor, cut: Cut | None) -> Sequence[Dim]:
        dims = self._layout.shapes[tensor]
        return dims if cut is None else [*dims[: cut.axis], self._size((tensor, cut)), *dims[cut.axis + 1 :]]

    def _read(self, member: Member, slot: int) -> tf.Tensor:
        tensor, cut = member.site.inputs[slot], member.cuts_in[slot]
        if tensor not in self._given or (cut is not None and self._cuts.get(tensor) == cut):
            return self.made[tensor]
        if cut is None:
            return self._given[tensor]
        if (tensor, cut) not in self._slices:
            dims = self._dims(tensor, cut)
            self._slices[tensor, cut] = self._rows_of(self._given[tensor], cut, *self._layout.blocks[tensor, cut], dims)
        return self._slices[tensor, cut]

    def _rows_of(self, whole: tf.Tensor, cut: Cut, before: Dim, after: Dim, dims: Sequence[Dim]) -> tf.Tensor:
        with self._host():
            blocks, shape = vector([before, self._layout.rows_at(cut), after]), vector(dims)
        if cut.selection:
            return tf.reshape(tf.gather(tf.reshape(whole, blocks), self._picks(cut)[0], axis=1), shape)
        with self._host():
            first, size = vector([0, self._start, 0]), vector([before, self._count, after])
        return tf.reshape(tf.slice(tf.reshape(whole, blocks), first, size), shape)

    def _apply(self, member: Member, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        node, place = member.node, member.places()[0]
        self._cuts.update(zip(node.outputs, member.cuts_out))
        if member.label in member.site.axes.indexed:
            return [self._indexed(member, inputs, *member.sides() or (place, None))]
        if node.type == "MatrixBandPart" and place[1].axis >= len(place[0].shape) - 2:
            return [self._band(member, place, *inputs)]
        if node.kind is Kind.NOISE:
            return [self._drawn(place, *inputs[:3])]
        if node.type == "Tile" and member.cuts_in[0] is None:
            rows, count = self._layout.rows_at(place[1]), self.count_at(place[1])
            with self._host():
                multiples = tf.unstack(tf.cast(inputs[1], tf.int64), len(place[0].shape))
                multiples[place[1].axis] = multiples[place[1].axis] // rows * count
                inputs[1] = tf.cast(tf.stack(multiples), inputs[1].dtype)
        return super()._apply(member, inputs)

    def _with_custom_gradient(self, node: Node, result: tf.Tensor) -> Sequence[tf.Tensor]:
        return _without_gradient(node, result)

    def _drawn(self, place: Place, shape: tf.Tensor, *seeds: tf.Tensor) -> tf.Tensor:
        """Return the numbers that the whole draw has in these rows."""
        if len(seeds) == 1:
            seeds = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seeds[0])
            pins.pin(seeds[0].op)
        (key, counter), (before, after) = seeds, self._layout.blocks[place]
        with self._host():
            first, stride, length = (product([rows, after]) for rows in (self._start, self._layout.rows, self._count))
        spans = draws.Stretches(before, first, stride, length)
        return tf.reshape(draws.drawn(spans, key, counter, place[0].dtype, self._host), shape)

    def _from_first_row(self, member: Member, indices: tf.Tensor, place: Place) -> tuple[tf.Tensor, tf.Tensor]:
        """Return which indices name a row of this piece, and all of them as counted from its first row."""
        (slot, column), wide = member.site.axes.indexed[member.label], tf.cast(indices, tf.int64)
        columns = [wide] if column is None else tf.unstack(wide, member.site.inputs[slot].shape[-1], axis=-1)
        inner, rows, named = maximum(self._layout.inner(place), 1), self._layout.rows, columns[column or 0]
        row = named // inner % rows - self._start
        is_here = (row >= 0) & (row < self._count)
        local = (named // inner // rows * self._count + row) * inner + named % inner
        columns[column or 0] = tf.where(is_here, local, scalar(-1 if member.node.type == "UnsortedSegmentSum" else 0))
        return is_here, tf.cast(columns[0] if column is None else tf.stack(columns, -1), indices.dtype)

    def _indexed(self, member: Member, inputs: list[tf.Tensor], place: Place, picked: Place | None) -> tf.Tensor:
        """Leave out the indices that name the rows of other pieces, or else zero what they gather or scatter."""
        node, (slot, column) = member.node, member.site.axes.indexed[member.label]
        is_here, inputs[slot] = self._from_first_row(member, inputs[slot], place)

        def only_here(parts: tf.Tensor, rank: int) -> tf.Tensor:
            more = rank - len(member.site.inputs[slot].shape) + (column is not None)
            return parts if picked else tf.where(is_here[(..., *[None] * more)], parts, tf.zeros([], parts.dtype))

        if picked:
            inputs[slot] = self._rows_of(inputs[slot], picked[1], 1, -1, [-1, *member.site.inputs[slot].shape[1:]])
        if node.type == "UnsortedSegmentSum":
            inputs[2] = tf.reshape(self._operand([self._size(place)], inputs[2].dtype), [])
        elif node.type == "ScatterNd":
            inputs[1] = only_here(inputs[1], len(member.site.inputs[1].shape))
        result = self._op(node, inputs)[0]
        return only_here(result, len(node.outputs[0].shape)) if node.type.startswith("Gather") else result

    def _band(self, member: Member, place: Place, matrices: tf.Tensor, *limits: tf.Tensor) -> tf.Tensor:
        """Keep a band of each matrix, by the places that its entries have in the whole."""
        with self._host():
            lines, columns = (self._positions(place, axis) for axis in (-2, -1))
            lines = tf.expand_dims(lines, 1)
        sides = []
        for slot, limit, (near, far) in zip((1, 2), limits, ((lines, columns), (columns, lines))):
            if member.site.fixed.get(slot, 0) >= 0:
                limit = tf.cast(limit, tf.int64)
                is_within = tf.less_equal(minus(near, limit), far)
                sides.append(is_within if slot in member.site.fixed else is_within | (limit < 0))
        return tf.where(reduce(tf.logical_and, sides), matrices, tf.zeros([], matrices.dtype)) if sides else matrices

    def _positions(self, place: Place, axis: int) -> tf.Tensor:
        """Return the position in the whole of each position that the piece has on an axis, counted from the last."""
        dims = self._dims(*place)
        if axis + len(dims) != place[1].axis:
            return numbers(0, dims[axis])
        inner = maximum(self._layout.inner(place), 1)
        local, first = numbers(0, dims[axis]), times(self._start, inner)
        if is_int(self._layout.unit(place), 1):
            return plus(local, first)
        skipped = times(minus(self._layout.rows, self._count), inner)  # in each block before a position
        return plus(plus(local, first), times(over(local, times(self._count, inner)), skipped))
