"""Pins: attributes that make a runtime compute an op and its copy in the same way.

XLA's auto-clustering compiles some ops and not others, and falls back on TensorFlow's kernels when it meets a new
shape. The two give different random numbers for one seed. Automatic mixed precision picks a float type for each op from
its neighbours, and a copy has other neighbours than its original. For most ops that is only rounding, but not for a
draw, or for an op such as ``Floor`` or ``Greater`` that turns rounding into another result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from gradcheckpoint.graph import private, private_tape
from gradcheckpoint.graph.functions import INLINED, WHILES

SetAttribute = Callable[[tf.Operation, str, Any], None]

_CALLERS = INLINED | WHILES
_CLUSTERED = "_XlaCompile"  # XLA ignores it in a function with jit_compile=True, where it compiles every op
_PRESERVED = "_grappler_do_not_remove"
# Mixed precision narrows these only after an op that it has narrowed, and Grappler can still drop a "* 1" or a "+ 0".
_ARITHMETIC = frozenset({"Add", "AddV2", "Mul", "RealDiv", "Sub"})


def is_seeded(type_: str) -> bool:
    """Return whether ops of this type turn a seed into random numbers, or into the key for them."""
    return type_.startswith("Stateless") and type_ not in _CALLERS


def pin(op: tf.Operation, set_attribute: SetAttribute = private.set_attr) -> None:
    """Keep ``op`` out of XLA's clusters, and in the float type that it has."""
    set_attribute(op, _CLUSTERED, private.AttrValue(b=False))
    if op.type not in _ARITHMETIC and not is_seeded(op.type):
        set_attribute(op, _PRESERVED, private.AttrValue(b=True))


def pin_draws(ops: Iterable[tf.Operation], set_attribute: SetAttribute = private.set_attr) -> None:
    """Pin the seeded draws among ``ops``, and those in the functions that they call."""
    for op in ops:
        if is_seeded(op.type):
            pin(op, set_attribute)
        elif has_loose_draw(op):
            # Other callers share a function, so this op gets a twin of it.
            node_def = private.unwired(op)
            _pin_in(node_def, op.graph)
            for name, value in node_def.attr.items():
                if value != op.node_def.attr[name]:
                    set_attribute(op, name, value)


def has_loose_draw(op: tf.Operation) -> bool:
    """Return whether ``op`` is a seeded draw without a pin, or calls a function that has one."""
    return (is_seeded(op.type) or op.type in _CALLERS) and _is_loose(op.node_def, op.graph)


def _called(node_def: Any) -> Iterator[Any]:
    for value in node_def.attr.values():
        yield from [value.func] if value.HasField("func") else value.list.func


def _is_loose(node_def: Any, graph: tf.Graph) -> bool:
    """Recurses only as deep as functions are nested."""
    if is_seeded(node_def.op):
        return _CLUSTERED not in node_def.attr or node_def.attr[_CLUSTERED].b
    if "_XlaMustCompile" in node_def.attr and node_def.attr["_XlaMustCompile"].b:
        return False
    definitions = (private_tape.function_definition(function.name, graph) for function in _called(node_def))
    return any(_is_loose(inner, graph) for definition in definitions if definition for inner in definition.node_def)


def _pin_in(node_def: Any, graph: tf.Graph) -> None:
    """Edit a ``NodeDef``, and add to ``graph`` the pinned twins of the functions that it calls."""
    if is_seeded(node_def.op):
        node_def.attr[_CLUSTERED].b = False
    for function in _called(node_def):
        definition = private_tape.function_definition(function.name, graph)
        twin = type(definition).FromString(definition.SerializeToString())
        loose = [inner for inner in twin.node_def if _is_loose(inner, graph)]
        for inner in loose:
            _pin_in(inner, graph)
        if loose:
            twin.signature.name += "_pinned"
            function.name = private.add_function(graph, twin)
