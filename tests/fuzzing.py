"""Hypothesis settings and values for the tests of parsers. ``FUZZ_FACTOR=20`` runs twenty times the examples."""

import os

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def seeded(examples):
    return settings(
        max_examples=examples * int(os.environ.get("FUZZ_FACTOR", "1")),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def _nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


# Made on demand, as Hypothesis could not print some of them.
ODD_VALUES = st.sampled_from(
    [
        lambda: 10**5000,
        lambda: -(10**5000),
        lambda: 10**400,
        lambda: 2**63,
        lambda: _nested(5000),
        lambda: np.int8(3),
        lambda: np.uint64(2**64 - 1),
        lambda: np.float16(0.5),
        lambda: np.float32("nan"),
        lambda: np.True_,
        lambda: np.str_("auto"),
        lambda: np.array(3),
        lambda: np.ones((2, 2), int),
        lambda: b"auto",
        lambda: "\udcff",
        lambda: 1j,
        lambda: len,
        lambda: {1, 2},
    ]
).map(lambda make: make())

ANYTHING = st.recursive(
    st.one_of(ODD_VALUES, st.none(), st.booleans(), st.integers(), st.floats(), st.fractions(), st.text()),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)
