"""Checkpointing for ``tf.estimator`` and ``TPUEstimator``, which TensorFlow had up to 2.15."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.front import api
from gradcheckpoint.front.options import parse_options

__all__ = ["checkpointed"]


def checkpointed(model_fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return a ``model_fn`` with the same signature, whose training step is rewritten with ``options``.

    The options are those of ``gradcheckpoint.rewrite``. A key of ``shapes`` may also be a key of the features or of the
    labels, or ``"features"`` or ``"labels"`` where that is one tensor. The report goes to TensorFlow's log, at INFO.
    Evaluation, prediction and export build the graphs that they always did.
    """
    parse_options(**options)  # now, and not once the input pipeline has been built
    if isinstance(model_fn, functools.partial):
        # Estimator looks through a partial by rules of its own, so it must still see one.
        return functools.partial(checkpointed(model_fn.func, **options), *model_fn.args, **model_fn.keywords)
    signature = inspect.signature(model_fn, follow_wrapped=False)

    @functools.wraps(model_fn, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        spec = model_fn(*args, **kwargs)
        # What is not a spec at all is Estimator's to complain about.
        if getattr(spec, "mode", None) == "train":
            _rewrite(spec, signature.bind(*args, **kwargs).arguments, options)
        return spec

    wrapper.__signature__ = signature  # type: ignore[attr-defined]  # Estimator passes only the arguments named here
    return wrapper


def _rewrite(spec: Any, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ConfigError(
            "checkpointed() cannot rewrite a model_fn that is built for a TPU, inside its compiled training loop. "
            "Pass use_tpu=False, or the model_fn itself."
        )

    def rewrite_all(strategy: tf.distribute.Strategy, step: Any) -> None:
        losses, train_ops, inputs = zip(*strategy.experimental_local_results(step))
        shapes = {
            replica.get(key, key): shape for replica in inputs for key, shape in (options.get("shapes") or {}).items()
        }
        report = api.rewrite(list(losses), list(train_ops), **{**options, "shapes": shapes or None})
        tf.get_logger().info("gradcheckpoint:\n%s", report)

    # Under a strategy each replica calls model_fn, and each train op needs all of them, so rewrite once for all.
    tf.distribute.get_replica_context().merge_call(rewrite_all, args=((spec.loss, spec.train_op, _inputs(arguments)),))


def _inputs(arguments: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    """The input tensors, by the names that the user knows them by."""
    named: dict[str, Any] = {}
    for argument in ("labels", "features"):
        value = arguments.get(argument)
        named.update(value if isinstance(value, Mapping) else {argument: value})
    return {name: tensor for name, tensor in named.items() if isinstance(tensor, tf.Tensor)}
