"""A pytest plugin: a test whose dependency is missing is skipped, but fails where it is meant to run.

A test names what it depends on with ``pytest.importorskip(name)``, given no ``reason``, or with ``needs(name)``. Where
``TESTS_MAY_LACK`` is set, as in CI, only the dependencies that it lists may be missing. Other skips are left alone.
"""

import importlib.util
import os
import re

import pytest

MAY_LACK = "TESTS_MAY_LACK"

# The first wording is that of pytest.importorskip.
_MISSING = re.compile(r"could not (?:import|find) '([^'.]+)")


def needs(name, *, found=None, hint="install it"):
    """Return the marker for a test that needs the package ``name``, or something else that is ``found`` or not."""
    if found is None:
        found = importlib.util.find_spec(name) is not None
    return pytest.mark.skipif(not found, reason=f"could not find {name!r}: {hint}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _enforced((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _enforced((yield))


def _enforced(report):
    if MAY_LACK in os.environ and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        missing = _MISSING.search(reason)
        if missing and missing[1] not in os.environ[MAY_LACK].split():
            report.outcome = "failed"
            report.longrepr = f"{missing[1]} is missing, and {MAY_LACK} does not list it. {reason}"
    return report
