"""The table of layer classes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.network import values
from gradcheckpoint.network.common_options import COMMON

LayerFunction = TypeVar("LayerFunction", bound=Callable[..., Any])

SUBNETWORK = "subnetwork"


@dataclass(frozen=True)
class LayerClass:
    function: Callable[..., Any]
    checks: dict[str, values.Check]
    required: tuple[str, ...]


CLASSES: dict[str, LayerClass] = {}


def register_layer(name: str, /, **checks: values.Check) -> Callable[[LayerFunction], LayerFunction]:
    """Make a function the layer class ``name``.

    The function takes a ``Layer`` and returns a batch x time x feature tensor. Its keyword-only arguments are the
    class's options; those without a default are required. ``checks`` gives an option a function that returns its value
    or raises ``ValueError``.

        @register_layer("scale")
        def scale(layer, *, factor=1.0):
            return factor * layer.parameter("gain", [layer.input.dim], 1.0) * layer.input.value
    """
    if not isinstance(name, str):
        raise ConfigError('register_layer needs the name of the class: write @register_layer("name")')

    def register(function: LayerFunction) -> LayerFunction:
        # Users' classes may be replaced, since a Python config registers its own each time it is loaded.
        if name == SUBNETWORK or (name in CLASSES and _is_built_in(CLASSES[name].function)):
            raise ConfigError(f"{name!r} is a built-in layer class: choose another name")
        arguments = [p for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY]
        options = [argument.name for argument in arguments]
        for option in options:
            if option in COMMON and option != "n_out":
                raise ConfigError(f"layer class {name!r}: every layer has the option {option!r}; choose another name")
        for option in checks:
            if option not in options:
                raise ConfigError(f"layer class {name!r}: {option!r} has a check but is no keyword-only argument")
        CLASSES[name] = LayerClass(
            function,
            checks={option: checks.get(option) or COMMON.get(option, values.anything) for option in options},
            required=tuple(argument.name for argument in arguments if argument.default is argument.empty),
        )
        return function

    return register


def _is_built_in(function: Callable[..., Any]) -> bool:
    return (function.__module__ or "").startswith(f"{__package__}.")
