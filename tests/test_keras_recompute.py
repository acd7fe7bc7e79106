"""Keras picks its backend on import, and bert4keras3 patches Keras, so each backend has a process of its own."""

import importlib.metadata
import os
import pathlib
import subprocess
import sys
import types

import pytest

from gradcheckpoint import ConfigError
from gradcheckpoint.hosts import keras as host
from tests.dependencies import needs

KERAS = tuple(map(int, importlib.metadata.version("keras").split(".")[:2]))
TESTS = pathlib.Path(__file__).parent

# A None in sys.modules makes the import fail, as it would where TensorFlow is not installed.
WITHOUT_TENSORFLOW = "import sys, pytest; sys.modules['tensorflow'] = None; sys.exit(pytest.main(sys.argv[1:]))"


@pytest.mark.skipif(KERAS < (3, 6), reason="recompute needs Keras 3.6")
@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs(name)) for name in ("tensorflow", "jax", "torch")])
def test_backend(backend):
    start = ["-m", "pytest"] if backend == "tensorflow" else ["-c", WITHOUT_TENSORFLOW]
    result = subprocess.run(
        [sys.executable, *start, "-q", str(TESTS / "keras_recompute_cases.py")],
        cwd=TESTS.parent,
        env={**os.environ, "KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("version", ["2.13.1", "3.0.5", "3.5.0", "3.5.0.dev2024091803"])
def test_an_older_keras_is_told_the_version_that_it_needs(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", types.SimpleNamespace(__version__=version))
    for name in ("layers", "private"):
        monkeypatch.delitem(sys.modules, f"{host.__name__}.{name}", raising=False)
        monkeypatch.delattr(host, name, raising=False)
    with pytest.raises(ImportError, match=f"needs Keras 3.6 or later, not {version}") as caught:
        from gradcheckpoint.hosts.keras import recompute  # noqa: F401
    assert isinstance(caught.value, ConfigError)
