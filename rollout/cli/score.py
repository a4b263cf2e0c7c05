"""Scores each row's completion after its prompt, and writes one JSON line per row: its logprobs, or
with a reward or value model its values and its reward."""

import argparse
import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rollout.api import Engine
from rollout.cli import flags
from rollout.cli.files import file_run
from rollout.cli.rows import Row
from rollout.errors import RequestError
from rollout.prompts import Vocabulary
from rollout.results import Score, Value
from rollout.sampling.params import ScoringParams

_BATCH_ROWS, _BATCH_CHARACTERS = 512, 1 << 18
_SCORING: flags.Flags = {
    "temperature": {"type": float},
    "top_logprobs": {"type": int},
    "logprob_token_ids": {"nargs": "+", "action": "extend", "type": int, "metavar": "ID"},
    "entropy": flags.SWITCH,
}
_Scored = list[tuple[Row, Score | Value | RequestError]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_files(parser)
    parser.add_argument("--completion-field", default="completion", metavar="NAME")
    parser.add_argument(
        "--token-ids-field", metavar="NAME", help="has --logprob-token-ids for each position"
    )
    flags.add_flags(parser, "scoring", _SCORING)


def run(arguments: argparse.Namespace) -> int:
    settings, field = flags.given(arguments, _SCORING), arguments.completion_field
    ScoringParams(**settings)  # Refuses a bad flag before the model is loaded.
    if (ids_field := arguments.token_ids_field) and "logprob_token_ids" in settings:
        raise RequestError("--token-ids-field takes the place of --logprob-token-ids; give one")

    def logprob(engine: Engine, rows: list[Row]) -> list[Score] | list[Value]:
        """The engine takes one set of tools for a call, so each prompt is made into ids here."""
        vocabulary = Vocabulary(engine.vocab_size, engine.tokenizer, engine.max_model_len)
        prompts = [row.prompt_ids(arguments.prompt_field, vocabulary) for row in rows]
        completions = _each_its_own([row.field(field, "--completion-field") for row in rows])
        if ids_field:
            ids = [row.field(ids_field, "--token-ids-field") for row in rows]
            if not all(isinstance(each, list) for each in ids):
                raise RequestError(f"{ids_field} must have a list of ids for each position")
            return engine.logprob(prompts, completions, logprob_token_ids=ids, **settings)
        if engine._inputs.has_scalar_head and not settings:
            return engine.value(prompts, completions)
        return engine.logprob(prompts, completions, **settings)

    # The engine closes first, which ends any call that the pool would wait for.
    with (
        ThreadPoolExecutor(2) as pool,
        file_run(
            arguments,
            settings
            | {"completion_field": field}
            | ({"ids_field": ids_field} if ids_field else {}),
            lambda engine, row: logprob(engine, [row])[0],
        ) as files,
    ):

        def score(rows: list[Row]) -> _Scored:
            """A refused call has run nothing, so halving finds the bad rows at little cost."""
            try:
                return list(zip(rows, logprob(files.engine, rows), strict=True))
            except RequestError as error:
                if len(rows) == 1:
                    return [(rows[0], error)]
            return score(rows[: len(rows) // 2]) + score(rows[len(rows) // 2 :])

        def write(scored: _Scored) -> None:
            for row, result in scored:
                if isinstance(result, RequestError):
                    files.refuse(row, result)
                else:
                    files.write(row, [result])

        # While one batch is read or written, the engine has another.
        running: deque[Future[_Scored]] = deque()
        for batch in _batches(itertools.islice(files.rows, files.written, None)):
            running.append(pool.submit(score, batch))
            if len(running) > 2:
                write(running.popleft().result())
        while running:
            write(running.popleft().result())
    return 0


def _each_its_own(values: list[Any]) -> list[Any]:
    """The engine would take a list of numbers for one completion."""
    for value in values:
        if not isinstance(value, str | list):
            raise RequestError(f"the completion must be text or a list, not {value!r}")
    return values


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """The first are small, so that results show at once."""
    batch, size, most = [], 0, 8
    for row in rows:
        batch.append(row)
        size += row.size
        if len(batch) == most or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size, most = [], 0, min(2 * most, _BATCH_ROWS)
    if batch:
        yield batch
