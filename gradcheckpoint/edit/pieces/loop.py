"""Build the loop that a ``Pieces`` node stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit.pieces.arithmetic import (
    Host,
    is_int,
    minimum,
    minus,
    plus,
    product,
    quotient_up,
    scalar,
    times,
    vector,
)
from gradcheckpoint.edit.pieces.layout import Layout
from gradcheckpoint.edit.pieces.piece import Piece, Synthesize, Whole
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Pieces
from gradcheckpoint.ir.traversal import reach
from gradcheckpoint.ops.axes import Dim, Total
from gradcheckpoint.tf import clone, marks, private, private_loops, replaced
from gradcheckpoint.tf.barriers import never_true
from gradcheckpoint.tf.link import link

# The types for which every device has kernels that write in place. A bfloat16 is stored as the float16 with its bits.
_IN_PLACE = {"bfloat16": "float16", "float16": "float16", "float32": "float32", "float64": "float64"}


def in_pieces(node: Node, inputs: Sequence[tf.Tensor], synthesize: Synthesize) -> list[tf.Tensor]:
    """Return the results of the members of ``node``, computed piece by piece."""
    return _Loop(node, inputs, synthesize).results()


def _as_type(tensor: tf.Tensor, dtype: Any, same_bits: bool) -> tf.Tensor:
    return tf.bitcast(tensor, dtype) if same_bits and tensor.dtype != dtype else tf.cast(tensor, dtype)


class _Loop:
    def __init__(self, node: Node, inputs: Sequence[tf.Tensor], synthesize: Synthesize) -> None:
        self._pieces: Pieces = node.detail
        self._sweep, self._synthesize = self._pieces.sweep, synthesize
        self._members = {member.node: member for member in self._sweep.members}
        self._near = None if self._pieces.is_compiled else node.near
        self._host = Host(self._near)
        with self._host():
            self._layout = Layout(self._pieces, inputs)
        self._reads = [tf.identity(tensor) for tensor in inputs[: len(self._sweep.reads)]]

    def results(self) -> list[tf.Tensor]:
        # Neither the memory for the results nor that for the first piece is taken before all inputs are there.
        with tf.control_dependencies([tensor.op for tensor in self._reads]):
            # TensorFlow would fold plain zeros into constants, which take their memory between steps too.
            late = next((tensor for tensor in reversed(self._reads) if tensor.dtype.is_floating), None)
            zero = tf.constant(False) if late is None else never_true(late)
            totals = [self._start(tensor, zero) for tensor in self._sweep.results]
            with self._host():
                runs = self._runs()
            for first, rows, trips in runs:
                totals = self._run(first, rows, trips, totals)
        results = [self._finish(tensor, total) for tensor, total in zip(self._sweep.results, totals)]
        results = link(results, self._reads, self._gradients)
        names = " ".join(node.name for node in self._members)
        for result in results:
            private.set_attr(result.op, marks.SPLITS, clone.mark(names))
        members = {id(tensor.real): tensor for node in self._members if node.placed for tensor in node.outputs}
        replaced.note(results, members, lambda upstream, x: self._through(upstream, [members[id(x)]], is_read=False)[0])
        return results

    def _runs(self) -> list[tuple[Dim, Dim, Dim]]:
        """Return the first row, the rows in a piece and the number of pieces, for each loop that is needed.

        A smaller step than planned gets fewer pieces, and a larger one gets larger pieces.
        """
        rows, pieces = self._layout.rows, self._pieces
        trips = minimum(quotient_up(rows, pieces.rows), pieces.count)
        if not pieces.is_compiled:
            most = quotient_up(rows, trips)
            return [(0, most, quotient_up(rows, most))]
        # XLA needs one size for all pieces of a loop, so those that have one row more get a loop of their own.
        least, more = rows // trips, rows % trips
        runs = [(0, least + minimum(more, 1), more), ((least + 1) * more, least, trips - more)]
        return [run for run in runs if not is_int(run[2], 0)]

    def _start(self, tensor: Tensor, zero: tf.Tensor) -> tf.Tensor:
        cut, dtype = self._members[tensor.node].cuts_out[tensor.index], tensor.dtype
        with self._host():
            if cut is None:
                dims, dtype = self._layout.shapes[tensor], "float32" if tensor.itemsize < 4 else dtype
            else:
                before, after = self._layout.blocks[tensor, cut]
                dims = [product([before, self._layout.rows_at(cut)]), after]
            shape = vector(dims)
        if cut is not None and (storage := self._storage(tensor)):
            with self._host():
                shape = tf.cast(shape, tf.int32)
            return tf.raw_ops.Empty(shape=shape, dtype=storage)  # It is stateful, so no other op shares its result.
        return tf.fill(shape, tf.cast(zero, dtype))

    def _storage(self, tensor: Tensor) -> str | None:
        """Return the type in which a result is written in place. On a CPU, a scatter would copy it for each piece."""
        return None if self._pieces.is_compiled else _IN_PLACE.get(tensor.dtype)

    def _run(self, first: Dim, rows: Dim, trips: Dim, totals: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        layout, sweep = self._layout, self._sweep
        is_even = self._pieces.is_compiled or (is_int(layout.rows) and layout.rows % rows == 0)

        def has_more(trip: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
            with self._host():
                return trip < trips

        def body(trip: tf.Tensor, *totals: tf.Tensor) -> list[tf.Tensor]:
            with self._host():
                start, following = plus(times(trip, rows), first), plus(trip, 1)
                count = rows if is_even else minimum(rows, minus(layout.rows, start))
            piece = Piece(
                Whole(layout, dict(zip(sweep.reads, self._reads)), self._synthesize, self._host), start, count
            )
            piece.run(sweep.members)
            added = [self._add(piece, tensor, total) for tensor, total in zip(sweep.results, totals)]
            for new, old in zip(added, totals):
                new.set_shape(old.shape)
            return [following, *added]

        with self._host():
            start = scalar(0)
        return private_loops.functional_loop(has_more, body, [start, *totals], parallel_iterations=1)[1:]

    def _add(self, piece: Piece, tensor: Tensor, total: tf.Tensor) -> tf.Tensor:
        member = self._members[tensor.node]
        if (cut := member.cuts_out[tensor.index]) is not None:
            numbers, lines = piece.as_lines((tensor, cut))
            if self._storage(tensor):
                return tf.raw_ops.InplaceUpdate(x=total, i=numbers, v=_as_type(lines, total.dtype, same_bits=True))
            return tf.tensor_scatter_nd_update(total, tf.expand_dims(numbers, 1), lines)
        term = tf.cast(piece.made[tensor], total.dtype)
        if member.site.axes.total is Total.MEAN:
            cut = member.places()[0][1]
            count = piece.count_at(cut)
            with self._host():
                share = tf.cast(scalar(count) / scalar(self._layout.rows_at(cut)), total.dtype)
            term = tf.math.multiply_no_nan(term, share)  # The mean of a piece from which no row is picked is NaN.
        return total + term

    def _finish(self, tensor: Tensor, total: tf.Tensor) -> tf.Tensor:
        dims = self._layout.shapes[tensor]
        with self._host():
            shape = vector(dims)
        is_stored = self._members[tensor.node].cuts_out[tensor.index] is not None and self._storage(tensor)
        result = _as_type(tf.reshape(total, shape), tensor.dtype, same_bits=bool(is_stored))
        result.set_shape([dim if is_int(dim) else None for dim in dims])
        if self._members[tensor.node].site.axes.keeps_dims:  # Its readers may have been made for fewer axes.
            return tf.compat.v1.placeholder_with_default(result, None)
        return result

    def _gradients(self, upstream: list[Any], watched: list[bool] | None) -> Sequence[Any]:
        return self._through(upstream, self._sweep.reads, is_read=True)

    def _through(self, upstream: Sequence[Any], sources: Sequence[Tensor], is_read: bool) -> Sequence[Any]:
        """A gradient that is taken after the rewrite goes through the members as they were, unsplit."""
        wanted = {tensor: gradient for tensor, gradient in zip(self._sweep.results, upstream) if gradient is not None}
        given = dict(zip(self._sweep.reads, map(tf.identity, self._reads)))
        nodes = reach(
            [t.node for t in wanted],
            lambda n: [t.node for t in self._members[n].site.inputs if t.node in self._members],
        )
        if not wanted or not (is_read or sources[0].node in nodes):
            return [None] * len(sources)
        whole = Whole(self._layout, given, self._synthesize, Host(self._near))
        whole.run(member for member in self._sweep.members if member.node in nodes)
        results = [whole.made[tensor] for tensor in wanted]
        gradients = [tf.reshape(tf.convert_to_tensor(g), tf.shape(y)) for g, y in zip(wanted.values(), results)]
        xs = [(given if is_read else whole.made)[tensor] for tensor in sources]
        return private.plain_gradients(results, xs, gradients, stop_gradients=list(given.values()))
