"""Keep ``tf.gradients`` right for tensors that a loop over pieces has replaced.

The loss no longer passes through such a tensor, so TensorFlow would give None for it, or only the part that comes from
its other readers. From the first such loop on, ``tf.gradients`` is wrapped, and asks the loops for the rest. A call
that names no such tensor is passed on as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from gradcheckpoint.errors import GradientError
from gradcheckpoint.tf import marks, private_backward, walk

_MARK = "_gradcheckpoint_loop"


class _Loop(NamedTuple):
    results: Sequence[tf.Tensor]
    replaced: Container[int]  # the id of each tensor
    gradient: Callable[[Sequence[Any], tf.Tensor], Any]  # of one of those, from a gradient or None for each result


def note(results: Sequence[tf.Tensor], replaced: Container[int], gradient: Callable[..., Any]) -> None:
    """Note that a loop with these ``results`` computes the tensors with the ids ``replaced`` in pieces."""
    private_backward.wrap_gradients_for_good(_with_replaced)
    loop = _Loop(results, replaced, gradient)
    for result in results:
        setattr(result.op, _MARK, loop)


def is_noted(op: tf.Operation) -> bool:
    """Return whether ``op`` gives a result of a loop that ``note`` was told of. A saved graph forgets that."""
    return hasattr(op, _MARK)


def _may_be_replaced(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and hasattr(x, "graph") and not x.graph.is_feedable(x)


def _with_replaced(differentiate: Callable[[list[Any]], list[Any]], ys: Any, xs: list[Any], stops: list[Any]) -> Any:
    stops = list(filter(_may_be_replaced, stops))
    # TensorFlow calls itself again for composite tensors, and the sources then include the results that are added here.
    is_again = any(_may_be_result(x) for x in xs)
    if is_again or not (stops or any(map(_may_be_replaced, xs))):
        return differentiate(xs)
    roots = [y.op for y in tf.nest.flatten(ys, expand_composites=True) if hasattr(y, "op")]
    loops = {id(loop): loop for op in walk.ancestors(roots) if (loop := getattr(op, _MARK, None))}.values()
    for stop in stops:
        if any(id(stop) in loop.replaced for loop in loops):
            raise GradientError(
                f"cannot stop a gradient at {marks.describe(stop.op)}: an earlier rewrite or gradient computes it in "
                "pieces. List it in keep= there, or pass chunk=False"
            )
    needed = [loop for loop in loops if any(id(x) in loop.replaced for x in xs)]
    found = differentiate([*xs, *(result for loop in needed for result in loop.results)])
    rest = iter(found[len(xs) :])
    upstreams = [(loop, [next(rest) for _ in loop.results]) for loop in needed]
    return [_total(x, direct, upstreams) for x, direct in zip(xs, found)]


def _may_be_result(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and is_noted(getattr(x, "op", None))


def _total(x: Any, direct: Any, upstreams: Sequence[tuple[_Loop, Sequence[Any]]]) -> Any:
    own = [(loop, upstream) for loop, upstream in upstreams if id(x) in loop.replaced]
    if not own:
        return direct
    # The op of a target stays and reads the loop's result, so its gradient has reached that result already.
    before = walk.ancestors([x.op])
    is_target = any(result.op in before for loop, _ in own for result in loop.results)
    with x.graph.as_default(), tf.name_scope("gradients"):
        parts = [*[direct] * (not is_target), *(loop.gradient(upstream, x) for loop, upstream in own)]
        parts = [tf.convert_to_tensor(part) for part in parts if part is not None]
        return tf.add_n(parts) if parts else None
