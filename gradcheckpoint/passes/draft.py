"""A ``Draft`` collects the nodes that a pass adds and the inputs that it changes, and then gives the new view."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gradcheckpoint.analysis.buffers import with_changed_buffers
from gradcheckpoint.analysis.keeps import Keeps
from gradcheckpoint.analysis.view import Part, Table, View
from gradcheckpoint.ir.build import spec, synthetic
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.traversal import sort


class Draft:
    """The changes to one view. The view itself stays as it is."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._after: dict[Node, list[Node]] = {}
        self._rerouted = dict(view.graph.rerouted)
        self._rewaited = dict(view.graph.rewaited)
        self._order: Sequence[Node] | None = None
        self._changed: set[Node] = set()
        self._forward: set[Node] = set()
        self._scopes = Table(None, view.scopes)
        self.needs: Table[Part, int] = Table(0, view.needs)
        self.kept = Keeps(view)

    def inputs(self, node: Node) -> Sequence[Tensor]:
        """Return what ``node`` reads after the changes so far."""
        return self._rerouted.get(node, node.inputs)

    def controls(self, node: Node) -> Sequence[Node]:
        """Return what ``node`` waits for after the changes so far."""
        return self._rewaited.get(node, node.controls)

    def predecessors(self, node: Node) -> list[Node]:
        return [*(tensor.node for tensor in self.inputs(node)), *self.controls(node)]

    def is_forward(self, node: Node) -> bool:
        return node in self._forward or node in self._view.forward

    def add(
        self,
        type_: str,
        suffix: str,
        inputs: Sequence[Tensor],
        beside: Node,
        *,
        like: Iterable[Tensor] | None = None,
        after: Node | None = None,
        forward: bool | None = None,
        needs: int = 0,
        **fields: Any,
    ) -> Node:
        """Add a node that takes its name, device and scope from ``beside``.

        Unless told otherwise, it also has outputs like those of ``beside``, comes right after it, and is in its pass.
        """
        node = synthetic(type_, suffix, inputs, beside, beside.outputs if like is None else like, **fields)
        for tensor in inputs:
            needs |= self.needs[tensor]
        self.needs.update(dict.fromkeys((node, *node.outputs), needs))
        self._scopes[node] = self._scopes[beside]
        if beside in self._view.forward if forward is None else forward:
            self._forward.add(node)
        self._after.setdefault(after or beside, []).append(node)
        self._changed.add(node)
        return node

    def shape_of(self, tensor: Tensor, after: Node) -> Tensor:
        """Add a node that reads the shape of ``tensor``."""
        like, forward = [spec(after, "int32", 4, (len(tensor.shape),))], after in self._view.forward
        return self.add("Shape", "shape", [tensor], tensor.node, like=like, after=after, forward=forward).outputs[0]

    def set_inputs(self, node: Node, inputs: Iterable[Tensor]) -> None:
        self._rerouted[node] = tuple(inputs)
        self._changed.add(node)

    def set_controls(self, node: Node, controls: Iterable[Node]) -> None:
        self._rewaited[node] = tuple(dict.fromkeys(controls))

    def bring_forward(self, node: Node) -> None:
        self._forward.add(node)

    def reorder(self, also_after: Callable[[Node], Iterable[Node]]) -> None:
        """Move nodes ahead of those that now need them, or raise ``CycleError``. No node is added after this."""
        self._order = sort(self._nodes(), lambda node: (*self.predecessors(node), *also_after(node)), repr)

    def _nodes(self) -> Sequence[Node]:
        return self._order or [new for node in self._view.nodes for new in (node, *self._after.get(node, ()))]

    def reroute(self, readers: Iterable[Node], old: Tensor, new: Tensor) -> None:
        """Let ``readers`` read ``new`` in place of ``old``."""
        for reader in readers:
            self.set_inputs(reader, (new if tensor is old else tensor for tensor in self.inputs(reader)))

    def finish(self, **tables: Any) -> View:
        """Return the new view. ``tables`` are those that the pass has changed itself."""
        view = replace(self._view, kept=self.kept, **tables)
        if not self._changed:
            return view
        graph = replace(view.graph, nodes=tuple(self._nodes()), rerouted=self._rerouted, rewaited=self._rewaited)
        view = replace(view, graph=graph, forward=view.forward | self._forward, scopes=self._scopes, needs=self.needs)
        return with_changed_buffers(view, self._changed)


def without_unread(view: View) -> View:
    """Return ``view`` without the nodes that no loss or target needs any more."""
    needed = view.graph.needed()
    return view if len(needed) == len(view.nodes) else replace(view, graph=replace(view.graph, nodes=needed))
