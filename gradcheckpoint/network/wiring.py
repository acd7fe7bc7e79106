"""Turns the nested ``network`` dict into a flat list of checked layers, in an order in which they can be built.

A layer is known by its *path*: ``block/ff`` is the layer ``ff`` of the subnetwork ``block``. A subnetwork dissolves
into its layers and two copies: ``block/data``, its input, and ``block``, its output. An input is ``data:KEY``.
"""

from __future__ import annotations

import dataclasses
import graphlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.network import values
from gradcheckpoint.network.common_options import COMMON, PARAMETER_NOISE, Reuse
from gradcheckpoint.network.registry import CLASSES, SUBNETWORK, LayerClass

MAX_LAYERS = 200_000
MAX_NESTING = 50
INPUT_PREFIX = "data:"

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.\-]{0,199}")
_LISTED_CYCLE = 12


@dataclass(frozen=True)
class Inherited:
    """What a layer takes from the subnetworks around it, unless it says otherwise."""

    noise: Mapping[str, Any] = field(default_factory=dict)
    reuse: Reuse = field(default_factory=Reuse)
    scope: str | None = None  # The outermost marked layer around this one, or this one.
    excluded: bool = False


@dataclass(frozen=True)
class LayerSpec:
    path: str
    layer_class: LayerClass
    sources: tuple[str, ...]
    options: Mapping[str, Any]  # The checked entries of the layer's dict.
    inherited: Inherited

    @property
    def needs(self) -> list[str]:
        return [*self.sources, *self.inherited.reuse.owners]


def check_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError("a name has 1 to 200 ASCII letters, digits, '_', '.' or '-', and starts with no '.' or '-'")
    return name


def wire(network: object, input_dims: Mapping[str, int]) -> tuple[LayerSpec, ...]:
    """The layers that the outputs and losses need, each after its sources, and those of one scope side by side."""
    specs = _flatten(network, input_dims)
    inputs = {INPUT_PREFIX + key for key in input_dims}
    for spec in specs.values():
        for path in spec.needs:
            if path not in specs and path not in inputs:
                hint = values.suggest(path, [*specs, *inputs])
                raise ConfigError(f"layer {spec.path!r}: there is no layer or input {values.show(path)}. {hint}")
    needs = {path: [need for need in spec.needs if need in specs] for path, spec in specs.items()}
    order = _sort(needs, "the layers form a cycle, through 'from' or 'reuse_params'")
    return _group_scopes([specs[path] for path in _needed(specs, needs, order)], needs)


def _flatten(network: object, input_dims: Mapping[str, int]) -> dict[str, LayerSpec]:
    specs: dict[str, LayerSpec] = {}
    with values.blame("'network'"):
        pending = [("", values.table(network), Inherited())]
    while pending:
        prefix, layers, outer = pending.pop()
        if len(specs) + len(layers) > MAX_LAYERS:
            raise ConfigError(f"the network has more than {MAX_LAYERS} layers")
        for name, entries in layers.items():
            with values.blame(f"layer {values.show(prefix + name if isinstance(name, str) else name)}"):
                if check_name(name) == "data":
                    raise ValueError("'data' is the name of the input")
                spec = _read_layer(prefix, name, entries, outer, input_dims)
                if spec.options["class"] == SUBNETWORK:
                    pending.append((f"{spec.path}/", spec.options[SUBNETWORK], spec.inherited))
                    specs.update((end.path, end) for end in _subnetwork_ends(spec))
                else:
                    specs[spec.path] = spec
    return specs


def _read_layer(prefix: str, name: str, entries: object, outer: Inherited, input_dims: Mapping[str, int]) -> LayerSpec:
    layer_class = _layer_class(values.table(entries))
    options = values.check_options(entries, {**COMMON, **layer_class.checks})
    _complete_loss(options, input_dims)
    for option in layer_class.required:
        if option not in options:
            raise ValueError(f"the option {option!r} is missing")
    sources = tuple(_resolve(source, prefix) for source in options.get("from", ["data"]))
    if not sources and options["class"] != SUBNETWORK:
        raise ValueError("'from' is empty")
    return LayerSpec(prefix + name, layer_class, sources, options, _inherit(prefix, name, options, outer))


def _layer_class(entries: Mapping[Any, Any]) -> LayerClass:
    name = entries.get("class")
    if not isinstance(name, str) or (name not in CLASSES and name != SUBNETWORK):
        fault = "the option 'class' is missing" if name is None else f"unknown class {values.show(name)}"
        raise values.unknown(fault, name, [*CLASSES, SUBNETWORK])
    if name == SUBNETWORK:
        return LayerClass(CLASSES["copy"].function, {SUBNETWORK: values.table}, required=(SUBNETWORK,))
    return CLASSES[name]


