"""Runs the golden workload on the library in a checkout, and stores its bits by fingerprint."""

import argparse
import os
import sys
import traceback
from concurrent.futures import as_completed
from pathlib import Path

from tests.golden import store
from tests.golden.cases import CASES
from tests.released.tree import processes_on


def run_case(name, device):
    """The import is late because it loads `rollout`, which only the workers may do."""
    from tests.golden.workload import run

    return run(name, device)


def add(goldens, fingerprint, case, found):
    """Adds one case's digests, and returns how they differ from other versions' on this setup."""
    if changed := store.changed_parts(goldens.get(fingerprint, {}).get(case, found), found):
        raise ValueError(
            f"{case} has other bits than were recorded for {fingerprint!r}, in {changed}. Bits "
            "change only with the version. If the workload changed, delete the case's entry first"
        )
    notes = []
    for other, cases in goldens.items():
        version, _, setup = other.partition("; ")
        is_comparable = setup == fingerprint.partition("; ")[2] and case in cases
        if is_comparable and (changed := store.changed_parts(cases[case], found)):
            notes.append(f"differs from {version} in {changed}")
    goldens.setdefault(fingerprint, {})[case] = found
    return notes


def main():
    parser = argparse.ArgumentParser("python -m tests.golden.record", description=__doc__)
    parser.add_argument("tree", type=Path, help="a checkout of the commit whose bits are right")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--output", type=Path, default=store.GOLDENS)
    arguments = parser.parse_args()

    goldens, failed = store.load(arguments.output), []
    os.environ["OMP_NUM_THREADS"] = "1"  # The workers have a core each.
    with processes_on(arguments.tree, min(len(os.sched_getaffinity(0)), 16)) as pool:
        runs = {pool.submit(run_case, case, arguments.device): case for case in arguments.cases}
        for done in as_completed(runs):
            case = runs[done]
            try:
                fingerprint, parts = done.result()
                notes = add(goldens, fingerprint, case, store.digests(parts))
            except Exception:  # The other cases are still worth having.
                traceback.print_exc()
                failed.append(case)
            else:
                store.save(goldens, arguments.output)
                print(f"recorded {case}", *notes, sep="; ", flush=True)
    if failed:
        sys.exit(f"not recorded: {', '.join(failed)}")


if __name__ == "__main__":
    main()
