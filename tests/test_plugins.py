"""The suite's own pytest plugins, each in a run of its own."""

import os
from pathlib import Path

import pytest

from tests.dependencies import MAY_LACK

SKIPS = """
import pytest
from tests.dependencies import needs

def test_imported():
    pytest.importorskip("absent_package.part")

@needs("absent_package")
def test_marked(): ...

@needs("absent-program", found=False)
def test_program(): ...

@needs("pytest")
def test_present(): ...

@pytest.mark.skipif(True, reason="for another TensorFlow")
def test_not_for_this_version(): ...
"""

# A stand-in for TensorFlow, which would take seconds to load twice.
TENSORFLOW = """
from types import SimpleNamespace

allocated = []
config = SimpleNamespace(experimental=SimpleNamespace(get_memory_info=lambda device: len(allocated)))
"""

READS = """
import os
import pytest
import tensorflow as tf

tf.allocated.append("when the module is imported")

@pytest.mark.allocator
@pytest.mark.parametrize("name", ["first", "a::b [c]"])
def test_alone(name):
    tf.allocated.append(name)
    assert tf.config.experimental.get_memory_info("CPU:0") == 2

def test_unmarked():
    tf.config.experimental.get_memory_info("CPU:0")

@pytest.mark.allocator
def test_fails():
    assert 1 + 1 == 3

@pytest.mark.allocator
def test_dies():
    os._exit(0)

@pytest.mark.allocator
def test_skips():
    pytest.skip("not here")
"""


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv(MAY_LACK, raising=False)


@pytest.mark.parametrize(
    ("may_lack", "outcomes"),
    [
        (None, {"skipped": 5}),
        ("", {"skipped": 1, "failed": 1, "errors": 3}),
        ("jax absent_package", {"skipped": 4, "errors": 1}),
    ],
)
def test_a_missing_dependency_fails_where_it_is_not_allowed_for(pytester, monkeypatch, may_lack, outcomes):
    if may_lack is not None:
        monkeypatch.setenv(MAY_LACK, may_lack)
    pytester.makeconftest("pytest_plugins = ['tests.dependencies']")
    pytester.makepyfile(test_each=SKIPS, test_whole="import pytest\npytest.importorskip('absent_package')")
    pytester.runpytest_subprocess("--continue-on-collection-errors").assert_outcomes(passed=1, **outcomes)


def test_only_a_fresh_process_reads_the_allocator(pytester):
    pytester.makeconftest("pytest_plugins = ['tests.fresh_process']")
    pytester.makepyfile(tensorflow=TENSORFLOW, test_reads=READS)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=3, skipped=1)
    result.stdout.fnmatch_lines(["*needs @pytest.mark.allocator*", "*assert (1 + 1) == 3*", "*BrokenProcessPool*"])
