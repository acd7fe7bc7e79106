"""Random training graphs, and the promises that a rewrite of each must keep.

A ``Recipe`` is plain data, so its ``repr`` is a whole bug report. ``check(recipe)`` builds the graph once with plain
gradients, the twin, and once more for each mode. Every fetch gets a fresh session, so that seeded draws line up.
"""

from __future__ import annotations

import contextlib
import dataclasses
import warnings

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

import gradcheckpoint

v1 = tf.compat.v1
ROWS, WIDTH, WORDS, KERNELS = 24, 4, 6, 4

# A step is (name, pick) or (name, pick, steps). `pick` chooses a weight, an earlier tensor or a variant.
OPS = """dense dense fused tanh gelu relu add multiply concat reshape softmax norm maximum top_k stop custom
    dropout dropout noise noise count state state python embed embed half double feed""".split()  # noqa: SIM905
BLOCKS = "scope scope scope scope_keeping_draws exclude named cond cond loop loop call device".split()  # noqa: SIM905
FLAVOURS = ("switch", "reference", "functional")  # the kind of control flow and of variable
ENTRIES = ("gradients", "rewrite", "rewrite_twice", "train", "minimize", "second_order", "function")
MODES = ("scopes", "auto", "min", "budget")
BUDGET_SHARE = 70


@dataclasses.dataclass(frozen=True)
class Recipe:
    steps: tuple
    flavour: str = "switch"
    entry: str = "gradients"
    unknown_rows: bool = False


class UnsupportedError(Exception):
    """TensorFlow itself cannot differentiate or run the graph."""


def _steps(depth: int, least: int, most: int) -> st.SearchStrategy:
    pick = st.integers(0, 5)
    step = st.tuples(st.sampled_from(OPS), pick)
    if depth:
        step |= st.tuples(st.sampled_from(BLOCKS), pick, _steps(depth - 1, 1, 3))
    return st.lists(step, min_size=least, max_size=most).map(tuple)


def flatten(steps: tuple) -> list[str]:
    """Return the names of all steps, nested ones too."""
    return [name for step in steps for name in (step[0], *(flatten(step[2]) if len(step) > 2 else ()))]


def _is_quick(steps: tuple) -> bool:
    names = flatten(steps)
    return len(names) <= 12 and sum(name in ("cond", "loop", "call") for name in names) <= 2


# The steps are drawn last, as Hypothesis often gives the simplest value to whatever comes late.
recipes = st.builds(
    Recipe,
    flavour=st.sampled_from(FLAVOURS),
    entry=st.sampled_from(ENTRIES),
    unknown_rows=st.booleans(),
    steps=_steps(3, 2, 4).filter(_is_quick),
)


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@tf.custom_gradient
def _sine_with_doubled_gradient(x):
    return tf.sin(x), lambda upstream: 2 * upstream * tf.cos(x)


