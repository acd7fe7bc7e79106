"""Find the reads and the updates of resource variables that take memory.

As a rule, a read shares its variable's buffer and an update works in place. There are two exceptions:

- An update leaves the old buffer to the ops that still need the value which was read. So a state that the forward pass
  overwrites takes memory for as long as a gradient or a copy is yet to read it.
- Once a variable has been accessed sparsely, as an embedding is, every read and every dense update copies all of it.
"""

from __future__ import annotations

from dataclasses import replace

from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.loops import unwrapped
from gradcheckpoint.ops.facts import DENSE_UPDATES, PURE, SPARSE_ACCESSES


def with_variable_buffers(view: View) -> View:
    """Return ``view``, whose forward pass is known, with the tables ``overwritten`` and ``copying``."""
    reads: dict[Tensor, list[Node]] = {}
    dense: list[tuple[Tensor, Node]] = []
    sparse: set[Tensor] = set()
    overwritten: set[Node] = set()
    for node in view.nodes:
        for variable in [unwrapped(tensor) for tensor in node.inputs if tensor.dtype == "resource"]:
            if node.type == "ReadVariableOp":
                reads.setdefault(variable, []).append(node)
                dense.append((variable, node))
            elif node.type.startswith(DENSE_UPDATES):
                overwritten.update(reads.pop(variable, ()) if node in view.forward else ())
                dense.append((variable, node))
            elif node.type.startswith(SPARSE_ACCESSES) and not view.machine.compiles:  # XLA has kernels of its own
                sparse.add(variable)
    copying = frozenset(node for variable, node in dense if variable in sparse)
    return replace(view, overwritten=frozenset(overwritten - copying), copying=copying)


def old_value_readers(view: View) -> dict[Node, list[Node]]:
    """Return, for each dense update in the backward pass, the ops of that pass that compute from the variable.

    An update that comes before one of them cannot work in place. The variable then moves to a new buffer, in the midst
    of the step's memory, and splits a free block for good.
    """
    variable_in: dict[Node, Tensor] = {}  # for the reads of variables, and their aliases
    readers: dict[Tensor, list[Node]] = {}
    found = {}
    for node in () if view.machine.compiles else view.nodes:
        held = [variable_in[tensor.node] for tensor in view.inputs[node] if tensor.node in variable_in]
        if node.type == "ReadVariableOp":
            variable_in[node] = unwrapped(node.inputs[0])
        elif view.uses[node].alias and held:
            variable_in[node] = held[0]
        elif node.type.startswith(DENSE_UPDATES) and node not in view.forward:
            found[node] = readers.setdefault(unwrapped(node.inputs[0]), [])
        elif view.uses[node].makes and node.kind in PURE and node not in view.forward:
            for variable in held:
                readers.setdefault(variable, []).append(node)
    return found
