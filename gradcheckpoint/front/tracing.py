"""``function``: a ``tf.function`` whose traces are rewritten."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import CheckpointWarning, ConfigError
from gradcheckpoint.front import finished
from gradcheckpoint.front.options import Options, parse_options
from gradcheckpoint.ir.graph import ASSUMED_SIZE
from gradcheckpoint.read.shapes import Guess, Sample, has_open_length
from gradcheckpoint.report import Report
from gradcheckpoint.tf import hooks, names, private, private_trace
from gradcheckpoint.tf.private_tape import hide_from_autograph

Shape = tuple[int, ...]


@hide_from_autograph
def function(
    step: Any = None,
    *,
    memory: Any = None,
    scopes: Any = None,
    shapes: Any = None,
    keep: Any = None,
    device: Any = None,
    chunk: bool = True,
    **arguments: Any,
) -> Any:
    """Return ``tf.function(step)``, in which the gradients recompute activations instead of keeping them.

    Each trace is searched for ``tape.gradient`` and ``tf.gradients``, in nested functions and replicas too, and is
    rewritten before it first runs. The result's ``report`` is that of the latest rewrite, or None before the first.
    It is also a decorator, with or without arguments.

    Args:
        step: The function that takes the gradients, and usually applies them.
        memory: As for ``rewrite``.
        scopes: As for ``rewrite``.
        shapes: Sizes for unknown dimensions, keyed by argument name. By default, those of the call that is traced.
        keep: The names of tensors that are never recomputed.
        device: As for ``rewrite``.
        chunk: As for ``rewrite``.
        **arguments: Those of ``tf.function``, such as ``jit_compile`` and ``input_signature``.
    """
    options = parse_options(memory, scopes, shapes, keep, device, chunk)
    if step is None:
        return functools.partial(_function, options=options, arguments=arguments)
    return _function(step, options, arguments)


def _function(step: Any, options: Options, arguments: dict[str, Any]) -> Any:
    if not callable(step):
        raise ConfigError(f"step must be a function; got {step!r:.80}. Options go by keyword, as in memory='auto'")
    latest: deque[Report] = deque(maxlen=1)
    rewriter = Rewriter(options, latest.append)
    result = tf.function(rewriter.wrap(step), **arguments)

    # TensorFlow makes the function of a bound method from the class of the unbound one.
    class Function(type(result)):  # type: ignore[misc]
        autograph_info__ = None  # AutoGraph leaves a call of it alone, as it does one of its base

        @property
        def report(self) -> Report | None:
            """The report of the latest rewrite, or None before the first."""
            return latest[-1] if latest else None

        def __call__(self, *values: Any, **keywords: Any) -> Any:
            with rewriter.called_with((values, keywords)):
                return super().__call__(*values, **keywords)

    result.__class__ = Function
    return result


class Rewriter:
    """Rewrites, with one set of options, each trace in which a step that it has wrapped is called."""

    def __init__(self, options: Options, on_report: Callable[[Report], None]) -> None:
        given = [*options.keep, *(key for key, _ in options.shapes)]
        if not all(isinstance(item, str) for item in given):
            raise ConfigError("keep= and shapes= take names here, as each trace makes tensors of its own")
        self.options, self.on_report = options, on_report
        self._call = threading.local()
        self._seen: dict[int, Shape] = {}  # for each tensor among the arguments, the largest shape that was traced

    @contextlib.contextmanager
    def called_with(self, arguments: Any) -> Iterator[None]:
        """Plan for the sizes of these values, if a trace is made meanwhile."""
        self._call.arguments = arguments
        try:
            yield
        finally:
            self._call.arguments = None

    def wrap(self, step: Callable[..., Any], inputs: Callable[..., dict[str, tf.Tensor]] | None = None) -> Any:
        """Return ``step``, but with its traces rewritten. ``inputs`` gives more names to tensors of its arguments."""

        def wrapper(*values: Any, **keywords: Any) -> Any:
            with self._tracing(values, keywords, inputs):
                return wrapper.__wrapped__(*values, **keywords)  # type: ignore[attr-defined]  # AutoGraph swaps it

        return private_trace.make_decorator(step, wrapper)

    @contextlib.contextmanager
    def _tracing(self, values: Any, keywords: Any, inputs: Any) -> Iterator[None]:
        graph = tf.compat.v1.get_default_graph()
        if tf.inside_function():
            hooks.check_trace_end()
            hooks.check_traced_gradients()
        if tf.executing_eagerly() or not private_trace.is_being_traced(graph):
            if not tf.inside_function():  # AutoGraph tries a loop's body in a graph that it throws away
                message = "the step is not traced as a tf.function, so nothing is recomputed; use recompute_grad there"
                warnings.warn(message, CheckpointWarning, stacklevel=4)
            yield
            return
        # The replicas of a strategy call the step once each, in one graph.
        trace = finished.after_rewrite(graph, self, _Trace(self, graph))
        trace.add_inputs(self._sizes((values, keywords)), inputs(*values, **keywords) if inputs else {})
        _traces.append(trace)
        try:
            with _patches.applied(), tf.variable_creator_scope(_create_variable):
                yield
        finally:
            _traces.remove(trace)

    def _sizes(self, arguments: Any) -> list[tuple[tf.Tensor, Shape]]:
        """Return sizes for the traced arguments that lack them: those of the call, or else of earlier traces."""
        traced, actual = _arrays(arguments), _arrays(getattr(self._call, "arguments", None))
        sizes = []
        for number, tensor in enumerate(traced):
            if not hasattr(tensor, "op") or not isinstance(tensor, tf.Tensor):  # a variable, or a constant
                continue
            if tensor.shape.is_fully_defined():
                shape = tuple(tensor.shape.as_list())
                self._seen[number] = max(shape, self._seen.get(number, shape), key=_elements)
                continue
            known = [self._seen[number]] if number in self._seen else []
            if len(actual) == len(traced) and tf.TensorShape(actual[number].shape).is_fully_defined():
                known.append(tuple(tf.TensorShape(actual[number].shape).as_list()))
            known = [shape for shape in known if tensor.shape.is_compatible_with(shape)]
            if known:
                largest = max(known, key=_elements)
                sizes.append((tensor, Sample(largest) if has_open_length(tensor) else largest))
        return [*_guesses(arguments), *sizes]  # the later size for a tensor wins


def _guesses(arguments: Any) -> Iterator[tuple[tf.Tensor, Shape]]:
    """Size the values of ragged and sparse arguments. What is unknown is the length of each row, and not of all."""
    for value in tf.nest.flatten(arguments):
        if isinstance(value, tf.RaggedTensor):
            parts, ragged_axes = [value.flat_values], value.ragged_rank
        elif isinstance(value, tf.SparseTensor):
            parts, ragged_axes = [value.indices, value.values], 1
        else:
            continue
        for part in parts:
            if hasattr(part, "op") and value.shape.rank and part.shape.rank and part.shape.as_list()[0] is None:
                rows, rest = value.shape.as_list()[0] or ASSUMED_SIZE, part.shape.as_list()[1:]
                yield part, Guess((rows * ASSUMED_SIZE**ragged_axes, *(size or ASSUMED_SIZE for size in rest)))


def _arrays(structure: Any) -> list[Any]:
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if hasattr(leaf, "shape") and hasattr(leaf, "dtype")]


def _elements(shape: Shape) -> int:
    return tf.TensorShape(shape).num_elements()


class _Trace:
    """One trace of a step, with the functions that are traced inside it."""

    def __init__(self, rewriter: Rewriter, graph: tf.Graph) -> None:
        self.rewriter, self.graph = rewriter, graph
        self.key = object()  # a nested function is traced anew for it, so that no other caller shares the edits
        self.job = finished.Job(self.key, self._options, self._note_report)
        self._around = _traces_around(graph)
        self._is_rewritten = False
        self._sizes: list[tuple[tf.Tensor, Shape]] = []
        self._named: dict[str, list[tf.Tensor]] = {}
        self._unfound = {*rewriter.options.keep, *(key for key, _ in rewriter.options.shapes)}

    def add_inputs(self, sizes: list[tuple[tf.Tensor, Shape]], named: dict[str, tf.Tensor]) -> None:
        self._sizes += sizes
        for name, tensor in named.items():
            self._named.setdefault(name, []).extend([tensor] if hasattr(tensor, "op") else [])

    def _note_report(self, report: Report) -> None:
        for trace in (self, *self._around):
            trace._is_rewritten = True
            trace.rewriter.on_report(report)

    def _options(self, graph: tf.Graph) -> Options:
        options = self.rewriter.options
        sizes = [(found, shape) for tensor, shape in self._sizes for found in _seen_in(graph, tensor)]
        sizes = [(tensor, shape) for tensor, shape in sizes if tensor.shape.is_compatible_with(shape)]
        for name, shape in options.shapes:
            sizes += [(tensor, _filled(tensor.shape, shape)) for tensor in self._find(graph, name, "shapes")]
        keep = [tensor for name in options.keep for tensor in self._find(graph, name, "keep")]
        keys = [(found.name, key) for key, named in self._named.items() for x in named for found in _seen_in(graph, x)]
        return replace(options, shapes=tuple(sizes), keep=tuple(keep), keys=tuple(keys))

    def _find(self, graph: tf.Graph, name: str, role: str) -> list[tf.Tensor]:
        """Return what ``name`` means in ``graph``, which need not be the only graph with gradients."""
        outer = self._named.get(name) or _lookup(self.graph, name, role)
        found = [inner for tensor in outer for inner in _seen_in(graph, tensor)] or _lookup(graph, name, role)
        if outer or found:
            self._unfound.discard(name)
        elif graph is self.graph and name in self._unfound:
            self._refuse(name)
        return found

    def _refuse(self, name: str) -> None:
        role = "keep" if name in self.rewriter.options.keep else "shapes"
        if self._named and role == "shapes":
            raise ConfigError(f"shapes: the step has no input named {name!r:.80}; it has {', '.join(self._named)}")
        names.tensor_of(self.graph, name, role)

    def __call__(self) -> None:
        """Check the trace when it has ended."""
        if not self._is_rewritten:
            message = "the step uses no result of tape.gradient or tf.gradients, so nothing is recomputed"
            warnings.warn(message, CheckpointWarning, stacklevel=2)
            return
        for name in sorted(self._unfound):
            self._refuse(name)


def _filled(traced: tf.TensorShape, given: Shape) -> Shape:
    """A size that a trace knows, such as that of a last, smaller batch, overrides the one given."""
    if traced.rank != len(given):
        return given
    return tuple(size if known is None else known for known, size in zip(traced.as_list(), given))


def _lookup(graph: tf.Graph, name: str, role: str) -> list[tf.Tensor]:
    try:
        graph.as_graph_element(name)
    except (KeyError, ValueError):
        return []
    return [names.tensor_of(graph, name, role)]


def _seen_in(graph: tf.Graph, tensor: tf.Tensor) -> list[tf.Tensor]:
    """Return what stands for ``tensor`` in a graph that is nested in its own: its capture, or an argument so named."""
    if tensor.graph is graph:
        return [tensor]
    captures = [inner for outer, inner in graph.captures if outer is tensor]
    return captures or [inner for inner in graph.inputs if inner.name == tensor.name]


_traces: list[_Trace] = []  # those in progress, on any thread


def _traces_around(graph: tf.Graph) -> list[_Trace]:
    """Return the traces that ``graph`` is part of, from the innermost."""
    current = _traces[::-1]
    return [trace for outer in private.enclosing_graphs(graph) for trace in current if trace.graph is outer]


def _note_gradients(targets: Sequence[Any], gradients: Any) -> None:
    graph = tf.compat.v1.get_default_graph()
    losses = [target for target in targets if getattr(target, "graph", None) is graph]
    traces = _traces_around(graph)
    if losses and traces and private_trace.is_being_traced(graph):
        finished.rewrite_later(traces[0].job, losses, gradients)


def _cache_key() -> object:
    traces = () if tf.executing_eagerly() else _traces_around(tf.compat.v1.get_default_graph())
    return traces[0].key if traces else None


def _create_variable(create: Callable[..., Any], **arguments: Any) -> Any:
    variable = create(**arguments)
    graph = tf.compat.v1.get_default_graph()
    if private_trace.causes_retrace(variable) and private_trace.is_being_traced(graph):
        finished.discard(graph)
    return variable


_patches = private_trace.Patches(_note_gradients, _cache_key)
