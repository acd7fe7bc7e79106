"""Opens a saved ``.keras`` model with Keras' safe loading. Importing this loads TensorFlow."""

from __future__ import annotations

import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

import keras

from gradcheckpoint.errors import CheckpointWarning, ConfigError
from gradcheckpoint.hosts.keras.comparison import blaming_the_model

_STAND_IN_LOSS = "mean_squared_error"


def load(path: Path) -> tuple[Any, dict[str, Any]]:
    """Return the model, and the arguments for its ``compile``: the saved loss, or else a mean square."""
    _check_keras()
    _check_archive(path)
    try:
        model = _load(path, compiled=True)
    except ConfigError:
        model = _load(path, compiled=False)
        message = f"the loss, optimizer or metrics in {path} cannot be loaded, so the loss is a mean square"
        warnings.warn(message, CheckpointWarning, stacklevel=2)
    if not isinstance(model, keras.Model):
        raise ConfigError(f"{path} holds a {type(model).__name__}, which is not a Keras model")
    if not model.compiled:
        return model, {"loss": _STAND_IN_LOSS}
    loss_weights = (model.get_compile_config() or {}).get("loss_weights")
    return model, {"loss": model.loss or _STAND_IN_LOSS, "loss_weights": loss_weights, "jit_compile": model.jit_compile}


def _check_keras() -> None:
    if keras.__version__.startswith("2."):
        raise ConfigError(
            f"comparing a .keras model needs Keras 3, which comes with TensorFlow 2.16 and later; this is Keras "
            f"{keras.__version__}, whose dropout cannot be made to draw the same numbers in two steps"
        )
    if keras.backend.backend() != "tensorflow":
        raise ConfigError(f"Keras is set to its {keras.backend.backend()} backend; set KERAS_BACKEND=tensorflow")


def _check_archive(path: Path) -> None:
    """Keras reports all of these faults as a file that was not found."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{path} is not a regular file")
    try:
        if not path.stat().st_size:
            raise ConfigError(f"{path} is empty")
        zipfile.ZipFile(path).close()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise ConfigError(f"{path} is not a whole zip archive: it is damaged, or is not a .keras model") from None


def _load(path: Path, *, compiled: bool) -> Any:
    try:
        with blaming_the_model(f"Keras cannot load {path}"):
            # Keras would take a relative path such as "gs://..." for an address.
            return keras.saving.load_model(str(path.absolute()), compile=compiled, safe_mode=True)
    except ConfigError as error:
        if "safe_mode=False" not in str(error.__cause__):
            raise
        raise ConfigError(
            f"{path} holds code, such as a Lambda layer with a Python function, which safe loading refuses to run. "
            "Replace that layer, or load the model in your own program and call gradcheckpoint.hosts.keras.enable"
        ) from error
