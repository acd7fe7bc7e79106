"""Turn ``memory=`` into the bytes that one step may take, and say where that budget might not hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradcheckpoint.analysis.view import View
from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front.options import Options
from gradcheckpoint.front.request import Request
from gradcheckpoint.ir.graph import Graph, Tensor
from gradcheckpoint.ir.loops import Held
from gradcheckpoint.machine.allocator import Resident
from gradcheckpoint.read.compiled_calls import closed_calls
from gradcheckpoint.read.machine import allocator_limit
from gradcheckpoint.read.resident import find_resident
from gradcheckpoint.read.shapes import has_open_length
from gradcheckpoint.report.floor import resident_in_words
from gradcheckpoint.sizes import format_bytes

_MOST_NAMED = 5


@dataclass(frozen=True)
class Budget:
    """The most bytes that the step may allocate. For a total, that is what ``resident`` leaves, which may be none."""

    nbytes: int
    resident: Resident | None = None

    def notes(self) -> list[str]:
        """Return a sentence on how a total is shared out."""
        if self.resident is None:
            return []
        total = format_bytes(self.nbytes + sum(self.resident))
        return [f"of the total of {total}, {resident_in_words(self.resident)} leave {format_bytes(self.nbytes)}"]


def budget_of(request: Request, view: View, plain_peak: int) -> Budget | None:
    """Return the budget of a request, or None if it has a goal or only scopes."""
    memory = request.options.memory
    if memory is None or memory.goal:
        return None
    if memory.share is not None:
        return Budget(int(memory.share * (request.whole_peak or plain_peak)))
    nbytes = memory.nbytes or allocator_limit(view.machine)
    if not memory.is_total:
        return Budget(nbytes)
    resident = resident_of(request, view)
    return Budget(nbytes - sum(resident), resident)


def resident_of(request: Request, view: View) -> Resident:
    """Return what the device holds before the step starts."""
    return find_resident(request.graph, view.graph, view.forward, view.folded, view.machine)


def check_sizes(graph: Graph, options: Options) -> None:
    """Refuse a budget in bytes if the size of an input is not known."""
    memory = options.memory
    if memory is not None and not (memory.goal or memory.share) and graph.assumed:
        listed = ", ".join(
            f"{_key(t, options)} {t.real.shape if t.real is not None else ''}" for t in graph.assumed[:20]
        )
        raise ConfigError(f"a budget in bytes needs the size of every input. Give shapes= for {listed}")


def doubts(request: Request, view: View, budget: Budget | None) -> list[str]:
    """Return a warning for each cause for which the step may take more memory than its plan says."""
    graph, options, found = view.graph, request.options, []
    if budget is not None:
        guessed = [t for t in (*graph.assumed, *graph.unknown) if t.shape or isinstance(t, Held) or t in graph.assumed]
        found += _guesses("the budget may not hold", guessed, options)
        if not view.machine.compiles and (calls := [n for n in closed_calls(graph) if n not in view.workspaces]):
            listed = ", ".join(node.name for node in calls[:_MOST_NAMED]) + " and others" * (len(calls) > _MOST_NAMED)
            found.append(f"the budget may not hold, as the memory that is taken inside {listed} is not known")
    elif options.memory is not None:
        # The batch size hardly changes the best plan, but the length of a sequence does.
        varying = [t for t in graph.assumed if t.name in dict(options.keys) and has_open_length(t.real)]
        found += _guesses("the plan may not suit the data", varying, options)
    if budget and budget.resident and not any(node.effect for node in view.nodes if node not in view.forward):
        found.append(
            "the total may not hold, as the step has no update: the optimizer's temporaries are not counted, nor are "
            "slots that it has yet to make. Rewrite the train op, and not the gradients"
        )
    return found


def too_little_room(budget: Budget | None, peak: int, room: int) -> list[str]:
    """Return a warning if the tensors of the best plan fit in the budget, but not with the holes between them."""
    if budget is None or room <= max(budget.nbytes, 0):
        return []
    return [
        f"the budget of {format_bytes(budget.nbytes)} may not hold. The step's tensors take at most "
        f"{format_bytes(peak)}, but with the holes that they leave in the allocator's memory, it may need "
        f"{format_bytes(room)}. No plan that needs less was found, so leave that much room or use a smaller batch"
    ]


def _guesses(risk: str, tensors: Sequence[Tensor], options: Options) -> list[str]:
    guessed = set(tensors)
    causes = [tensor for tensor in tensors if isinstance(tensor, Held) or guessed.isdisjoint(tensor.node.inputs)]
    if not causes:
        return []
    listed = ", ".join(f"{_key(tensor, options)} {list(tensor.shape)}" for tensor in causes[:_MOST_NAMED])
    more = f" and {len(causes) - _MOST_NAMED} more" if len(causes) > _MOST_NAMED else ""
    if all(isinstance(tensor, Held) for tensor in causes):  # A loop's length is no tensor, and so has no key.
        remedy = "Give each loop a maximum_iterations, or size its inputs in shapes="
    else:
        remedy = "Give the largest in shapes= under these names"
    return [f"{risk}, as these sizes are guesses: {listed}{more}. {remedy}"]


def _key(tensor: Tensor, options: Options) -> str:
    """Return the key under which ``shapes=`` takes the size of ``tensor``."""
    return dict(options.keys).get(tensor.name, tensor.name)
