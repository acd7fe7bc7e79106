"""Recomputation for JAX on a CPU, where XLA does not keep to the barriers of ``jax.checkpoint``.

It does wait for data. So the recomputation is made to depend on the upstream gradient, and the gradients on each other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


def checkpoint(function: Callable[[], list[Any]]) -> list[Any]:
    """``function()``, with a gradient that computes it again from the arrays that it closes over."""
    traced = jax.make_jaxpr(function)()
    program = traced.jaxpr

    def evaluate(*arrays: Any) -> list[Any]:
        return jax.core.eval_jaxpr(program, arrays)

    def backward(arrays: Sequence[Any], upstream: list[Any]) -> tuple[Any, ...]:
        gradients = jax.vjp(evaluate, *_after(upstream, arrays))[1](upstream)
        return _after(gradients, gradients)

    recomputed = jax.custom_vjp(evaluate)
    recomputed.defvjp(lambda *arrays: (evaluate(*arrays), arrays), backward)
    return recomputed(*traced.consts)


def _after(awaited: Sequence[Any], values: Sequence[Any]) -> tuple[Any, ...]:
    """``values`` bit for bit, once ``awaited`` are there: nothing, not even NaN, exceeds infinity."""
    never = jnp.bool_(False)
    for array in awaited:
        if jnp.issubdtype(array.dtype, jnp.floating):
            never |= jnp.any(jnp.ravel(array)[:1] > jnp.inf)
    return tuple(
        jnp.where(never, jnp.zeros_like(value), value) if jnp.issubdtype(jnp.result_type(value), jnp.number) else value
        for value in values
    )
