"""Imports go one way between the layers."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LEAVES = (
    "rollout.threads",
    "rollout.errors",
    "rollout.checks",
    "rollout.limits",
    "rollout.version",
)
MAY_IMPORT = {
    "kernels": ["kernels"],
    "sampling": ["kernels", "sampling"],
    "weights": ["kernels", "weights"],
    "engine": ["kernels", "sampling", "weights", "engine"],
    "engine/scheduling": ["engine.scheduling"],
}


def imports(folder, but=None):
    for path in set((ROOT / folder).rglob("*.py")) - {ROOT / folder / str(but)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below(layer):
    allowed = (*LEAVES, *(f"rollout.{name}" for name in MAY_IMPORT[layer]))
    ours = {name for name in imports(layer) if name.startswith("rollout")}
    assert ours
    assert {name for name in ours if not name.startswith(allowed)} == set()


def test_scheduling_needs_no_torch():
    assert not [name for name in imports("engine/scheduling") if name.startswith("torch")]


@pytest.mark.parametrize("folder", ["recipes", "benchmarks"])
def test_programs_use_the_public_api_only(folder):
    import rollout

    names = imports(folder, but="kernels.py")  # The kernel benchmark has to reach inside.
    ours = {name.removeprefix("rollout.") for name in names if name.startswith("rollout.")}
    ours = {name for name in ours if not name.startswith(f"{folder}.")}
    assert ours <= {*rollout.__all__, "integrations.trl.GRPOTrainer"}
