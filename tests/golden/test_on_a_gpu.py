"""This checkout gives the bits that were recorded for its fingerprint."""

import pytest

from tests.golden import store
from tests.golden.cases import CASES
from tests.golden.workload import run


@pytest.mark.gate
@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_every_bit_is_as_recorded(case):
    fingerprint, parts = run(case, "cuda")
    recorded = store.load().get(fingerprint, {}).get(case)
    if recorded is None:  # Under `make gate` a skip is a failure.
        pytest.skip(
            f"{case} has no goldens for {fingerprint!r}: record them from a checkout that you "
            "trust, with python -m tests.golden.record CHECKOUT"
        )
    changed = store.changed_parts(recorded, store.digests(parts))
    assert not changed, f"{case} has other bits in {changed}, on {fingerprint!r}"
