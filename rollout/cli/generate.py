"""Samples each row's prompt, and writes one JSON line per sample."""

import argparse
from collections import deque
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from rollout.api import Engine
from rollout.cli import flags
from rollout.cli.files import file_run
from rollout.cli.flags import SWITCH, json_value
from rollout.cli.rows import Row
from rollout.cli.summary import Answers
from rollout.errors import RequestError
from rollout.request import Request
from rollout.results import Rollout
from rollout.sampling.noise import nth_seed
from rollout.sampling.params import SamplingParams

_BATCHES_AHEAD = 8  # So that a straggler, which holds up the output, does not idle the engine.
_SAMPLING: flags.Flags = {
    "n": {"type": int, "help": "samples per row"},
    "first_sample": {"type": int, "help": "the first sample index"},
    "seed": {"type": int, "help": "for every row; by default each has its own, by its index"},
    "max_tokens": {"type": int},
    "min_tokens": {"type": int},
    "temperature": {"type": float, "help": "0 is greedy"},
    "top_k": {"type": int},
    "top_p": {"type": float},
    "min_p": {"type": float},
    "logit_bias": {"type": json_value, "metavar": "JSON", "help": "from ids to numbers"},
    "repetition_penalty": {"type": float},
    "presence_penalty": {"type": float},
    "frequency_penalty": {"type": float},
    "json_schema": {"type": json_value, "metavar": "JSON", "help": "or @FILE"},
    "regex": {},
    "choices": {"nargs": "+", "metavar": "TEXT"},
    "thinking_budget": {"type": int},
    "thinking_tokens": {"nargs": 2, "metavar": ("OPENING", "CLOSING")},
    "stop": {"nargs": "+", "action": "extend", "metavar": "TEXT"},
    "stop_token_ids": {"nargs": "+", "action": "extend", "type": int, "metavar": "ID"},
    "ignore_eos": SWITCH,
    "logprob_mode": {"choices": ["tempered", "raw", "filtered"]},
    "top_logprobs": {"type": int},
    "logprob_token_ids": {"nargs": "+", "action": "extend", "type": int, "metavar": "ID"},
    "return_mask": SWITCH,
    "return_experts": SWITCH,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_files(parser)
    parser.add_argument("--answer-field", metavar="NAME", help="reports pass@k against this field")
    parser.add_argument(
        "--answer-pattern", metavar="REGEX", help="its last match in a text is that text's answer"
    )
    flags.add_flags(parser, "sampling (a row's sampling_params object overrides these)", _SAMPLING)


def run(arguments: argparse.Namespace) -> int:
    settings = flags.given(arguments, _SAMPLING)
    SamplingParams(**settings)  # Refuses a bad flag before the model is loaded.
    most = _BATCHES_AHEAD * max(256, getattr(arguments, "max_running", 0))
    field, answers = arguments.prompt_field, None
    if arguments.answer_field is not None:
        answers = Answers(arguments.answer_field, arguments.answer_pattern)
    elif arguments.answer_pattern is not None:
        raise RequestError("--answer-pattern needs --answer-field")

    def first_result(engine: Engine, row: Row) -> Rollout:
        return _submit(engine, row, field, replace(_params(row, settings), n=1)).result()[0]

    with file_run(arguments, settings, first_result, answers) as files:
        if answers and files.engine.tokenizer is None:
            raise RequestError("--answer-field compares text, so it needs a --tokenizer")
        waiting: deque[tuple[Row, Request | RequestError, int]] = deque()
        samples, written = 0, files.written

        def write_oldest() -> int:
            row, request, count = waiting.popleft()
            if isinstance(request, RequestError):
                files.refuse(row, request)
            else:
                files.write(row, request.result())
            return count

        for row in files.rows:
            try:
                params = _params(row, settings)
                if answers:
                    answers.of(row)
                if (count := params.n - written) > 0:
                    params = replace(params, n=count, first_sample=params.first_sample + written)
                    waiting.append((row, _submit(files.engine, row, field, params), count))
                    samples += count
            except RequestError as error:
                waiting.append((row, error, 1))
                samples += 1
            written = 0
            while waiting and (samples > most or _is_over(waiting[0][1])):
                samples -= write_oldest()
        while waiting:
            write_oldest()
    return 0


def _submit(engine: Engine, row: Row, field: str, params: SamplingParams) -> Request:
    return engine.submit(row.field(field, "--prompt-field"), params, **row.chat_options(field))


def _params(row: Row, settings: Mapping[str, Any]) -> SamplingParams:
    own = row.parsed("sampling_params") or {}
    if not isinstance(own, dict):
        raise RequestError(f"sampling_params must be an object, not {own!r}")
    if unknown := own.keys() - {each.name for each in fields(SamplingParams)}:
        raise RequestError(f"sampling_params has no setting {min(unknown)!r}")
    # A table that was written as JSON has null wherever a row had no value.
    own = {name: value for name, value in own.items() if value is not None}
    return SamplingParams(**{"seed": nth_seed(0, row.index + 1), **settings, **own})


def _is_over(request: Request | RequestError) -> bool:
    return isinstance(request, RequestError) or request.done()
