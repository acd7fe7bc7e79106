"""Random training graphs. A ``Recipe`` is plain data, so its ``repr`` is a whole bug report."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

import gradcheckpoint
from tools import changing_steps, fused_steps, runtimes, same_draws

v1 = tf.compat.v1
ROWS, WIDTH, WORDS, KERNELS = 260, 4, 6, 3  # with so many rows, a mask is large enough to be packed
PICKS = 6

# A step is (name, pick) or (name, pick, steps). `pick` chooses a weight, an earlier tensor or a variant.
OPS = """dense dense fused tanh gelu relu add multiply concat reshape softmax norm maximum top_k stop custom
    dropout dropout noise noise count state state python embed embed half double feed
    select pool batch_norm slice power product shift memory stateless stateless""".split()  # noqa: SIM905
OPS += fused_steps.NAMES
BLOCKS = """scope scope scope scope scope scope scope scope scope_keeping_draws exclude exclude named named device
    cond cond cond case loop loop sequence call device""".split()  # noqa: SIM905
LOOPS = {"loop", "sequence", "scan"}
DRAWS = {"dropout", "noise", "seeded", "paired"}
WRAPPERS = {"recompute", "scan"}
FLAVOURS = ("switch", "reference", "functional")  # the kind of control flow and of variable
ENTRIES = ("gradients", "rewrite", "rewrite_twice", "train", "minimize", "later_update", "second_order", "function")
# The entries that need no session. In the first ones the engine finds the tape.
TRACED_TAPES = ("tape", "tape_update", "tape_twice", "compiled", "compiled_update")
TAPES = (*TRACED_TAPES, "eager", "eager_twice", "tape_outside", "saved")


@dataclasses.dataclass(frozen=True)
class Recipe:
    steps: tuple
    flavour: str = "switch"
    entry: str = "gradients"
    unknown_rows: bool = False
    v1_shapes: bool = False
    runtime: str = "default"  # one of runtimes.RUNTIMES; a step under a tape always has the default
    rows: int = ROWS


def _steps(depth: int, least: int, most: int) -> st.SearchStrategy:
    pick = st.integers(0, PICKS - 1)
    step = st.tuples(st.sampled_from(OPS), pick)
    if depth:
        step |= st.tuples(st.sampled_from(BLOCKS), pick, _steps(depth - 1, 1, 3))
    return st.lists(step, min_size=least, max_size=most).map(tuple)


def flatten(steps: tuple) -> list[str]:
    """Return the names of all steps, nested ones too."""
    return [name for step in steps for name in (step[0], *(flatten(step[2]) if len(step) > 2 else ()))]


def is_quick(steps: tuple) -> bool:
    names = flatten(steps)
    return len(names) <= 12 and sum(name in ("cond", "case", "call", *LOOPS) for name in names) <= 2


def has_gradient(recipe: Recipe) -> bool:
    """TensorFlow has no second gradient of a Switch/Merge loop, and that of this pooling differs from run to run."""
    lacking = {"pool"} if recipe.flavour == "functional" else {"pool", *LOOPS}
    return recipe.entry not in ("second_order", "tape_twice", "eager_twice") or lacking.isdisjoint(
        flatten(recipe.steps)
    )


# The steps are drawn last, as Hypothesis often gives the simplest value to whatever comes late.
recipes = st.builds(
    Recipe,
    flavour=st.sampled_from(FLAVOURS),
    entry=st.sampled_from(ENTRIES),
    unknown_rows=st.booleans(),
    v1_shapes=st.booleans(),
    steps=_steps(3, 3, 5).filter(is_quick),
).filter(has_gradient)


def _numbered(steps: tuple, states: Iterator[int], draws: Iterator[int], around: frozenset = frozenset()) -> tuple:
    """Add to the pick of some steps a number of their own, as a block may be called more than once.

    Each "state" step has its own variable. In a loop it only reads: plain TensorFlow does not order one iteration's
    read against another's update. Each "stateless" step outside wrapped functions has its own name.
    """
    result = []
    for name, pick, *body in steps:
        if name == "state":
            name, pick = "state_read" if around & LOOPS else name, pick + PICKS * next(states)
        elif name == "stateless" and not around & WRAPPERS:
            pick += PICKS * next(draws)
        result.append((name, pick, *(_numbered(inner, states, draws, around | {name}) for inner in body)))
    return tuple(result)


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@tf.custom_gradient
def _sine_with_doubled_gradient(x):
    return tf.sin(x), lambda upstream: 2 * upstream * tf.cos(x)


class Model:
    """The inputs and variables of a recipe. Every step maps a (rows, WIDTH) tensor to another.

    In the ``form`` "twin", a "recompute" block is a plain call and a "scan" block a ``tf.scan``. The form "bare" has no
    scopes either, and calls nothing of gradcheckpoint's.
    """

    def __init__(self, recipe: Recipe, form: str = "ours") -> None:
        def variable(value, trainable=True):
            return v1.Variable(value, trainable=trainable, use_resource=recipe.flavour != "reference")

        self.recipe, self.python_calls, names = recipe, [], flatten(recipe.steps)
        rows = None if recipe.unknown_rows else recipe.rows
        self.signature = [
            tf.TensorSpec([rows, WIDTH], tf.float32, "x"),
            tf.TensorSpec([rows, WIDTH], tf.float32, "extra"),
            tf.TensorSpec([rows], tf.int32, "ids"),
            tf.TensorSpec([], tf.bool, "flag"),
        ]
        # XLA must know the length of a scan that lies in another loop.
        self._must_be_static = recipe.entry.startswith("compiled") and sum(name in LOOPS for name in names) > 1
        if not tf.executing_eagerly():
            self.take(*(v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in self.signature))
        self.kernels = [variable(_normal(seed, WIDTH, WIDTH) / 2) for seed in range(KERNELS)]
        self.bias = variable(_normal(10, WIDTH))
        self.table = variable(_normal(11, WORDS, WIDTH)) if "embed" in names else None
        self.filters = variable(_normal(15, 3, 1, WIDTH, WIDTH) / 3) if {*names} & {*fused_steps.NAMES} else None
        self.weights = [weight for weight in (*self.kernels, self.filters, self.bias, self.table) if weight is not None]
        self.counters = [variable(0, False)] if {"count", "asks"} & {*names} else []
        self.states = [variable(_normal(12, WIDTH), False) for name in names if name == "state"]
        self._draws = itertools.count()  # Two branches of a "case" may make the same step.
        self._steps, self._form = _numbered(recipe.steps, itertools.count(), itertools.count(1)), form
        self.shared, self._names = changing_steps.State(names, WIDTH), {*names}
        self.place: tuple = ()  # the branches and loops around the step that is being made
        # The model only reads these. The caller may change them after the step.
        self.memory = variable(_normal(13, WORDS, WIDTH), False) if "memory" in names else None
        self.shift = variable(_normal(14, WIDTH), False) if "shift" in names else None
        self.frozen = [value for value in (self.memory, self.shift) if value is not None]

    def take(self, x: tf.Tensor, extra: tf.Tensor, ids: tf.Tensor, flag: tf.Tensor) -> None:
        self.x, self.extra, self.ids, self.flag = x, extra, ids, flag

    def feeds(self) -> list[dict[str, np.ndarray]]:
        """Both sides of every cond, and, where the size is unknown, one that the plan was not made for."""
        sizes = (self.recipe.rows, 5 if self.recipe.unknown_rows else self.recipe.rows)
        return [
            {
                "x": _normal(20 + run, rows, WIDTH),
                "extra": _normal(30 + run, rows, WIDTH),
                "ids": np.arange(rows, dtype=np.int32) % WORDS,
                "flag": np.array(not run),
            }
            for run, rows in enumerate(sizes)
        ]

    def loss(self) -> tf.Tensor:
        self._scans = itertools.count(1)
        with self.shared.forward_pass(), same_draws.numbered() if self._names & WRAPPERS else contextlib.nullcontext():
            h = self._run(self._steps, [self.x @ self.kernels[0]])
        return tf.reduce_mean(tf.square(h - 0.5))

    def in_order(self, h: tf.Tensor) -> contextlib.AbstractContextManager:
        """Have a session use shared state in the order of the steps, if any of them changes it."""
        is_changed = not self._names.isdisjoint({"update", "generator"}) or {"asks", "lookup"} <= self._names
        return tf.control_dependencies([tf.identity(h)]) if is_changed else contextlib.nullcontext()

    def is_recomputing(self) -> bool:
        context = gradcheckpoint.get_recompute_context() if self._form == "ours" else None
        return context is not None and context.is_recomputing

    def _run(self, steps: tuple, earlier: list) -> tf.Tensor:
        for name, pick, *body in steps:
            earlier.append(self._block(name, pick, *body, earlier) if body else self._op(name, pick, earlier))
        return earlier[-1]

    def _block(self, name: str, pick: int, steps: tuple, earlier: list) -> tf.Tensor:
        def body(h, steps=steps):
            around = self.place
            self.place += () if name == "recompute" or tf.executing_eagerly() else (object(),)
            try:
                return self._run(steps, [*before, h])
            finally:
                self.place = around

        *before, h = earlier
        is_unseeded = not {"dropout", "noise"}.isdisjoint(flatten(steps))  # whether a draw has no seed=
        if name == "recompute":
            if self._form != "ours":
                is_swapped = self._form == "twin" and is_unseeded
                with same_draws.as_in_recompute_grad() if is_swapped else contextlib.nullcontext():
                    return body(h)
            return gradcheckpoint.recompute_grad(body)(h) if pick else gradcheckpoint.recompute_grad(lambda: body(h))()
        if name == "cond":
            test = tf.reduce_sum(self.x) > 0 if pick % 3 == 2 else ~self.flag if pick % 3 else self.flag
            split = len(steps) if pick < 3 else len(steps) // 2
            return tf.cond(test, lambda: body(h, steps[:split]), lambda: body(h, steps[split:]))
        if name == "case":
            parts = (steps, (), steps[:1]) if "state" not in flatten(steps[:1]) else (steps, (), ())
            branches = [lambda part=part: body(h, part) for part in parts]
            return tf.switch_case((tf.cast(self.flag, tf.int32) + pick) % 3, branches)
        if name in LOOPS:
            # Iterations that overlap would take their draws in any order.
            draws = not DRAWS.isdisjoint(flatten(steps))
            scan = functools.partial(self._scan, needs_seed=is_unseeded)
            loop = {"loop": self._loop, "sequence": self._sequence, "scan": scan}[name]
            return loop(lambda h: self._shaped(body(h)), self._shaped(h), pick, 1 if draws else 10)
        if name == "call":
            return body(h) if self.recipe.flavour == "reference" else tf.function(body, autograph=False)(h)
        contexts = {
            "scope": gradcheckpoint.scope,
            "scope_keeping_draws": lambda: gradcheckpoint.scope(replay_random=False),
            "exclude": gradcheckpoint.exclude_scope,
            "named": lambda: tf.name_scope("block"),
            "device": lambda: tf.device(f"/cpu:{(pick + 1) % 2}"),
        }
        is_ours = name not in ("named", "device")
        with contextlib.nullcontext() if is_ours and self._form == "bare" else contexts[name]():
            return self._run(steps, earlier)

    def _shaped(self, h: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(h, self.x.shape)

    def _loop(self, body, h: tf.Tensor, pick: int, parallel: int) -> tf.Tensor:
        trips = 2 * tf.cast(self.flag, tf.int32) if pick % 3 == 2 else 2 + pick % 3
        most = 3 if self.recipe.entry.startswith("compiled") else None
        options = {"parallel_iterations": parallel, "maximum_iterations": most}
        return tf.while_loop(lambda i, h: i < trips, lambda i, h: (i + 1, body(h)), (0, h), **options)[1]

    def _sequence(self, body, h: tf.Tensor, pick: int, parallel: int) -> tf.Tensor:
        """A loop that reads one TensorArray and writes another."""
        items = tf.stack([self.x, h if pick % 2 else self.extra])
        return tf.reduce_mean(tf.scan(lambda h, item: body(h + item), items, h, parallel_iterations=parallel), 0)

    def _scan(self, body, h: tf.Tensor, pick: int, parallel: int, needs_seed: bool) -> tf.Tensor:
        """Three steps, or a number that is fed, in segments of one, two or the default size."""
        items = tf.stack([self.x, h if pick % 2 else self.extra, self.x])
        if pick >= 4 and not self._must_be_static:
            items = items[: 1 + 2 * tf.cast(self.flag, tf.int32)]
        number, draws = next(self._scans), parallel == 1 and self._form != "bare"
        if self._form == "ours":
            with same_draws.seeding_scan(number) if draws else contextlib.nullcontext():
                last, ys = gradcheckpoint.scan(
                    lambda h, item: (body(h + item),) * 2, h, items, segment=pick % 3 or None
                )
            return last + tf.reduce_mean(ys, 0)
        drawing = same_draws.as_in_scan(number, needs_seed) if draws else contextlib.nullcontext

        def step(h, element):
            with drawing(element[0]):
                return body(h + element[1])

        # In eager mode only the step is traced. Under two tapes, a traced loop loses a fused batch norm's gradient.
        traced = tf.function(step, autograph=False) if tf.executing_eagerly() else step
        ys = tf.scan(traced, (tf.range(tf.shape(items)[0]), items), h, parallel_iterations=parallel)
        return ys[-1] + tf.reduce_mean(ys, 0)

    def _op(self, name: str, pick: int, earlier: list) -> tf.Tensor:
        h, other, kernel = earlier[-1], earlier[max(-2 - pick, -len(earlier))], self.kernels[pick % KERNELS]
        if name in fused_steps.NAMES:
            return fused_steps.apply(name, pick, h, other, self)
        if name in changing_steps.NAMES:
            return changing_steps.apply(name, pick, h, other, self)
        ops = {
            "dense": lambda: tf.tanh(h @ kernel),
            "fused": lambda: tf.nn.elu(tf.nn.bias_add(h @ kernel, self.bias)),
            "tanh": lambda: tf.tanh(h),
            "gelu": lambda: tf.nn.gelu(h + self.bias, approximate=bool(pick % 2)),
            "relu": lambda: tf.nn.relu(h + 0.3),
            "add": lambda: (h + other) / 2 if pick < 3 else tf.add_n([h @ w for w in self.kernels] + [h, other]) / 4,
            "multiply": lambda: h * tf.sigmoid(other),
            "concat": lambda: tf.subtract(*tf.split(tf.sin(tf.concat([h, 0.5 * other], 1)), 2, 1)),
            "reshape": lambda: tf.reshape(tf.transpose(tf.sin(h)), [-1, WIDTH]),
            "softmax": lambda: tf.nn.softmax(h),
            "norm": lambda: h * tf.math.rsqrt(tf.reduce_mean(tf.square(h), 0) + 0.1),
            "maximum": lambda: h - tf.reduce_max(h + self.x, 1, keepdims=True),
            "top_k": lambda: tf.tile(tf.math.top_k(h + self.x, 2).values, [1, WIDTH // 2]),
            "stop": lambda: h * tf.stop_gradient(tf.cos(other)),
            "custom": lambda: _sine_with_doubled_gradient(h),
            "dropout": lambda: tf.nn.dropout(h, 0.25),
            "noise": lambda: h @ (kernel + tf.random.normal([WIDTH, WIDTH], stddev=0.3)),
            "count": lambda: self._after(self.counters[0].assign_add(1), h),
            "state": lambda: self._state(h, pick),
            "state_read": lambda: tf.tanh(h + self.states[-1 - pick // PICKS]),
            "stateless": lambda: self._stateless(h, pick),
            "python": lambda: self._after(tf.numpy_function(self._called, [h], tf.int64), h),
            "embed": lambda: tf.tanh(h + tf.gather(self.table, self.ids)),
            "half": lambda: tf.cast(tf.tanh(tf.cast(h, tf.float16)), tf.float32),
            "double": lambda: tf.cast(tf.sin(tf.cast(h, tf.float64)), tf.float32),
            "feed": lambda: h + self.extra,
            # After "maximum", h + x is zero up to rounding, so a threshold of zero would leave the result to chance.
            "select": lambda: tf.where(h + self.x > 0.01, tf.sin(h), 0.5 * other),
            "picked": lambda: self._on_picked_rows(h @ kernel, other, pick),
            "pool": lambda: tf.nn.max_pool1d((h + self.x)[None], 2, 1, "SAME")[0],
            "batch_norm": lambda: v1.nn.fused_batch_norm((h + self.x)[:, None, None], self.bias, self.bias)[0][:, 0, 0],
            "slice": lambda: tf.concat([tf.sin(h[2:]), other[:2]], 0),
            "power": lambda: tf.tanh(h) ** (2 + pick % 2),
            "product": lambda: 0.7 * (tf.cos(h) * other) * 1.1,
            "shift": lambda: tf.tanh(h + self.shift.read_value() if "update" in self._names else h + self.shift),
            "memory": lambda: tf.tanh(h + tf.gather(self.memory, self.ids)),
        }
        with self.in_order(h) if name in ("shift", "memory") else contextlib.nullcontext():
            return ops[name]()

    def _on_picked_rows(self, h: tf.Tensor, other: tf.Tensor, pick: int) -> tf.Tensor:
        """Compute on the rows that a mask picks: half of them, a few, or only the first."""
        mask = (self.x[:, 0] > [0.0, 1.5, 9.0][pick % 3]) | tf.equal(tf.range(tf.shape(h)[0]), 0)
        places = tf.where(mask)
        rows = tf.gather_nd(h, places) if pick % 2 else tf.boolean_mask(h, mask)
        rows = tf.nn.softmax(rows + self.bias) * tf.boolean_mask(other, mask)
        if pick < 4:
            return other + tf.reduce_mean(rows, 0)
        return h + tf.scatter_nd(places, rows, tf.shape(h, tf.int64))

    def _stateless(self, h: tf.Tensor, pick: int) -> tf.Tensor:
        with tf.name_scope(f"{runtimes.LOOSE_DRAW}{next(self._draws)}" if pick >= PICKS else "draw"):
            dropout = tf.nn.experimental.stateless_dropout if self._form == "bare" else gradcheckpoint.stateless_dropout
            return dropout(h, 0.25, [pick, self.ids[-1]])

    def _called(self, h: np.ndarray) -> np.int64:
        self.python_calls.append(h.shape)
        return np.int64(0)

    @staticmethod
    def _after(effect, h: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([effect]):
            return tf.sin(h)

    def _state(self, h: tf.Tensor, pick: int) -> tf.Tensor:
        """Read a variable, and change it in the same step."""
        state = self.states[-1 - pick // PICKS]
        if pick % 2:
            return tf.tanh(h * state.assign_add(tf.reduce_mean(tf.stop_gradient(h), 0)))
        h = tf.tanh(h + state)
        with tf.control_dependencies([h]):
            update = state.assign_add(tf.ones([WIDTH]))
        return self._after(update, h)
