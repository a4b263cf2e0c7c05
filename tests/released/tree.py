"""Runs this checkout's test code on the library of another checkout, such as the release.

It imports nothing of `rollout` itself, so a new process can still choose where that comes from.
"""

import importlib
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE = "2be3f5b"


def has_commit(commit):
    """A shallow clone lacks it, and so does a copy without git."""
    if not (ROOT / ".git").exists():
        return False
    asked = ["git", "cat-file", "-e", f"{commit}^{{commit}}"]
    return subprocess.run(asked, cwd=ROOT, capture_output=True).returncode == 0


def export(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def processes_on(tree, count=1):
    """An executor in whose processes `rollout` is the one in `tree`."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(count, context, import_from, (Path(tree).resolve(),))


def import_from(tree):
    """Makes `rollout` the one in `tree`, while `tests` stays this checkout's."""
    tree = Path(tree).resolve()
    sys.path.insert(0, str(tree))
    found = Path(importlib.import_module("rollout").__file__).resolve().parent
    sys.path.remove(str(tree))
    if found != tree / "rollout":
        raise ImportError(f"rollout came from {found}, and not from {tree}")
