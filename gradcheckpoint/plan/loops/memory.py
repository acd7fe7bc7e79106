"""The memory and the time that loops take: each body is simulated once, and its stacks are multiplied by its trips."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import replace

from gradcheckpoint.analysis.calls import with_calls
from gradcheckpoint.analysis.keeps import keep_loose_draws
from gradcheckpoint.analysis.tables import Wishes, with_tables
from gradcheckpoint.analysis.view import LoopMemory, Table, View
from gradcheckpoint.ir.graph import Node, Tensor
from gradcheckpoint.ir.loops import CARRIED, Held, Loop, Stack, all_loops, unwrapped
from gradcheckpoint.machine.costs import overlapping
from gradcheckpoint.plan.timeline import Schedule, Timeline


def with_bodies(view: View, wishes: Wishes) -> View:
    """Return ``view`` with a view of each loop's body, and with what the loops hold and cost."""
    loops = all_loops(view.graph)
    graphs = [view.graph, *(loop.body for loop in loops)] if loops else []
    # TensorFlow prunes a list that nothing reads.
    read = {tensor for graph in graphs for node in graph.nodes for tensor in graph.inputs[node]}
    dropped = frozenset(s for loop in loops for s in loop.stacks if s.index is not None and s.held not in read)
    # Inner loops come first, so these tables have all that a body needs when its turn comes.
    nbytes: dict[Tensor, int] = {}
    costs: Table[Node, float] = Table(0.0)
    memory, bodies = LoopMemory(nbytes, costs, dropped), {}
    for loop in loops:
        bodies[loop] = body = _analyze_body(loop, View(loop.body, view.machine, loops=memory), wishes)
        costs[loop.node] = loop.trips * sum(cost_of(loop, body, node) for node in body.nodes)
        nbytes.update(stack_sizes(loop, body, loop.stacks, dropped))
        if loop.working is not None:
            nbytes[loop.working] = _working_bytes(loop, body)
    return replace(view, loops=memory, bodies=bodies)


def _analyze_body(loop: Loop, body: View, wishes: Wishes) -> View:
    parts = loop.parts
    wishes = replace(wishes, patterns=wishes.patterns if loop.forward is None else (), fed=(), differentiated=())
    body = with_tables(replace(body, forward=frozenset((*body.nodes, *parts))), wishes, parts)
    body = with_calls(body, loop.calls)
    return body if loop.forward else replace(body, kept=keep_loose_draws(body, wishes.is_loose_draw))


def cost_of(loop: Loop, body: View, node: Node) -> float:
    """Return the time that one run of a node of the body takes."""
    return sum(body.uses[part].cost for part in loop.ops_of(node))


def _working_bytes(loop: Loop, body: View) -> int:
    """Return the peak of one iteration, without what the loop's inputs and its stacks account for."""
    pushes = {stack.push for stack in loop.stacks}
    nodes = [node for node in body.nodes if node.op not in pushes]
    given = [t for n in nodes if n.type in (CARRIED, "StackPopV2", "TensorListPopBack") for t in body.uses[n].makes]
    given += [buffer for stack in loop.stacks for buffer in body.behind[stack.value] if isinstance(buffer, Held)]
    sizes: Table[Tensor, int] = Table(0, {**body.sizes, **dict.fromkeys(given, 0)})
    # The timeline counts one workspace at a time, but nothing in a body is gated.
    workspaces = [body.uses[part].scratch for node in nodes for part in loop.ops_of(node) if "CPU" in part.device]
    others = overlapping(workspaces, body.machine) - max(workspaces, default=0)
    return Timeline(Schedule.of(replace(body, sizes=sizes), nodes)).peak + others


def twins(loop: Loop, body: View) -> dict[Tensor, Tensor]:
    """Return, for each buffer that the next iteration starts with, the loop variable that it then is."""
    return {
        body.behind[slot.following][0]: slot.inside
        for slot in loop.slots
        if slot.following is not None and len(body.behind[slot.following]) == 1 and body.behind[slot.inside]
    }


def stack_sizes(loop: Loop, body: View, stacks: Iterable[Stack], dropped: Container[Stack]) -> dict[Tensor, int]:
    """Return the bytes of each stack. A stack holds its values without copying them, so each buffer counts once."""
    twin, sizes = twins(loop, body), dict[Tensor, int]()
    counted = {slot.inside for slot in loop.slots if slot.following and unwrapped(slot.following) is slot.inside}
    for stack in stacks:
        fresh = {twin.get(buffer, buffer) for buffer in body.behind[stack.value] if stack not in dropped} - counted
        counted |= fresh
        sizes[stack.held] = loop.trips * sum(body.sizes[buffer] for buffer in fresh)
    return sizes