class Model:
    """The inputs and variables of a recipe, in the default graph. Every step maps a (rows, WIDTH) tensor to another."""

    def __init__(self, recipe: Recipe) -> None:
        def variable(value, trainable=True):
            return v1.Variable(value, trainable=trainable, use_resource=recipe.flavour != "reference")

        self.recipe, self.python_calls = recipe, []
        rows = None if recipe.unknown_rows else ROWS
        self.x = v1.placeholder(tf.float32, [rows, WIDTH], "x")
        self.extra = v1.placeholder(tf.float32, [rows, WIDTH], "extra")
        self.ids = v1.placeholder(tf.int32, [rows], "ids")
        self.flag = v1.placeholder(tf.bool, [], "flag")
        self.kernels = [variable(_normal(seed, WIDTH, WIDTH) / 2) for seed in range(KERNELS)]
        self.bias, self.table = variable(_normal(10, WIDTH)), variable(_normal(11, WORDS, WIDTH))
        self.weights = [*self.kernels, self.bias, self.table]
        self.counter = variable(0, False)
        self.states = [variable(_normal(12, WIDTH), False) for name in flatten(recipe.steps) if name == "state"]
        self._unused_states, self._loops = list(self.states), 0

    def feeds(self) -> list[dict]:
        """Both sides of every cond, and, where the size is unknown, one that the plan was not made for."""
        sizes = (ROWS, 5 if self.recipe.unknown_rows else ROWS)
        return [
            {
                self.x: _normal(20 + run, rows, WIDTH),
                self.extra: _normal(30 + run, rows, WIDTH),
                self.ids: np.arange(rows) % WORDS,
                self.flag: not run,
            }
            for run, rows in enumerate(sizes)
        ]

    def loss(self) -> tf.Tensor:
        h = self._run(self.recipe.steps, [self.x @ self.kernels[0]])
        return tf.reduce_mean(tf.square(h - 0.5))

    def _run(self, steps: tuple, earlier: list) -> tf.Tensor:
        for name, pick, *body in steps:
            earlier.append(self._block(name, pick, *body, earlier) if body else self._op(name, pick, earlier))
        return earlier[-1]

    def _block(self, name: str, pick: int, steps: tuple, earlier: list) -> tf.Tensor:
        def body(h, steps=steps):
            return self._run(steps, [*earlier[:-1], h])

        h = earlier[-1]
        if name == "cond":
            test = (self.flag, tf.logical_not(self.flag), tf.reduce_sum(self.x) > 0)[pick % 3]
            split = len(steps) if pick < 3 else len(steps) // 2
            return tf.cond(test, lambda: body(h, steps[:split]), lambda: body(h, steps[split:]))
        if name == "loop":
            trips = (2, 3, 2 * tf.cast(self.flag, tf.int32))[pick % 3]
            # Iterations that overlap would take their draws in any order.
            parallel = 1 if {"dropout", "noise"} & {*flatten(steps)} else 10
            self._loops += 1
            result = tf.while_loop(
                lambda i, h: i < trips,
                lambda i, h: (i + 1, tf.ensure_shape(body(h), self.x.shape)),
                (0, tf.ensure_shape(h, self.x.shape)),
                parallel_iterations=parallel,
            )
            self._loops -= 1
            return result[1]
        if name == "call":
            return body(h) if self.recipe.flavour == "reference" else tf.function(body, autograph=False)(h)
        contexts = {
            "scope": gradcheckpoint.scope,
            "scope_keeping_draws": lambda: gradcheckpoint.scope(replay_random=False),
            "exclude": gradcheckpoint.exclude_scope,
            "named": lambda: tf.name_scope("block"),
            "device": lambda: tf.device(f"/cpu:{(pick + 1) % 2}"),
        }
        with contexts[name]():
            return self._run(steps, earlier)

    def _op(self, name: str, pick: int, earlier: list) -> tf.Tensor:
        h, other, kernel = earlier[-1], earlier[max(-2 - pick, -len(earlier))], self.kernels[pick % KERNELS]
        ops = {
            "dense": lambda: tf.tanh(h @ kernel),
            "fused": lambda: tf.nn.elu(tf.nn.bias_add(h @ kernel, self.bias)),
            "tanh": lambda: tf.tanh(h),
            "gelu": lambda: tf.nn.gelu(h + self.bias, approximate=bool(pick % 2)),
            "relu": lambda: tf.nn.relu(h + 0.3),
            "add": lambda: (h + other) / 2,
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
            "count": lambda: self._after(self.counter.assign_add(1), h),
            "state": lambda: self._state(h, pick),
            "python": lambda: self._after(tf.numpy_function(self._called, [h], tf.int64), h),
            "embed": lambda: tf.tanh(h + tf.gather(self.table, self.ids)),
            "half": lambda: tf.cast(tf.tanh(tf.cast(h, tf.float16)), tf.float32),
            "double": lambda: tf.cast(tf.sin(tf.cast(h, tf.float64)), tf.float32),
            "feed": lambda: h + self.extra,
        }
        return ops[name]()

    def _called(self, h: np.ndarray) -> np.int64:
        self.python_calls.append(h.shape)
        return np.int64(0)

    @staticmethod
    def _after(effect, h: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([effect]):
            return tf.sin(h)

    def _state(self, h: tf.Tensor, pick: int) -> tf.Tensor:
        """Read a variable, and change it in the same step."""
        state = self._unused_states.pop()
        if self._loops:  # plain TensorFlow does not order one iteration's read against another's update
            return tf.tanh(h + state)
        if pick % 2:
            return tf.tanh(h * state.assign_add(tf.reduce_mean(tf.stop_gradient(h), 0)))
        h = tf.tanh(h + state)
        with tf.control_dependencies([h]):
            update = state.assign_add(tf.ones([WIDTH]))
        return self._after(update, h)


@contextlib.contextmanager
def _graph(recipe: Recipe):
    def set_functional(on):
        (v1.enable_control_flow_v2 if on else v1.disable_control_flow_v2)()

    before = v1.control_flow_v2_enabled()
    set_functional(recipe.flavour == "functional")
    try:
        with tf.Graph().as_default(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            v1.set_random_seed(7)
            yield
    finally:
        set_functional(before)


def _differentiate(model: Model, options: dict | None) -> tuple[list, list, list]:
    """Return the gradients, the train op if there is one, and the reports. Without options all is plain."""
    entry, weights = model.recipe.entry, model.weights
    optimizer = v1.train.MomentumOptimizer(0.1, 0.5)
    if entry in ("rewrite", "rewrite_twice", "train"):
        loss = model.loss()
        grads = tf.gradients(loss, weights, gate_gradients=entry == "train")
        train = [optimizer.apply_gradients(zip(grads, weights))] if entry == "train" else []
        reports = [] if options is None else [gradcheckpoint.rewrite(loss, train or grads, **options)]
        if options is not None and entry == "rewrite_twice":
            gradcheckpoint.rewrite(loss, grads, **{**options, "memory": "auto"})
        return grads, train, reports

    def step():
        loss = model.loss()
        if entry == "second_order":
            loss += tf.reduce_sum(tf.square(tf.gradients(loss, model.kernels[0])[0]))
        return tf.gradients(loss, weights)

    with contextlib.nullcontext([]) if options is None else gradcheckpoint.installed(**options) as reports:
        if entry == "minimize":
            pairs = optimizer.compute_gradients(model.loss(), weights, colocate_gradients_with_ops=True)
            return [gradient for gradient, _ in pairs], [optimizer.apply_gradients(pairs)], reports
        is_traced = entry == "function" and model.recipe.flavour != "reference"
        return (tf.function(step, autograph=False) if is_traced else step)(), [], reports


def _feeds_needed(target) -> set[str]:
    ops = [target if isinstance(target, tf.Operation) else target.op]
    seen = set(ops)
    for op in ops:
        fresh = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - seen
        seen |= fresh
        ops += fresh
    return {op.name for op in ops if op.type == "Placeholder"}


def _dense(value) -> np.ndarray:
    if not hasattr(value, "indices"):
        return np.asarray(value, np.float64)
    result = np.zeros((WORDS, WIDTH))
    np.add.at(result, value.indices, value.values)
    return result


@dataclasses.dataclass
class Outcome:
    """All that a user could see of a graph, keyed by what was fetched."""

    types: list
    needs: list
    values: dict
    effects: dict
    reports: list


def observe(recipe: Recipe, options: dict | None) -> Outcome:
    """Build the graph, and run all gradients or the train op, and then one gradient alone."""
    config = v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True, operation_timeout_in_ms=30_000)
    with _graph(recipe):
        model = Model(recipe)
        grads, train, reports = _differentiate(model, options)
        present = [gradient for gradient in grads if gradient is not None]
        outcome = Outcome([type(g) for g in grads], [_feeds_needed(t) for t in present + train], {}, {}, reports)
        initializer = v1.global_variables_initializer()
        for name, fetches in {"the step": train or present, "one gradient": present[-1:]}.items():
            model.python_calls.clear()
            with v1.Session(config=config) as session:
                session.run(initializer)
                results = [value for feed in model.feeds() for value in session.run(fetches, feed)]
                count, *variables = session.run([model.counter, *model.weights, *model.states])
            outcome.values[name] = [_dense(value) for value in results + variables if value is not None]
            outcome.effects[name] = count, len(model.python_calls)
    return outcome


def _observe_mode(recipe: Recipe, mode: str) -> Outcome:
    options: dict = {"memory": mode} if mode in ("auto", "min") else {}
    if mode == "scopes" and any(step[0] == "named" for step in recipe.steps):
        options["scopes"] = r"block(_\d+)?/"
    if mode != "budget":
        try:
            return observe(recipe, options)
        except gradcheckpoint.ConfigError as error:
            if "scopes" not in options or "match" not in str(error):
                raise
            return observe(recipe, {})  # the block made no op of its own
    if recipe.unknown_rows and recipe.entry != "function":
        options["shapes"] = {"x": (ROWS, WIDTH), "extra": (ROWS, WIDTH), "ids": (ROWS,)}
    budget = None
    try:
        outcome = observe(recipe, {**options, "memory": f"{BUDGET_SHARE}%"})
    except gradcheckpoint.BudgetError as error:
        if recipe.entry in ("second_order", "function"):  # two rewrites, or sizes that cannot be named
            return observe(recipe, {"memory": "200%"})
        budget = error.minimum
        outcome = observe(recipe, {**options, "memory": budget})
    for report in outcome.reports:
        limit = budget or report.peak_before * BUDGET_SHARE / 100
        assert report.peak_after <= limit, f"the predicted peak {report.peak_after} exceeds the budget {limit}"
    return outcome


def twin_of(recipe: Recipe) -> Outcome:
    try:
        twin = observe(recipe, None)
    except Exception as error:
        raise UnsupportedError(f"{type(error).__name__}: {error}") from error
    if not all(np.isfinite(value).all() for values in twin.values.values() for value in values):
        raise UnsupportedError("the plain gradients are not finite")
    return twin


def check_mode(recipe: Recipe, mode: str, twin: Outcome) -> bool:
    """Raise if the rewrite breaks a promise. Return whether it recomputes anything."""
    ours = _observe_mode(recipe, mode)
    assert ours.types == twin.types, f"gradients of types {ours.types}, not {twin.types}"
    for mine, plain in zip(ours.needs, twin.needs):
        assert mine <= plain, f"a fetch needs the new feeds {mine - plain}"
    assert ours.effects == twin.effects, f"side effects ran {ours.effects} times, not {twin.effects}"
    tolerance = 2e-2 if "half" in flatten(recipe.steps) else 5e-4
    for name, values in twin.values.items():
        for index, (mine, plain) in enumerate(zip(ours.values[name], values)):
            error = np.abs(mine - plain).max()
            assert error <= tolerance * (np.abs(plain).max() + 1e-3), f"value {index} of {name} is off by {error:.3g}"
    return any(report.recomputed for report in ours.reports)


def check(recipe: Recipe) -> int:
    """Check every mode, and return how many of them recompute anything."""
    twin = twin_of(recipe)
    return sum(check_mode(recipe, mode, twin) for mode in MODES)
