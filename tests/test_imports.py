"""Imports go one way between the layers."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LEAVES = (
    "rollout.threads",
    "rollout.errors",
    "rollout.checks",
    "rollout.limits",
    "rollout.rpc",
    "rollout.version",
)
MAY_IMPORT = {
    "kernels": ["kernels"],
    "sampling": ["kernels", "sampling"],
    "weights": ["kernels", "weights"],
    "engine": ["kernels", "sampling", "weights", "engine"],
    "engine/scheduling": ["engine.scheduling", "engine.cache", "engine.sequence", "kernels.batch"],
}


def imports(folder, but=()):
    for path in set((ROOT / folder).rglob("*.py")) - {ROOT / folder / name for name in but}:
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


# Any import of a submodule first runs `rollout/__init__.py`, which loads the whole API. An empty
# package stands in for it, so that only what the scheduler's modules ask for is loaded.
LOAD_SCHEDULING = """
import importlib, pkgutil, sys, types

sys.modules["rollout"] = types.ModuleType("rollout")
sys.modules["rollout"].__path__ = ["rollout"]
package = importlib.import_module("rollout.engine.scheduling")
for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


def test_scheduling_needs_no_torch():
    loaded = subprocess.check_output([sys.executable, "-c", LOAD_SCHEDULING], cwd=ROOT, text=True)
    assert "rollout.engine.scheduling.scheduler" in loaded.split()
    assert "torch" not in loaded.split()
    # An import inside a function has not run yet.
    assert not [name for name in imports("engine/scheduling") if name.startswith("torch")]


def test_the_api_loads_no_rpc_library():
    program = "import sys, rollout; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert not {"zmq", "msgspec", "ray"} & set(loaded.split())


@pytest.mark.parametrize("folder", ["recipes", "benchmarks"])
def test_programs_use_the_public_api_only(folder):
    import rollout

    inside = "kernels.py", "host.py", "draft_head.py"  # These benchmarks time what is inside.
    names = imports(folder, but=inside if folder == "benchmarks" else ())
    ours = {name.removeprefix("rollout.") for name in names if name.startswith("rollout.")}
    ours = {name for name in ours if not name.startswith(f"{folder}.")}
    assert ours <= {*rollout.__all__, "integrations.trl.GRPOTrainer"}
