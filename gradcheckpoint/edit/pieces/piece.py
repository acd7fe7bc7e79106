"""Run the members of a loop on some of the rows."""

from __future__ import annotations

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
from gradcheckpoint.ir.pieces import Cut, Member, Place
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
        self._cuts: dict[Tensor, Cut | None] = {}

    def as_lines(self, place: Place) -> tuple[tf.Tensor, tf.Tensor]:
        """See a tensor as one line for each row of each block. Return the numbers of this piece's lines, and those."""
        before, after = self._layout.blocks[place]
        with self._host():
            lines = numbers(self._start, self._count)
            if not is_int(before, 1):
                firsts = tf.expand_dims(times(numbers(0, before), self._layout.rows), scalar(1))
                lines = tf.reshape(plus(firsts, lines), vector([-1]))
            lines, shape = tf.cast(lines, tf.int32), vector([product([before, self._count]), after])
        return lines, tf.reshape(self.made[place[0]], shape)

    def _size(self, place: Place) -> Dim:
        if place not in self._sizes:
            with self._host():
                self._sizes[place] = product([self._layout.unit(place), self._count])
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
            before, after = self._layout.blocks[tensor, cut]
            with self._host():
                blocks, first = vector([before, self._layout.rows, after]), vector([0, self._start, 0])
                size, shape = vector([before, self._count, after]), vector(self._dims(tensor, cut))
            piece = tf.reshape(tf.slice(tf.reshape(self._given[tensor], blocks), first, size), shape)
            self._slices[tensor, cut] = piece
        return self._slices[tensor, cut]

    def _apply(self, member: Member, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        node, place = member.node, member.places()[0]
        self._cuts.update(zip(node.outputs, member.cuts_out))
        if member.label in member.site.axes.indexed:
            return [self._indexed(member, inputs, place)]
        if node.type == "MatrixBandPart" and place[1].axis >= len(place[0].shape) - 2:
            return [self._band(member, place, *inputs)]
        if node.kind is Kind.NOISE:
            return [self._drawn(place, *inputs[:3])]
        if node.type == "Tile" and member.cuts_in[0] is None:
            with self._host():
                multiples = tf.unstack(tf.cast(inputs[1], tf.int64), len(place[0].shape))
                multiples[place[1].axis] = multiples[place[1].axis] // self._layout.rows * self._count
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

    def _indexed(self, member: Member, inputs: list[tf.Tensor], place: Place) -> tf.Tensor:
        """Count the indices from the piece's first row, and leave out those that name the rows of other pieces."""
        node, (slot, column) = member.node, member.site.axes.indexed[member.label]
        indices = tf.cast(inputs[slot], tf.int64)
        columns = [indices] if column is None else tf.unstack(indices, member.site.inputs[slot].shape[-1], axis=-1)
        inner, rows, named = maximum(self._layout.inner(place), 1), self._layout.rows, columns[column or 0]
        row = named // inner % rows - self._start
        is_here = (row >= 0) & (row < self._count)
        local = (named // inner // rows * self._count + row) * inner + named % inner
        columns[column or 0] = tf.where(is_here, local, scalar(-1 if node.type == "UnsortedSegmentSum" else 0))
        inputs[slot] = tf.cast(columns[0] if column is None else tf.stack(columns, -1), inputs[slot].dtype)

        def only_here(parts: tf.Tensor, rank: int) -> tf.Tensor:
            more = rank - len(member.site.inputs[slot].shape) + (column is not None)
            return tf.where(is_here[(..., *[None] * more)], parts, tf.zeros([], parts.dtype))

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
