"""Arithmetic on sizes as a step will have them. Each is an int where that is known now, or else an int64 scalar.

Building a loop over pieces takes about as long as making these small ops. So they are made without Python's operators
on tensors, which are slower, and within a ``Host`` each is made only once.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any

import tensorflow as tf

from gradcheckpoint.ops.axes import Dim
from gradcheckpoint.tf import private
from gradcheckpoint.tf.host import on_host

_INT64 = private.AttrValue(type=tf.int64.as_datatype_enum)
_made: ContextVar[dict[Any, tf.Tensor]] = ContextVar("made")


class Host:
    """Gives the context in which sizes are computed for ops that run beside ``near``. None leaves the device alone."""

    def __init__(self, near: tf.Operation | None) -> None:
        self._near, self._made = near, dict[Any, tf.Tensor]()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        token = _made.set(self._made)
        try:
            with contextlib.nullcontext() if self._near is None else on_host(self._near):
                yield
        finally:
            _made.reset(token)


def _once(type_: str, dims: Sequence[Dim], make: Callable[[], tf.Tensor]) -> tf.Tensor:
    made = _made.get({})
    key = tf.compat.v1.get_default_graph(), type_, *(dim if is_int(dim) else dim.ref() for dim in dims)
    if key not in made:
        made[key] = make()
    return made[key]


def _op(type_: str, *dims: Dim, typed_by: str = "T", **attributes: Any) -> tf.Tensor:
    def make() -> tf.Tensor:
        inputs, attrs = [scalar(dim) for dim in dims], {typed_by: _INT64, **attributes}
        return tf.compat.v1.get_default_graph().create_op(type_, inputs, attrs=attrs).outputs[0]

    return _once(type_, dims, make)


def _binary(type_: str, of_ints: Callable[[int, int], int], neutral: int | None, one: Dim, other: Dim) -> Dim:
    if is_int(one) and is_int(other):
        return of_ints(one, other)
    return one if neutral is not None and is_int(other, neutral) else _op(type_, one, other)


plus = partial(_binary, "AddV2", operator.add, 0)
minus = partial(_binary, "Sub", operator.sub, 0)
times = partial(_binary, "Mul", operator.mul, 1)
over = partial(_binary, "FloorDiv", operator.floordiv, 1)
maximum = partial(_binary, "Maximum", max, None)
minimum = partial(_binary, "Minimum", min, None)


def is_int(dim: Dim, value: int | None = None) -> bool:
    return isinstance(dim, int) and value in (None, dim)


def product(dims: Iterable[Dim]) -> Dim:
    dims = list(dims)
    return reduce(times, [*(dim for dim in dims if not is_int(dim)), reduce(times, filter(is_int, dims), 1)])


def quotient(whole: Dim, part: Dim) -> Dim:
    """Divide, and round down. A part of 0 counts as 1."""
    return over(whole, maximum(part, 1))


def quotient_up(whole: Dim, part: Dim) -> Dim:
    """Divide by a part that is above 0, and round up."""
    return over(plus(whole, minus(part, 1)), part)


def either(condition: tf.Tensor, one: Dim, other: Dim) -> tf.Tensor:
    return _op("SelectV2", condition, one, other)


def scalar(dim: Dim) -> tf.Tensor:
    return _once("scalar", [dim], partial(tf.constant, dim, tf.int64)) if is_int(dim) else dim


def vector(dims: Sequence[Dim]) -> tf.Tensor:
    if all(map(is_int, dims)):
        return _once("vector", dims, partial(tf.constant, dims, tf.int64))
    return _op("Pack", *dims, N=private.AttrValue(i=len(dims)))


def numbers(start: Dim, count: Dim) -> tf.Tensor:
    """Return ``count`` numbers from ``start`` on. XLA must know how many there are, but need not know the first."""
    return plus(_op("Range", 0, count, 1, typed_by="Tidx"), start)
