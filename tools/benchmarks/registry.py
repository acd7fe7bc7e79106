"""Every model by its name, and the suites that measure them. A new model is one entry here or in a file beside it."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tools.benchmarks import (
    bert_step,
    caps,
    gpu_passes,
    hard_cap,
    longest,
    loop_models,
    models,
    returnn_runs,
    runs,
    scaling,
    wide_models,
    zoo,
    zoo_models,
)
from tools.benchmarks.ruler import Row, Settings


def _keras_blocks(small: bool) -> Any:
    from tools.benchmarks import keras_blocks  # only now, as Keras picks its backend when it is imported

    return partial(keras_blocks.compare, blocks=4 if small else 20)


# Each entry takes ``small``, which asks for a quick version if there is one, and returns what its suites measure.
MODELS: dict[str, Callable[[bool], Any]] = {
    **{name: lambda small, model=model: model for name, model in models.MODELS.items()},
    **wide_models.MODELS,
    **wide_models.LENGTHS,
    **wide_models.DECODERS,
    "longest-attention": longest.total_bytes,
    **loop_models.RNNS,
    "lstm-scan": loop_models.scanned_lstm,
    **{f"chain-{depth}": partial(models.narrow_chain, depth) for depth in (64, 256, 1024)},
    "one-deep-scope": models.one_deep_scope,
    **{f"transformer-{depth}": partial(models.deep_transformer, depth) for depth in (22, 216)},
    "keras-blocks": _keras_blocks,
    **{name: partial(zoo.seeded, name) for name in zoo_models.MODELS},
    **{f"returnn-{name}": partial(returnn_runs.source_of, name) for name in returnn_runs.CONFIGS},
    "bert-base": bert_step.sizes,
    **{f"config-{name}": partial(scaling.network, name) for name in scaling.NETWORKS},
}


class Suite(NamedTuple):
    """``measure(model, variant, settings)`` gives rows, of which the last for a mode counts.

    Each model and variant has a process of its own.
    """

    measure: Callable[[Any, str, Settings], Iterable[Row]]
    models: Sequence[str]
    variants: Mapping[str, Mapping[str, str]] = {"session": {}}  # each with the environment of its process


def _named(prefix: str) -> list[str]:
    return [name for name in MODELS if name.startswith(prefix)]


_ONEDNN = {setting: {"TF_ENABLE_ONEDNN_OPTS": value} for setting, value in (("on", "1"), ("off", "0"))}
_RUNTIMES = {"onednn": _ONEDNN["on"], "no-onednn": _ONEDNN["off"], "xla": _ONEDNN["off"]}
_CAPPED = {runtime: {**environment, **hard_cap.ENVIRONMENT} for runtime, environment in _RUNTIMES.items()}
SUITES = {
    "models": Suite(
        partial(runs.compare, ["tf.recompute_grad", "scopes", "50%", "35%", "auto", "min"]), [*models.MODELS]
    ),
    "functions": Suite(
        partial(runs.compare, ["tf.recompute_grad", "recompute_grad", "auto"]),
        ["chain", "transformer"],
        {runtime: {} for runtime in runs.RUNTIMES},
    ),
    "pieces": Suite(runs.compare_with_peer, [*wide_models.MODELS]),
    "lengths": Suite(runs.alone, [*wide_models.LENGTHS]),
    "longest": Suite(longest.measure, ["longest-attention"], {"onednn": _CAPPED["onednn"]}),
    "loops": Suite(partial(runs.compare, ["scopes", "auto"]), [*loop_models.RNNS]),
    "scan": Suite(runs.compare_pair, ["lstm-scan"], {"function": {}}),
    "depth": Suite(partial(runs.compare, ["min"]), _named("chain-")),
    "build": Suite(
        partial(runs.plan_only, ["auto", "50%"]), ["one-deep-scope", *_named("transformer-"), *wide_models.DECODERS]
    ),
    "plans": Suite(partial(runs.plan_only, ["scopes", "50%", "35%", "auto", "min"]), [*models.MODELS]),
    "keras": Suite(
        lambda compare, variant, settings: compare(variant, settings),
        ["keras-blocks"],
        {"tensorflow": {}, "xla": {}, **{backend: {"KERAS_BACKEND": backend} for backend in ("jax", "torch")}},
    ),
    "zoo": Suite(zoo.measure, [*zoo_models.MODELS], _RUNTIMES),
    "caps": Suite(caps.of_shares, [*models.MODELS], {name: _CAPPED[name] for name in ("onednn", "no-onednn")}),
    "pieces-caps": Suite(
        caps.of_wide, [*wide_models.MODELS], {name: _CAPPED[name] for name in ("onednn", "no-onednn")}
    ),
    "zoo-caps": Suite(caps.of_zoo, [*zoo_models.MODELS], _CAPPED),
    "gpu-passes": Suite(gpu_passes.measure, [*models.MODELS], {"session": _ONEDNN["on"]}),
    "returnn": Suite(returnn_runs.measure, _named("returnn-")),
    "bert": Suite(bert_step.measure, ["bert-base"], dict.fromkeys(["plain", "largest_fit"], _CAPPED["no-onednn"])),
    "scaling": Suite(scaling.measure, _named("config-"), {"time": {}, "memory": {}}),
}


def run(suite: str, model: str, variant: str, settings: Settings, output: Path) -> None:
    """Measure one model in this process. Each row is written at once, as a line of JSON, so a crash loses none."""
    import tensorflow as tf

    machine = f"TensorFlow {tf.__version__} on {os.cpu_count()} {platform.machine()} cores"
    if hard_cap.ENVIRONMENT.items() <= SUITES[suite].variants[variant].items():
        hard_cap.take_one_region()
    with output.open("w", encoding="utf-8") as file:
        for row in SUITES[suite].measure(MODELS[model](settings.small), variant, settings):
            print(json.dumps({"machine": machine, **row}), file=file, flush=True)
