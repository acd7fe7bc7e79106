"""RETURNN. At the top of a config:

from gradcheckpoint.hosts.returnn import install

install()  # or install(memory="auto")
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from returnn.log import log
from returnn.tf.engine import Engine
from returnn.tf.updater import Updater
from returnn.tf.util import gradient_checkpoint

import gradcheckpoint
from gradcheckpoint.options import parse_options
from gradcheckpoint.report import Report

__all__ = ["install"]

_create_network = Engine.create_network.__func__
_create_optim_op = Updater.create_optim_op


def install(*, memory: Any = None, scopes: Any = None, shapes: Any = None, keep: Any = None) -> list[Report]:
    """Make RETURNN's checkpoint scopes ours, and rewrite every training step that it builds from now on.

    The options are those of ``rewrite``; ``shapes`` may also be keyed by the keys of ``extern_data``. A later call
    replaces the options. Returns a list that gains a report for each step.
    """
    parse_options(memory, scopes, shapes, keep)
    reports: list[Report] = []
    built_early: weakref.WeakKeyDictionary[Updater, tuple[list[int], Any]] = weakref.WeakKeyDictionary()

    def create_optim_op(updater: Updater) -> None:
        variables, step = built_early.pop(updater, (None, None))
        if variables == _trained(updater):
            updater.optim_op = step
            return
        with contextlib.nullcontext() if step is None else _reusing_variables():
            _create_optim_op(updater)
        network = updater.network
        targets: list[Any] = [updater.optim_op, network.get_post_control_dependencies() if network else []]
        sized = _by_placeholder(shapes or {}, network.extern_data.data if network else {})
        report = gradcheckpoint.rewrite(updater.loss, targets, memory=memory, scopes=scopes, shapes=sized, keep=keep)
        reports.append(report)
        print(report, file=log.v3)

    def create_network(cls: type[Engine], config: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        # RETURNN runs its session before it asks for the step, and a session ignores later edits to the forward pass.
        # So the step is built now, and handed over when asked for, which is RETURNN's cue to initialize the optimizer.
        network, updater = _create_network(cls, config, *arguments, **keywords)
        if updater is not None and updater.trainable_vars and config.value("task", "train") == "train":
            step = updater.get_optim_op()
            built_early[updater] = _trained(updater), step
            updater.reset_optim_op()
        return network, updater

    gradient_checkpoint.gradient_checkpoint_scope = gradcheckpoint.scope
    gradient_checkpoint.gradient_checkpoint_exclude_scope = gradcheckpoint.exclude_scope
    gradient_checkpoint.prepare_gradient_checkpointing = lambda: None
    Updater.create_optim_op = create_optim_op
    Engine.create_network = classmethod(create_network)
    return reports


def _reusing_variables() -> Any:
    """A step that was built early, for other parameters, has already made the optimizer's slots."""
    return tf.compat.v1.variable_scope(tf.compat.v1.get_variable_scope(), reuse=tf.compat.v1.AUTO_REUSE)


def _trained(updater: Updater) -> list[int]:
    return [id(variable) for variable in updater.trainable_vars]


def _by_placeholder(shapes: Mapping[Any, Any], extern_data: Mapping[str, Any]) -> dict[Any, Any]:
    sized = {}
    for key, shape in shapes.items():
        if isinstance(key, str) and key in extern_data:
            data = extern_data[key]
            sized[data.placeholder] = shape
            sized.update(dict.fromkeys(data.size_placeholder.values(), (shape[data.batch_dim_axis],)))
        else:
            sized[key] = shape
    return sized
