"""How the time and the memory of each stage grow, from a usual size of network to ten times that.

Time is this process's CPU time. Memory is the peak of Python's and NumPy's allocations, in a run of its own, as tracing
them is slow.
"""

from __future__ import annotations

import contextlib
import gc
import json
import multiprocessing
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gradcheckpoint
from tools.benchmarks.ruler import Row, Settings

FACTOR = 10
STAGES = ("parse", "build", "scopes", "auto", "budget")

Layers = dict[str, dict[str, Any]]
Work = Callable[[], object]

_MEMORY = {"scopes": None, "auto": "auto", "budget": "50%"}
_LINEAR = {"class": "linear", "n_out": 32, "activation": "tanh"}
_BATCH, _TIME = 32, 200
_LEAST_SECONDS = 0.2  # quicker work is repeated, if it can be


def _stack(size: int, layer: Callable[[int], dict[str, Any]]) -> Layers:
    return {f"l{i}": {"from": f"l{i - 1}" if i else "data", **layer(i)} for i in range(size)}


def chain(size: int) -> Layers:
    """Linear layers, one after another."""
    return _stack(size, lambda i: _LINEAR)


def skips(size: int) -> Layers:
    """A U-Net: each layer of the second half also reads its mirror in the first."""
    return _stack(size, lambda i: {**_LINEAR, "from": [f"l{i - 1}", f"l{size - 1 - i}"]} if 2 * i > size else _LINEAR)


def conds(size: int) -> Layers:
    """Layers with dropout and weight noise, each under a ``cond``."""
    return _stack(size, lambda i: {**_LINEAR, "with_bias": False, "dropout": 0.1, "param_variational_noise": 0.1})


def loops(size: int) -> Layers:
    """LSTMs, each a ``while_loop``."""
    return _stack(size, lambda i: {"class": "rec", "n_out": 32})


def wide(size: int) -> Layers:
    """One layer that adds up branches, which all read the same layer."""
    branches = {f"l{i}": {**_LINEAR, "from": "first"} for i in range(size)}
    return {"first": _LINEAR, **branches, "sum": {"class": "combine", "kind": "add", "from": list(branches)}}


# Each with its usual number of layers.
NETWORKS = {"chain": (chain, 24), "skips": (skips, 24), "conds": (conds, 12), "loops": (loops, 6), "wide": (wide, 24)}


def config_of(layers: Layers, *, marked: bool) -> dict[str, Any]:
    """If ``marked``, each of the layers is a scope."""
    network = {name: {**layer, "gradient_checkpoint": marked} for name, layer in layers.items()}
    network["output"] = {"class": "softmax", "from": list(layers)[-1], "loss": "ce"}
    return {"extern_data": {"data": {"dim": 32}, "classes": {"dim": 8, "sparse": True}}, "network": network}


def _seconds(work: Work, repeatable: bool) -> float:
    start, runs = time.process_time(), 0
    while not runs or (repeatable and time.process_time() - start < _LEAST_SECONDS):
        work()
        runs += 1
    return (time.process_time() - start) / runs


def _peak_bytes(work: Work) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _in_fork(work: Callable[[], Any]) -> Any:
    """Run ``work`` on a copy of this process, so that one graph serves several rewrites."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(work()))
    child.start()
    sender.close()  # so that a child that fails ends the wait
    result = receiver.recv()
    child.join()
    return result


def _cost(measure: str, stage: str, work: Work) -> float:
    gc.collect()
    return _in_fork(lambda: _seconds(work, stage not in _MEMORY) if measure == "time" else _peak_bytes(work))


def works(layers: Layers, stages: Sequence[str]) -> Iterator[tuple[str, Work]]:
    """Yield each stage with its work. Rewrites may share a graph."""
    import tensorflow as tf

    from gradcheckpoint.network import build, load

    def rewrites(marked: bool, names: list[str]) -> Iterator[tuple[str, Work]]:
        network = build(config_of(layers, marked=marked))
        train_op = network.minimize(tf.compat.v1.train.AdamOptimizer())
        shapes = network.shapes(_BATCH, _TIME)

        def rewrite(memory: str | None) -> None:
            with contextlib.suppress(gradcheckpoint.BudgetError):  # finding that out is a search too
                gradcheckpoint.rewrite(network.loss, train_op, memory=memory, shapes=shapes)

        for name in names:
            yield name, lambda name=name: rewrite(_MEMORY[name])

    if "parse" in stages:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.json")
            path.write_text(json.dumps(config_of(layers, marked=True)))
            yield "parse", lambda: load(path)
    if "build" in stages:
        config = load(config_of(layers, marked=True))
        yield "build", lambda: build(config)
    if "scopes" in stages:
        yield from rewrites(True, ["scopes"])
    if planned := [name for name in ("auto", "budget") if name in stages]:
        yield from rewrites(False, planned)


def network(name: str, small: bool) -> tuple[Callable[[int], Layers], int]:
    """Return the function that makes a network's layers, and their usual number."""
    make, size = NETWORKS[name]
    return make, 2 if small else size


def measure(sized: tuple[Callable[[int], Layers], int], variant: str, settings: Settings) -> list[Row]:
    """Return a row for each stage. ``variant`` is ``time`` or ``memory``."""
    make, size = sized
    for _, work in works(make(3), STAGES):  # imports and caches must not count for the usual size
        work()
    usual, large = (
        {stage: _cost(variant, stage, work) for stage, work in works(make(layers), STAGES)}
        for layers in (size, FACTOR * size)
    )
    return [{"mode": stage, "cost": cost, "growth": cost / usual[stage]} for stage, cost in large.items()]
