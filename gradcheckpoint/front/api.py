"""``gradients``, ``rewrite``, ``analyze``, ``largest_fit`` and ``installed``."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import CheckpointWarning, ConfigError
from gradcheckpoint.front import finished
from gradcheckpoint.front import options as options_module
from gradcheckpoint.front.largest import find_largest
from gradcheckpoint.front.options import Options, parse_options, with_size
from gradcheckpoint.front.pipeline import analyze_request
from gradcheckpoint.front.request import Analysis, Request
from gradcheckpoint.read.reader import InsideLoopError
from gradcheckpoint.report import Report
from gradcheckpoint.tf import differentiate, hooks, names, private, private_trace
from gradcheckpoint.tf.private_tape import hide_from_autograph

_PLAIN_SIGNATURE = inspect.signature(private.plain_gradients)


@hide_from_autograph
def rewrite(
    loss: Any,
    targets: Any,
    *,
    memory: Any = None,
    scopes: Any = None,
    shapes: Any = None,
    keep: Any = None,
    device: Any = None,
    chunk: bool = True,
) -> Report:
    """Edit the graph in place, so that ``targets`` recompute activations instead of keeping them.

    Call it before a session first runs the graph: a session ignores later edits. After an error the graph computes
    what it did before. Inside a ``tf.function``, the whole step is rewritten when its trace ends.

    Args:
        loss: The tensor that was differentiated, or a list of them.
        targets: What a training step fetches: gradients in any nesting, or a train op.
        memory: None follows the scopes only. ``"auto"`` finds the least memory for one more forward pass, ``"min"``
            the least by nested recomputation. Bytes, ``"6GiB"`` or ``"50%"`` finds the least compute that fits.
            ``"16GiB total"`` also counts variables and inputs, and ``"fit"`` takes that total from the allocator.
        scopes: A regular expression or a list of them. Each distinct match at the start of op names is a scope.
        shapes: Sizes for unknown dimensions, keyed by tensor or name. They steer the plan only.
        keep: Tensors that are never recomputed, such as a state that will be fed.
        device: ``"cpu"`` or ``"gpu"``: where the ops without a placement will run. By default, on this machine.
        chunk: Whether ``memory`` may also run the ops around the largest tensors in pieces.
    """
    request = _request(loss, targets, parse_options(memory, scopes, shapes, keep, device, chunk))
    analysis = _analyze(request)
    if private_trace.is_being_traced(analysis.graph):
        _rewrite_later(request, _ignore, warns=False)
        return analysis.report
    analysis.apply()
    if not (analysis.changes and private.open_sessions(analysis.graph)):
        return analysis.report
    message = (
        "a session is open on this graph. If it has run since the gradients were made, even only to initialize the "
        "variables, it ignores this rewrite and saves nothing. Rewrite first, and open the session afterwards"
    )
    warnings.warn(message, CheckpointWarning, stacklevel=2)
    return replace(analysis.report, notes=(*analysis.report.notes, message))


@hide_from_autograph
def analyze(
    loss: Any,
    targets: Any,
    *,
    memory: Any = None,
    scopes: Any = None,
    shapes: Any = None,
    keep: Any = None,
    device: Any = None,
    chunk: bool = True,
) -> Report:
    """Return the report that ``rewrite`` would, and leave the graph untouched."""
    return _analyze(_request(loss, targets, parse_options(memory, scopes, shapes, keep, device, chunk))).report


@hide_from_autograph
def largest_fit(
    loss: Any,
    targets: Any,
    *,
    shapes: Any,
    memory: Any,
    scopes: Any = None,
    keep: Any = None,
    device: Any = None,
    chunk: bool = True,
) -> int:
    """Return the largest integer that fits ``memory`` in place of each None in ``shapes``. The graph is untouched.

    With ``shapes={"ids": (None, 512)}`` that is a batch size, and with ``(1, None)`` a length. ``memory`` is a size, a
    total or ``"fit"``. The other arguments are those of ``rewrite``. If not even 1 fits, ``BudgetError`` says why.
    """
    request = _request(loss, targets, Options())

    def request_for(size: int) -> Request:
        return replace(request, options=parse_options(memory, scopes, with_size(shapes, size), keep, device, chunk))

    with _outside_loops():
        size, doubts = find_largest(request_for)
    for message in doubts:
        warnings.warn(message, CheckpointWarning, stacklevel=2)
    return size


@hide_from_autograph
def gradients(ys: Any, xs: Any, grad_ys: Any = None, *arguments: Any, **options: Any) -> list[Any]:
    """Return what ``tf.gradients`` does, computed in less memory.

    Takes every argument of ``tf.gradients``, and the options of ``rewrite``.
    """
    own = parse_options(**{name: options.pop(name) for name in options_module.NAMES if name in options})
    return _gradients(own, (ys, xs, grad_ys, *arguments), options)


@hide_from_autograph
def gradients_from_checkpoints(
    ys: Any, xs: Any, grad_ys: Any, checkpoints: Sequence[tf.Tensor], **arguments: Any
) -> list[Any]:
    """Return gradients that recompute all but ``checkpoints``. For hosts; not public."""
    return _gradients(parse_options(keep=list(checkpoints)), (ys, xs, grad_ys), arguments, only_keep=True)


def rewrite_request(request: Request) -> Report:
    """Rewrite a step of a session's graph whose options are parsed already. For hosts; not public."""
    analysis = _analyze(request)
    analysis.apply()
    return analysis.report


