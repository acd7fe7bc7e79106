"""Hooks that rewrite each training step of RETURNN's two TensorFlow engines, before a session first runs it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf
from returnn.log import log
from returnn.tf import engine_rf
from returnn.tf.engine import Engine
from returnn.tf.updater import Updater
from returnn.tf.util.basic import MetaLosses

from gradcheckpoint.errors import BudgetError, CheckpointError
from gradcheckpoint.front.api import rewrite_request
from gradcheckpoint.front.options import Memory, Options
from gradcheckpoint.hosts.returnn.planning import TrainingStep
from gradcheckpoint.report import Report

_create_network = Engine.create_network.__func__
_create_optim_op = Updater.create_optim_op
_init_step_func = engine_rf.Engine._init_step_func


@dataclass
class Installation:
    options: Options
    reports: list[Report] = field(default_factory=list)


current: Installation | None = None
# For each updater, the ids of the variables that its early step trains, and that step or the error that it gave.
_built_early: weakref.WeakKeyDictionary[Updater, tuple[list[int], Any]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Let RETURNN build steps that are not rewritten."""
    global current
    before, current = current, None
    try:
        yield
    finally:
        current = before


def _rewrite(step: TrainingStep, installation: Installation) -> None:
    request, batch = step.request(installation.options)
    notes = [f"planned for {batch}"] if batch else []
    try:
        report = rewrite_request(request)
    except BudgetError as error:
        if batch:
            error.args = (
                f"{error}\nThis is for {batch}. Lower batch_size, max_seqs or max_seq_length, or give shapes=",
            )
        config = step.inputs.config
        has_stages = config.opt_typed_value("pretrain") or config.typed_value("get_network")
        if not (installation.reports or has_stages):
            raise
        # Stopping would lose a long run for the sake of one of its stages, which may well fit in the device.
        print(f"gradcheckpoint: warning: training goes on with the least plan, as {error}", file=log.v1)
        notes.append(f"the budget cannot be met for this network, so this is the least plan: memory={error.minimum}")
        report = rewrite_request(
            replace(request, options=replace(request.options, memory=Memory(nbytes=error.minimum)))
        )
    installation.reports.append(replace(report, notes=(*report.notes, *notes)))
    print(installation.reports[-1], file=log.v3)


def _create_rewritten_optim_op(updater: Updater) -> None:
    variables, early = _built_early.pop(updater, (None, None))
    if variables == _trained(updater):
        if isinstance(early, Exception):
            raise early
        updater.optim_op = early
        return
    with contextlib.nullcontext() if early is None else _reusing_variables():
        _create_optim_op(updater)
    if current is not None:
        _rewrite(TrainingStep.of_updater(updater), current)


def _create_network_and_step(cls: type[Engine], config: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
    # RETURNN runs its session before it asks for the step, and a session ignores later edits to the forward pass.
    # So the step is built now, and handed over when asked for, which is RETURNN's cue to initialize the optimizer.
    network, updater = _create_network(cls, config, *arguments, **keywords)
    is_trained = config.value("task", "train") == "train" and network.layers_desc.get("#trainable", True)
    if current is not None and is_trained and updater and updater.trainable_vars and tf.is_tensor(updater.loss):
        try:
            early = updater.get_optim_op()
        except CheckpointError:
            raise
        except Exception as error:  # It concerns only a run that goes on to train this network.
            early, MetaLosses.scope_ctx.scope = error, None
        _built_early[updater] = _trained(updater), early
        updater.reset_optim_op()
    return network, updater


def _init_rewritten_step_func(engine: engine_rf.Engine) -> None:
    # This engine adds its weight decay to the updater's step.
    with suspended():
        _init_step_func(engine)
    if current is not None:
        _rewrite(TrainingStep.of_frontend(engine), current)


def _reusing_variables() -> Any:
    """A step that was built early, for other parameters, has already made the optimizer's slots."""
    return tf.compat.v1.variable_scope(tf.compat.v1.get_variable_scope(), reuse=tf.compat.v1.AUTO_REUSE)


def _trained(updater: Updater) -> list[int]:
    return [id(variable) for variable in updater.trainable_vars]


PATCHES = [
    (Updater, "create_optim_op", _create_rewritten_optim_op),
    (Engine, "create_network", classmethod(_create_network_and_step)),
    (engine_rf.Engine, "_init_step_func", _init_rewritten_step_func),
]
