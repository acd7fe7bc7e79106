"""The options that every layer takes, whatever its class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradcheckpoint.network import values
from gradcheckpoint.network.losses import LOSSES


@dataclass(frozen=True)
class Reuse:
    """Whose parameters a layer uses: the layer in ``by_parameter``, else ``layer``. ``None`` means its own."""

    layer: str | None = None
    by_parameter: Mapping[str, str | None] = field(default_factory=dict)
    create_missing: bool = True

    @property
    def owners(self) -> list[str]:
        return [owner for owner in (self.layer, *self.by_parameter.values()) if owner is not None]


def _sources(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"must be a layer's name or a list of names, not {values.show(value)}")
    return tuple(names)


def _owner(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return values.nested({"reuse_layer": values.text})(value).get("reuse_layer")


def _owners(value: object) -> dict[str, str | None]:
    return {values.text(name): _owner(owner) for name, owner in values.table(value).items()}


def _reuse(value: object) -> Reuse:
    if isinstance(value, str):
        return Reuse(value, create_missing=False)
    options = values.nested({"reuse_layer": values.text, "map": _owners, "auto_create_missing": values.flag})(value)
    return Reuse(options.get("reuse_layer"), options.get("map", {}), options.get("auto_create_missing", not options))


def _varying_axes(value: object) -> tuple[bool, ...]:
    """For batch, time and feature: whether the dropout mask varies along that axis."""
    if isinstance(value, Mapping):
        sizes = {values.keyword(("*", "b", "t", "f"))(axis): size for axis, size in value.items()}
        value = [sizes.get(axis, sizes.get("*", None if axis == "f" else 1)) for axis in "btf"]
    if not isinstance(value, (list, tuple)) or len(value) != 3:
        raise ValueError(f"must be a dict of axes or a list of three sizes, not {values.show(value)}")
    return tuple(values.exactly(None, -1, 1)(size) != 1 for size in value)


# Also valid at the top level of a config, and handed down by a subnetwork.
PARAMETER_NOISE: dict[str, values.Check] = {
    "param_variational_noise": values.non_negative,
    "param_dropout": values.rate,
    "param_dropout_min_ndim": values.integer(0),
}

COMMON: dict[str, values.Check] = {
    "class": values.text,
    "from": _sources,
    "n_out": values.count,
    "dropout": values.rate,
    "dropout_noise_shape": _varying_axes,
    "loss": values.keyword(LOSSES),
    "loss_scale": values.number,
    "target": values.text,
    "is_output_layer": values.flag,
    "reuse_params": _reuse,
    "gradient_checkpoint": values.flag,
    **PARAMETER_NOISE,
}
