"""Put the loops of some regions into a graph, in place of their members."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod

from gradcheckpoint.analysis.view import Table, View
from gradcheckpoint.ir.build import spec
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.pieces import Measure, ShapeOf, Site, Sweep
from gradcheckpoint.ir.traversal import reach, sort
from gradcheckpoint.ops.reasons import Reason, Why
from gradcheckpoint.passes.draft import Draft, without_unread
from gradcheckpoint.plan.regions.price import Priced


def write_regions(view: View, regions: Mapping[Priced, int], may_recompute: bool) -> View:
    """Return ``view`` with each region run in pieces of so many rows. Raise ``CycleError`` if the loops cross."""
    writer = _Writer(view, regions)
    for priced, rows in regions.items():
        writer.add_loops(priced, rows, may_recompute)
    return writer.finish(node for priced in regions for node in priced.region.measuring)


class _Writer:
    def __init__(self, view: View, regions: Iterable[Priced]) -> None:
        self._view, self._draft = view, Draft(view)
        self._sites = {node: member.site for priced in regions for node, member in priced.region.members.items()}
        self._shapes: dict[Tensor, Tensor] = {}
        self._added: list[Node] = []
        self._tensors: dict[Tensor, Tensor] = {}  # what takes the place of each
        self._nodes: dict[Node, Node] = {}
        self._watches: Table[Node, Sequence[Node]] = Table((), view.watches)

    def _add(self, type_: str, suffix: str, inputs: Sequence[Tensor], beside: Node, **fields: object) -> Node:
        self._added.append(self._draft.add(type_, suffix, inputs, beside, **fields))  # type: ignore[arg-type]
        return self._added[-1]

    def add_loops(self, priced: Priced, rows: int, may_recompute: bool) -> None:
        view, region, loops = self._view, priced.region, dict[Sweep, Node]()
        for sweep in region.sweeps:
            inputs, nodes = list(sweep.reads), [member.node for member in sweep.members]
            varying = (t for member in sweep.members for t, dims in member.site.dims.items() if None in dims)
            shapes = self._slots(varying, inputs)
            loops[sweep] = loop = self._add(
                "Pieces",
                "pieces" if sweep.is_forward else "pieces_backward",
                inputs,
                region.seed.node,
                like=sweep.results,
                after=nodes[-1],
                forward=sweep.is_forward,
                needs=region.needs[sweep],
                controls=sweep.waits,
                detail=priced.pieces(sweep, rows, shapes),
            )
            self._watches[loop] = tuple({variable: None for node in nodes for variable in view.watches[node]})
            if not (may_recompute and all(node in view.forward and node not in view.kept for node in nodes)):
                self._draft.kept[loop] = Why(Reason.PIECES)
            for old, new in zip(sweep.results, loop.outputs):
                if old in view.kept:
                    self._draft.kept[new] = view.kept[old]
                if old.node in view.graph.ends:
                    self._stand_in(self._sites[old.node], new)
                else:
                    self._tensors[old] = new
        self._nodes.update((node, loops[sweep]) for node, sweep in region.awaited.items())

    def _stand_in(self, site: Site, result: Tensor) -> None:
        """The caller holds a target, so its op stays. It is given small inputs from which it makes ``result``."""
        node, data = site.node, [slot for slot, labels in enumerate(site.axes.inputs) if labels is not None]
        like = [spec(node, site.inputs[slot].dtype, result.itemsize, (prod(result.shape),), False) for slot in data]
        stand_in = self._add("StandIn", "stand_in", [result], node, like=like, detail=site)
        self._draft.kept[stand_in] = Why(Reason.FETCHED)
        given = dict(zip(data, stand_in.outputs))
        self._draft.set_inputs(node, [given.get(slot, tensor) for slot, tensor in enumerate(site.inputs)])

    def _slots(self, tensors: Iterable[Tensor], inputs: list[Tensor]) -> dict[Tensor, int]:
        """Add the shapes of ``tensors`` to ``inputs``, and return where each is."""
        slots = {}
        for tensor in tensors:
            shape = self._shape_of(tensor)
            inputs += [shape] * (shape not in inputs)
            slots[tensor] = inputs.index(shape)
        return slots

    def _shape_of(self, wanted: Tensor) -> Tensor:
        """Return the shape of a tensor, from nodes that need no member of a region."""
        for tensor in sort([wanted], lambda t: [s for s in self._sized_by(t) if s not in self._shapes], repr):
            if tensor not in self._shapes:
                self._shapes[tensor] = self._new_shape(tensor)
        return self._shapes[wanted]

    def _sized_by(self, tensor: Tensor) -> list[Tensor]:
        """Return the tensors whose shapes give that of ``tensor``."""
        site = self._sites.get(tensor.node)
        if site is None or None not in site.dims[tensor]:
            return []
        if (model := self._model(site)) is not None:
            return [model]
        return [source for source in site.inputs if None in site.dims.get(source, ())]

    def _model(self, site: Site) -> Tensor | None:
        """Return the tensor whose shape an op is told to give to its output, as gradients often are."""
        if site.axes.shape_slot is None:
            return None
        operand = site.inputs[site.axes.shape_slot]
        is_shape = operand.node.type in ("Shape", "ShapeN") and operand not in self._view.kept
        return self._view.inputs[operand.node][operand.index] if is_shape else None

    def _new_shape(self, tensor: Tensor) -> Tensor:
        node, site = tensor.node, self._sites.get(tensor.node)
        rank = len(tensor.shape if site is None else site.dims[tensor])
        like = [spec(node, "int64", 8, (rank,))]
        if site is None:
            return self._add("Shape", "shape", [tensor], node, like=like).outputs[0]
        sources = self._sized_by(tensor)
        if sources and (self._model(site) or self._has_their_shape(site, tensor)):
            return self._shapes[sources[0]]
        inputs: list[Tensor] = []
        shapes, operands = self._slots(sources, inputs), {}
        for slot, labels in enumerate(site.axes.inputs if None in site.dims[tensor] else ()):
            if labels is None and slot not in site.fixed:
                operands[slot] = len(inputs)
                inputs.append(site.inputs[slot])
        detail = ShapeOf(site, tensor, shapes, operands)
        return self._add("ShapeOf", "shape", inputs, node, like=like, detail=detail).outputs[0]

    def _has_their_shape(self, site: Site, tensor: Tensor) -> bool:
        """Return whether an output has the one shape that all inputs have, but for scalars."""
        labels = site.axes.outputs[tensor.index]
        data = [(source, own) for source, own in zip(site.inputs, site.axes.inputs) if own]
        is_alike = all(own == labels and None in site.dims[source] for source, own in data)
        return is_alike and not site.axes.sizes and len({self._shapes[source] for source, _ in data}) == 1

    def _measure(self, reader: Node) -> None:
        for source, old in zip(self._view.inputs[reader], reader.outputs):
            site = self._sites.get(source.node)
            if site is None and not source.static:  # another input of a ShapeN
                new = self._add("Shape", "shape", [source], reader, like=[old])
            else:
                detail = Measure(reader.type, site.dims[source] if site else source.shape)
                inputs = [self._shape_of(source)] if None in detail.dims and reader.type != "Rank" else []
                new = self._add("Measure", "measured", inputs, reader, like=[old], detail=detail)
            self._tensors[old], self._nodes[reader] = new.outputs[0], new

    def finish(self, measuring: Iterable[Node]) -> View:
        view, draft = self._view, self._draft
        for reader in dict.fromkeys(measuring):
            self._measure(reader)
        for node in (*view.nodes, *self._added):
            if not self._tensors.keys().isdisjoint(draft.inputs(node)):
                draft.set_inputs(node, [self._tensors.get(tensor, tensor) for tensor in draft.inputs(node)])
            if not self._nodes.keys().isdisjoint(draft.controls(node)):
                draft.set_controls(node, [self._nodes.get(other, other) for other in draft.controls(node)])
        # The update of a reference variable will be made to wait for the loops that read it.
        guards: dict[Node | None, list[Node]] = {}
        for node in self._added:
            for op in (op for variable in self._watches[node] for op in view.waiters[variable]):
                if (update := view.graph.by_op.get(op)) not in view.forward:
                    guards.setdefault(update, []).append(node)
        draft.reorder(lambda node: guards.get(node, ()))
        # A loop that gives the loss brings the start of the backward pass forward, and no copy of that was checked.
        forward = [node for node in self._added if draft.is_forward(node)]
        for node in reach(
            forward, lambda node: [other for other in draft.predecessors(node) if other not in view.forward]
        ):
            if not draft.is_forward(node):
                draft.bring_forward(node)
                draft.kept.setdefault(node, Why(Reason.BACKWARD))
        tied = view.tied | {new for old, new in self._tensors.items() if view.tied.intersection(view.behind[old])}
        return without_unread(draft.finish(watches=self._watches, tied=tied))
