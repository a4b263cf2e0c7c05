"""Records a release's surface, routes and output files in this folder, from a checkout of it."""

import argparse
import tempfile
from pathlib import Path

from tests.released.tree import import_from

HERE = Path(__file__).parent


def main():
    parser = argparse.ArgumentParser("python -m tests.released.record", description=__doc__)
    parser.add_argument("tree", type=Path, help="a checkout of the release")
    tree = parser.parse_args().tree
    import_from(tree)
    from tests.released import routes, runs, surface

    command = surface.entry_point(tree)
    (HERE / "surface.txt").write_text("".join(f"{line}\n" for line in surface.facts(tree)))
    with tempfile.TemporaryDirectory() as model:
        runs.write_model(Path(model))
        for run in runs.RUNS:
            # A file that is there came from an earlier release, which is what it is kept for.
            if not (output := runs.FOLDER / f"{run}.jsonl").exists():
                assert command(runs.words(run, model, output)) == 0
        (HERE / "routes.txt").write_text("".join(f"{c}\n" for c in routes.calls(command, model)))


if __name__ == "__main__":
    main()
