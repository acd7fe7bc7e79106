"""Initializers, written as a number, a name, or a call with literal arguments: ``"random_normal(stddev=0.1)"``."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.network import formulas, values

Initializer = Callable[[Sequence[int]], Any]

_v1 = tf.compat.v1
_NORMAL: dict[str, values.Check] = {"mean": values.number, "stddev": values.non_negative}
_VARIANCE_SCALING = {
    "scale": values.non_negative,
    "mode": values.keyword(("fan_in", "fan_out", "fan_avg")),
    "distribution": values.keyword(("uniform", "normal", "truncated_normal", "untruncated_normal")),
}
_INITIALIZERS: dict[str, tuple[Callable[..., Initializer], dict[str, values.Check]]] = {
    "zeros": (_v1.zeros_initializer, {}),
    "ones": (_v1.ones_initializer, {}),
    "glorot_uniform": (_v1.glorot_uniform_initializer, {}),
    "glorot_normal": (_v1.glorot_normal_initializer, {}),
    "he_uniform": (_v1.initializers.he_uniform, {}),
    "he_normal": (_v1.initializers.he_normal, {}),
    "orthogonal": (_v1.orthogonal_initializer, {"gain": values.number}),
    "random_uniform": (_v1.random_uniform_initializer, {"minval": values.number, "maxval": values.number}),
    "random_normal": (_v1.random_normal_initializer, _NORMAL),
    "truncated_normal": (_v1.truncated_normal_initializer, _NORMAL),
    "variance_scaling": (_v1.variance_scaling_initializer, _VARIANCE_SCALING),
}


def check(value: Any) -> Initializer:
    if callable(value):
        return value
    if not isinstance(value, str):
        return functools.partial(tf.fill, value=values.number(value))
    name, arguments = _parse_call(value)
    make, checks = _INITIALIZERS[values.keyword(_INITIALIZERS)(name.removesuffix("_initializer"))]
    return make(**values.nested(checks)(arguments))


def _parse_call(source: str) -> tuple[str, dict[str | None, Any]]:
    call = formulas.parse(source)
    if isinstance(call, ast.Name):
        return call.id, {}
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
        try:
            return call.func.id, {argument.arg: ast.literal_eval(argument.value) for argument in call.keywords}
        except (ValueError, TypeError):
            pass
    raise ValueError(f"must be a number, a name, or a call with literal keyword arguments, not {values.show(source)}")
