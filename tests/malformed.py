"""Hypothesis strategies for input that is nearly right, or not at all."""

import json

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

# Hypothesis also draws the constants of whichever modules are imported. A seeded test would then
# depend on the tests that ran before it in its process.
providers._get_local_constants = lambda: providers._local_constants
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
JSON = st.recursive(
    SCALARS | st.sampled_from([-1, 2**31, 2**63, 10**400, 1e308, "\ud800", "\0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


@st.composite
def with_one_change(draw, value):
    """Some part of a JSON value, at any depth, is replaced or left out."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 9)) == 9:
        return draw(JSON)
    changed = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 4)) == 4:
        del changed[key]
    else:
        changed[key] = draw(with_one_change(value[key]))
    return changed


@st.composite
def spliced(draw, data):
    """Some of the bytes are replaced by others."""
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.integers(0, 4)) :]


def encoded(values):
    return values.map(lambda value: json.dumps(value).encode())
