"""What a layer class's function is handed."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from gradcheckpoint.network import initializers, values
from gradcheckpoint.network.frames import Frames
from gradcheckpoint.network.parameters import Parameters
from gradcheckpoint.network.wiring import LayerSpec

# RETURNN's default: one dropout mask over the features, shared by all frames of all sequences.
_FEATURES_ONLY = (False, False, True)


class Layer:
    """A layer that is being built. A ``ValueError`` from its function becomes a ``ConfigError`` with its name."""

    def __init__(self, spec: LayerSpec, sources: Sequence[Frames], parameters: Parameters) -> None:
        self.sources = tuple(sources)
        self.training = parameters.training
        self.updates: list[tf.Operation] = []  # Ops to run with each training step.
        self._spec = spec
        self._parameters = parameters
        self._input: Frames | None = None

    @property
    def input(self) -> Frames:
        """The sources side by side along the feature axis, after the layer's ``dropout``."""
        if self._input is None:
            frames = self.sources[0]
            if len(self.sources) > 1:
                frames = frames.holding(tf.concat([source.dense() for source in self.sources], axis=-1))
            if self._spec.options.get("dropout"):
                axes = self._spec.options.get("dropout_noise_shape", _FEATURES_ONLY)
                frames = frames.holding(self.dropout(frames.dense(), self._spec.options["dropout"], axes))
            self._input = frames
        return self._input

    def parameter(self, name: str, shape: Sequence[int], init: object = "glorot_uniform") -> tf.Tensor:
        """A trainable parameter, with ``reuse_params``, noise and weight dropout applied."""
        self._parameters.variable(self._spec, name, shape, initializers.check(init), trainable=True)
        return self._parameters.noisy(self._spec, name)

    def state(self, name: str, shape: Sequence[int], init: object = 0.0) -> tf.Variable:
        """A variable that is not trained, for the ops in ``updates`` to change."""
        return self._parameters.variable(self._spec, name, shape, initializers.check(init), trainable=False)

    def dropout(self, value: tf.Tensor, rate: float, varying_axes: Sequence[bool] | None = None) -> tf.Tensor:
        """Dropout in training only, with one mask along each axis that is false in ``varying_axes``."""
        if not rate:
            return value
        shape = None
        if varying_axes is not None and not all(varying_axes):
            shape = [(value.shape[i] or tf.shape(value)[i]) if varies else 1 for i, varies in enumerate(varying_axes)]
        return self._parameters.dropout(value, rate, shape)


def build_layer(
    spec: LayerSpec, sources: Sequence[Frames], parameters: Parameters
) -> tuple[Frames, list[tf.Operation]]:
    """Call the layer's function, check what it made, and return its output and its updates."""
    for path, source in zip(spec.sources, sources):
        if source.time != sources[0].time:
            raise ValueError(
                f"its sources differ in length: for T input frames, {spec.sources[0]!r} has {sources[0].time} "
                f"and {path!r} has {source.time}"
            )
    layer = Layer(spec, sources, parameters)
    options = {key: spec.options[key] for key in spec.layer_class.checks if key in spec.options}
    output = spec.layer_class.function(layer, **options)
    if tf.is_tensor(output):
        output = sources[0].holding(output)
    if not isinstance(output, Frames):
        raise ValueError(f"its class must return a tensor, not {values.show(output)}")
    if output.dim != spec.options.get("n_out", output.dim):
        raise ValueError(f"its output has {output.dim} features, but 'n_out' or its target has {spec.options['n_out']}")
    if spec.options.get("dropout") and layer._input is None:
        raise ValueError("its class takes no 'dropout': put a dropout layer before it")
    made = parameters.names(spec.path)
    for name in spec.inherited.reuse.by_parameter:
        if name not in made:
            raise ValueError(f"'reuse_params' maps {name!r}, which is no parameter. {values.suggest(name, made)}")
    return output, layer.updates