@contextlib.contextmanager
def installed(
    *,
    memory: Any = None,
    scopes: Any = None,
    shapes: Any = None,
    keep: Any = None,
    device: Any = None,
    chunk: bool = True,
) -> Iterator[list[Report]]:
    """Send ``tf.gradients``, and the v1 optimizers that call it, through ``gradients`` with these options.

    Yields a list that gains a report for each call. The patch is process-wide while it lasts.
    """
    options = parse_options(memory, scopes, shapes, keep, device, chunk)
    reports: list[Report] = []

    @hide_from_autograph
    def patched(*arguments: Any, **keywords: Any) -> list[Any]:
        return _gradients(options, arguments, keywords, reports.append)

    hooks.check_optimizers()
    with private.replacing_gradients(patched):
        yield reports


def _ignore(report: Report) -> None:
    pass


def _gradients(
    options: Options,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    on_report: Callable[[Report], None] = _ignore,
    only_keep: bool = False,
) -> list[Any]:
    call = _PLAIN_SIGNATURE.bind(*arguments, **keywords).arguments
    if differentiate.is_nested():  # a gradient function takes gradients of its own; the outer call rewrites them
        return private.plain_gradients(**call)
    taken = differentiate.differentiate(call)
    targets = _elements(taken.results)
    if not targets:
        return taken.results
    request = Request(taken.losses, targets, options, taken.sources, taken.variables, only_keep)
    if private_trace.is_being_traced(taken.losses[0].graph):
        _rewrite_later(request, on_report)
        return taken.results
    analysis = _analyze(request, stacklevel=4)
    analysis.apply()
    on_report(analysis.report)
    return taken.results


def _rewrite_later(request: Request, on_report: Callable[[Report], None], warns: bool = True) -> None:
    hooks.check_trace_end()
    options = request.options
    key = options.memory, options.scopes, options.device, options.chunk, request.only_keep
    job = finished.Job(key, lambda graph: options, on_report, request.only_keep, warns)
    finished.rewrite_later(job, request.losses, request.targets)


@contextlib.contextmanager
def _outside_loops() -> Iterator[None]:
    try:
        yield
    except InsideLoopError as error:
        raise ConfigError(f"{error} is made inside a while_loop; pass a loss and targets from outside it") from None


def _analyze(request: Request, stacklevel: int = 3) -> Analysis:
    with _outside_loops():
        analysis = analyze_request(request)
    for message in analysis.warnings:
        warnings.warn(message, CheckpointWarning, stacklevel=stacklevel)
    return analysis


def _elements(structure: Any) -> list[Any]:
    """Return the leaves of ``structure``, with a sparse gradient as its tensors, and without None."""
    flat = tf.nest.flatten(structure)
    parts = ((x.values, x.indices, x.dense_shape) if isinstance(x, tf.IndexedSlices) else (x,) for x in flat)
    return [part for group in parts for part in group if part is not None]


def _request(loss: Any, targets: Any, options: Options) -> Request:
    losses, wanted = _elements(loss), _elements(targets)
    if not losses or not wanted:
        raise ConfigError(f"{'targets' if losses else 'loss'} holds no tensor or op")
    if any(tf.is_tensor(item) and hasattr(item, "numpy") and not hasattr(item, "op") for item in losses):
        raise ConfigError("loss is an eager tensor, so there is no graph to rewrite; use gradcheckpoint.recompute_grad")
    if all(isinstance(item, tf.Variable) for item in wanted):
        message = "targets holds only variables, so nothing is saved. Pass their gradients or the train op"
        warnings.warn(message, CheckpointWarning, stacklevel=3)
    graph = next((item.graph for item in (*losses, *wanted) if hasattr(item, "graph")), None)
    graph = graph or tf.compat.v1.get_default_graph()
    return Request(
        [names.tensor_of(graph, item, "loss") for item in losses],
        [names.element_of(graph, item, "targets") for item in wanted],
        options,
    )
