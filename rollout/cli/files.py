"""One run from an input to an output: what `generate` and `score` have in common."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from rollout.api import Engine
from rollout.cli import flags, lines
from rollout.cli.audit import Audit, FirstResult
from rollout.cli.output import Output, open_output, run_id
from rollout.cli.rows import Row
from rollout.cli.sources import Source
from rollout.cli.summary import Answers, Summary
from rollout.engine.fingerprint import TRAINER_SETTINGS
from rollout.errors import RequestError
from rollout.loading import checkpoint_folder
from rollout.results import Rollout, Score, Value

_CHANGE_RESULTS = (*TRAINER_SETTINGS, "tokenizer", "max_model_len")


@dataclass
class FileRun:
    engine: Engine
    rows: Iterator[Row]
    written: int  # How many lines the first of `rows` has from an earlier run.
    _source: Source
    _skips_bad_rows: bool
    _summary: Summary
    _output: Output
    _bar: Any
    skipped: int = 0

    def write(self, row: Row, results: Iterable[Rollout | Score | Value]) -> None:
        for result in results:
            self._output.write(row, fields := lines.result_fields(result, row.index))
            self._summary.add(row, fields)
        self._bar.update(row.index + 1 - self._bar.n)

    def refuse(self, row: Row, error: RequestError) -> None:
        """Call it in the row's turn, so that a run that stops here has written all before it."""
        message = f"{self._source.name}, {row.place}: {error}"
        if not self._skips_bad_rows or row.ends_input:
            raise RequestError(message) from error
        self.skipped += 1
        self._bar.write(f"skipped {message}", file=sys.stderr)


@contextmanager
def file_run(
    arguments: argparse.Namespace,
    settings: Mapping[str, Any],
    first_result: FirstResult,
    answers: Answers | None = None,
) -> Iterator[FileRun]:
    """`settings` are the command's own that its results depend on."""
    options = flags.given(arguments, flags.ENGINE)
    settings = {**settings, **flags.given(arguments, _CHANGE_RESULTS)}
    settings |= {"command": arguments.command, "prompt_field": arguments.prompt_field}
    with ExitStack() as stack:
        source, summary = Source(arguments.input, arguments.delimiter, stack), Summary(answers)
        folder = checkpoint_folder(arguments.model, options.pop("revision", None))
        output = stack.enter_context(
            open_output(arguments.output, source.file, run_id(settings, folder))
        )
        wants_bar = sys.stderr.isatty() if arguments.progress is None else arguments.progress
        total = source.count() if wants_bar else None
        rows, written = source.rows(), 0
        if not arguments.overwrite:
            output.require_same_run()
        engine = stack.enter_context(Engine(folder, **options))
        if arguments.overwrite:  # Only now that the model has loaded.
            output.clear()
        else:
            audit = Audit(engine, arguments.prompt_field, first_result)
            rows, written = output.resume(rows, audit, summary, has_gaps=arguments.skip_bad_rows)
        bar = tqdm(total=total, initial=output.rows_found, unit="row", disable=not wants_bar)
        stack.enter_context(bar)
        run = FileRun(engine, rows, written, source, arguments.skip_bad_rows, summary, output, bar)
        summary.start_clock()
        yield run
        said = str(summary)
    print(said, file=sys.stderr)
    if run.skipped:
        print(f"bad rows skipped: {run.skipped}", file=sys.stderr)
