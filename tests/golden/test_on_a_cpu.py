"""This checkout gives the release's bits. Each CPU has its own, so the two run side by side."""

import json

import pytest

from tests.golden.cases import CASES
from tests.golden.workload import run
from tests.released.tree import RELEASE, export, has_commit, processes_on

pytestmark = pytest.mark.skipif(
    not has_commit(RELEASE), reason=f"commit {RELEASE} is not in this clone: git fetch --unshallow"
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    tree = tmp_path_factory.mktemp("release")
    export(RELEASE, tree)
    with processes_on(tree) as pool:
        yield pool


def spelled(parts):
    """As text, in which -0.0 differs from 0.0 and NaN equals itself."""
    return {
        f"{part}: {field}[{nth}]": json.dumps(value)
        for part, fields in parts.items()
        for field, values in fields.items()
        for nth, value in enumerate(values)
    }


@pytest.mark.parametrize("case", CASES)
def test_every_bit_is_the_releases(release, case):
    running = release.submit(run, case, "cpu")
    ours, theirs = spelled(run(case, "cpu")[1]), spelled(running.result()[1])
    assert ours.keys() == theirs.keys()
    changed = [name for name in theirs if ours[name] != theirs[name]]
    for name in changed:
        assert ours[name] == theirs[name], f"{name} is the first of {len(changed)} that changed"
