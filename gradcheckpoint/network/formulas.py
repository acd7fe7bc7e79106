"""Arithmetic on a layer's sources, such as ``0.5 * source(0) + source(1)``. It is parsed, never run as Python."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradcheckpoint.network import values

_LONGEST = 200
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


def parse(source: str) -> ast.expr:
    if len(source) > _LONGEST:
        raise ValueError(f"is longer than {_LONGEST} characters")
    try:
        return ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError) as error:
        raise ValueError(f"cannot be parsed: {values.show(source)}") from error


def check(value: object) -> list[ast.expr]:
    """The terms of a formula, each after its operands."""
    terms = [parse(values.text(value))]
    for term in terms:
        terms.extend(_operands(term))
    if not any(isinstance(term, ast.Call) for term in terms):
        raise ValueError(f"must use source(0), but is {values.show(value)}")
    return terms[::-1]


def evaluate(terms: list[ast.expr], sources: Sequence[tf.Tensor]) -> tf.Tensor:
    results: dict[ast.expr, tf.Tensor] = {}
    for term in terms:
        if isinstance(term, (ast.BinOp, ast.UnaryOp)):
            results[term] = _OPERATORS[type(term.op)](*(results[operand] for operand in _operands(term)))
        elif isinstance(term, ast.Call):
            index = ast.literal_eval(term.args[0])
            if index >= len(sources):
                raise ValueError(f"'eval' uses source({index}), but the last in 'from' is source({len(sources) - 1})")
            results[term] = sources[index]
        else:
            results[term] = tf.constant(float(ast.literal_eval(term)))
    return results[terms[-1]]


def _operands(term: ast.expr) -> list[ast.expr]:
    if isinstance(term, ast.BinOp) and type(term.op) in _OPERATORS:
        return [term.left, term.right]
    if isinstance(term, ast.UnaryOp) and type(term.op) in _OPERATORS:
        return [term.operand]
    if isinstance(term, ast.Constant):
        values.number(term.value)
        return []
    if _is_source(term):
        return []
    raise ValueError(f"may hold only numbers, source(i), brackets and + - * / **, not {ast.unparse(term)!r}")


def _is_source(term: ast.expr) -> bool:
    if not isinstance(term, ast.Call) or term.keywords or len(term.args) != 1:
        return False
    index = term.args[0]
    return getattr(term.func, "id", None) == "source" and isinstance(index, ast.Constant) and type(index.value) is int