def _complete_loss(options: dict[str, Any], input_dims: Mapping[str, int]) -> None:
    if "loss" in options:
        options.setdefault("target", "classes")
    elif "loss_scale" in options:
        raise ValueError("it has a 'loss_scale' but no 'loss'")
    target = options.get("target")
    if target is not None:
        if target not in input_dims:
            hint = values.suggest(target, input_dims)
            raise ValueError(f"the target {values.show(target)} is not in 'extern_data'. {hint}")
        options.setdefault("n_out", input_dims[target])


def _inherit(prefix: str, name: str, options: Mapping[str, Any], outer: Inherited) -> Inherited:
    reuse = options.get("reuse_params")
    if reuse is not None:
        owners = {parameter: owner and _resolve(owner, prefix) for parameter, owner in reuse.by_parameter.items()}
        reuse = Reuse(reuse.layer and _resolve(reuse.layer, prefix), owners, reuse.create_missing)
    elif outer.reuse.layer is not None:
        reuse = dataclasses.replace(outer.reuse, layer=f"{outer.reuse.layer}/{name}")
    marked = options.get("gradient_checkpoint")
    return Inherited(
        noise={**outer.noise, **{key: options[key] for key in PARAMETER_NOISE if key in options}},
        reuse=reuse or Reuse(),
        scope=outer.scope or (prefix + name if marked else None),
        excluded=outer.excluded if marked is None else not marked,
    )


def _subnetwork_ends(spec: LayerSpec) -> list[LayerSpec]:
    if spec.path.count("/") >= MAX_NESTING:
        raise ValueError(f"subnetworks are nested more than {MAX_NESTING} deep")
    if "output" not in spec.options[SUBNETWORK]:
        raise ValueError("the subnetwork has no layer 'output'")
    if spec.inherited.reuse.by_parameter:
        raise ValueError("a subnetwork's 'reuse_params' takes no 'map': put that on its layers")
    on_input = {key: value for key, value in spec.options.items() if key in ("dropout", "dropout_noise_shape")}
    on_output = {key: value for key, value in spec.options.items() if key not in on_input}
    inherited = dataclasses.replace(spec.inherited, reuse=Reuse())
    ends = [LayerSpec(spec.path, CLASSES["copy"], (f"{spec.path}/output",), on_output, inherited)]
    if spec.sources:
        ends.append(LayerSpec(f"{spec.path}/data", CLASSES["copy"], spec.sources, on_input, inherited))
    return ends


def _resolve(reference: str, prefix: str) -> str:
    """The path that ``reference`` means in the subnetwork whose layers' paths start with ``prefix``."""
    name = reference
    while name.startswith("base:"):
        if not prefix:
            raise ValueError(f"{values.show(reference)} has a 'base:' too many")
        name = name[len("base:") :]
        prefix = prefix[: prefix.rfind("/", 0, -1) + 1]
    if name in ("data", "data:data"):
        return f"{prefix}data" if prefix else "data:data"
    return name if name.startswith(INPUT_PREFIX) else prefix + name


def _sort(needs: Mapping[str, Collection[str]], fault: str) -> list[str]:
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        listed = cycle if len(cycle) <= _LISTED_CYCLE else [*cycle[: _LISTED_CYCLE - 2], "...", cycle[-1]]
        raise ConfigError(f"layer {cycle[0]!r}: {fault}: {' -> '.join(listed)}") from None


def _needed(specs: Mapping[str, LayerSpec], needs: Mapping[str, list[str]], order: list[str]) -> list[str]:
    needed = {
        path
        for path, spec in specs.items()
        if path == "output" or "loss" in spec.options or spec.options.get("is_output_layer")
    }
    if not needed:
        raise ConfigError("the network has no layer named 'output', and none with a 'loss' or 'is_output_layer'")
    for path in reversed(order):
        if path in needed:
            needed.update(needs[path])
    return [path for path in order if path in needed]


def _group_scopes(specs: list[LayerSpec], needs: Mapping[str, list[str]]) -> tuple[LayerSpec, ...]:
    """Reorder ``specs`` so that each scope can be opened once."""
    group_of = {spec.path: spec.inherited.scope or spec.path for spec in specs}
    members: dict[str, list[LayerSpec]] = {}
    group_needs: dict[str, list[str]] = {}
    for spec in specs:
        group = group_of[spec.path]
        members.setdefault(group, []).append(spec)
        group_needs.setdefault(group, []).extend(group_of[need] for need in needs[spec.path] if group_of[need] != group)
    fault = "a subnetwork with 'gradient_checkpoint' needs a layer that needs it in turn, so it cannot be one scope"
    return tuple(spec for group in _sort(group_needs, fault) for spec in members[group])
