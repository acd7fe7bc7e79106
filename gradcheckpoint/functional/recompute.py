"""``recompute_grad``: keep a function's inputs for the backward pass, and nothing that it computes."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.functional import backward, context, eager, first_call, region, second_call
from gradcheckpoint.functional.call import Call, map_leaves, substitute
from gradcheckpoint.functional.draws import derived_seed, fresh_seed
from gradcheckpoint.functional.link import link
from gradcheckpoint.tf import hooks, private_tape

# Keeps the seeds of nested calls apart from the numbers that a function draws from [seed, small number].
_NESTED = 1 << 30


@private_tape.hide_from_autograph
def recompute_grad(f: Callable[..., Any], seed: Any = None) -> Callable[..., Any]:
    """Wrap ``f`` so that the backward pass computes its intermediate tensors again in place of keeping them.

    The result has the values and gradients of ``f``, under ``tf.gradients`` and under a ``GradientTape``. In a graph,
    ``f`` is called once and its ops are copied. In eager mode it is called again, and ``GradientError`` is raised if it
    then does something else.

    Args:
        f: A function of any arguments that returns a nested structure. It may close over tensors and variables, and
            make variables on its first call.
        seed: The scalar integer that ``get_recompute_context().seed`` gives inside ``f``. By default each call gets a
            new one in each step.
    """
    if not callable(f):
        raise ConfigError(f"recompute_grad takes a function, not {type(f).__name__}.")
    _check_seed(seed)

    @private_tape.hide_from_autograph
    @functools.wraps(f, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        name = getattr(f, "__qualname__", type(f).__name__)
        arguments = map_leaves(lambda value: value, (args, kwargs))  # The caller may go on to change its lists.
        return run(Call(private_tape.with_callers_autograph(f), name, arguments), seed)

    return recomputed


def run(call: Call, seed: Any = None) -> Any:
    """Make ``call`` now, and have its gradient recompute what it needs."""
    seed = _next_seed() if seed is None else tf.cast(seed, tf.int32)
    hooks.check_own_gradients()
    hooks.check_backward_passes()
    backward.install()
    if tf.executing_eagerly():
        hooks.check_eager_watching()
        return eager.run(call, seed)

    hooks.check_scopes()
    hooks.check_edits()
    scopes = first_call.open_scopes()
    result, traced = region.trace_call(call, seed)
    results = traced.results
    if not results:
        return result
    if traced.was_asked or call.needs_second_call:
        ends = second_call.link_results(first_call.note(traced, scopes))
    else:
        ends = link(results, results, lambda upstream, watched: backward.open_region(traced, upstream))
    traced.trace.ends = ends
    traced.trace.collect()
    return substitute(result, results, ends)


def _next_seed() -> tf.Tensor:
    parent = context.get_recompute_context()
    if parent is None or not context.runs_once_in(parent):
        return fresh_seed()
    return derived_seed(parent.seed, _NESTED + context.next_child(parent))


def _check_seed(seed: Any) -> None:
    if seed is None:
        return
    if tf.is_tensor(seed):
        if tf.as_dtype(seed.dtype).is_integer and seed.shape.is_compatible_with([]):
            return
    elif isinstance(seed, numbers.Integral) and not isinstance(seed, bool) and tf.int32.min <= seed <= tf.int32.max:
        return
    raise ConfigError(f"seed must be None or one integer that fits an int32, not {seed!r}.")
