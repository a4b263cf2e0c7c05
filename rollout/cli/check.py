"""Checks that no bit changes with batching, caching or the like, on this model and this machine."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollout import train
from rollout.api import Engine
from rollout.cli import flags
from rollout.engine.fingerprint import TRAINER_SETTINGS
from rollout.engine.options import resolve_device
from rollout.errors import ModelError
from rollout.loading import checkpoint_folder
from rollout.results import Rollout
from rollout.sampling.params import SamplingParams

_LENGTHS = (1, 15, 58, 64, 505)  # With their outputs they cross a tile, a page and a chunk.
_TOKENS = 12
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0},
    {"top_k": 40, "min_p": 0.01},
    {"repetition_penalty": 1.2, "temperature": 1.2},
    {},
)
_Trace = list[tuple[int, float]]  # Each token's id and logprob, rollout after rollout.
_Outcome = tuple[str, _Trace, _Trace]  # What was tried, what came, and what should have.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--trainer", action="store_true", help="also load the model in transformers and align it"
    )


def run(arguments: argparse.Namespace) -> int:
    options = flags.given(arguments, flags.ENGINE)
    folder = checkpoint_folder(arguments.model, options.pop("revision", None))
    failures = 0
    for name, found, wanted in _outcomes(folder, options, arguments.trainer):
        differing = sum(ours != theirs for ours, theirs in zip(found, wanted, strict=True))
        verdict = "FAILED" if differing else "ok"
        print(f"{verdict:7}{name}: {differing} of {len(wanted)} tokens differ", flush=True)
        failures += differing > 0
    return int(failures > 0)


def _outcomes(folder: Path, options: dict[str, Any], has_trainer: bool) -> Iterator[_Outcome]:
    def start(**changes: Any) -> Engine:
        return Engine(folder, **options | changes)

    with start(max_running=1, prefix_cache=False, cuda_graphs=False, speculation=None) as engine:
        print(engine.fingerprint, flush=True)
        prompts, params = _requests(engine, options.get("vocab_limit"))
        alone = engine.generate(prompts, params, progress=False)
    if errors := [each.error for each in alone if each.error]:
        raise ModelError(f"the model cannot be checked, as {errors[0]}")
    wanted = _trace(alone)

    def again(engine: Engine, copies: int = 1) -> _Trace:
        requests = [
            engine.submit(*each) for each in zip(prompts * copies, params * copies, strict=True)
        ]
        return _trace([each for request in requests for each in request.result()])

    with start() as engine:
        yield "in one batch", again(engine), wanted
        copies = 24 if resolve_device(options.get("device", "auto")).type == "cuda" else 3
        yield "in a larger batch, from the prefix cache", again(engine, copies), wanted * copies
        yield "scored", _scored(partial(_engine_logprobs, engine), alone, params), wanted
        yield "resubmitted half-way", _resubmitted(engine, alone, params), wanted
        engine.sleep(level=2)
        engine.wake()
        engine.update_weights(folder)
        yield "after a sleep and an update", again(engine), wanted
    pool = max(map(len, prompts)) + _TOKENS + 64
    with start(max_step_tokens=37, kv_tokens=pool, max_model_len=None) as engine:
        yield "prefilled in small parts, in a tight KV pool", again(engine), wanted
    with start(speculation=options.get("speculation", "suffix"), max_running=4) as engine:
        found = again(engine) + again(engine)
        yield f"with {engine.stats()['drafted_tokens']} tokens drafted", found, wanted * 2
    if has_trainer:
        yield "in the aligned trainer", _scored(_trainer(folder, options), alone, params), wanted


def _requests(engine: Engine, limit: int | None) -> tuple[list[list[int]], list[SamplingParams]]:
    rng, room = np.random.default_rng(0), engine.max_model_len - _TOKENS
    if room < 1:
        raise ModelError(f"the check needs a max_model_len above {_TOKENS}")
    prompts = [rng.integers(limit or engine.vocab_size, size=min(n, room)) for n in _LENGTHS]
    common: dict[str, Any] = {"n": 2, "max_tokens": _TOKENS, "ignore_eos": True}
    params = [SamplingParams(seed=k, **common, **each) for k, each in enumerate(_SETTINGS)]
    return [each.tolist() for each in prompts], params


def _trace(rollouts: list[Rollout]) -> _Trace:
    """A rollout that ended early is padded with tokens that equal no other."""
    tokens: _Trace = []
    for each in rollouts:
        tokens += zip(each.token_ids, each.logprobs, strict=True)
        tokens += [(-1, 0.0)] * (_TOKENS - len(each.token_ids))
    return tokens


def _resubmitted(engine: Engine, rollouts: list[Rollout], params: list[SamplingParams]) -> _Trace:
    half = _TOKENS // 2
    rests = engine.generate(
        [each.prompt_ids + each.token_ids[:half] for each in rollouts],
        [
            replace(params[r.prompt_index], n=1, first_sample=r.sample_index, max_tokens=half)
            for r in rollouts
        ],
        progress=False,
    )
    return _trace(
        [
            replace(
                r,
                token_ids=a.token_ids[:half] + r.token_ids,
                logprobs=a.logprobs[:half] + r.logprobs,
            )
            for a, r in zip(rollouts, rests, strict=True)
        ]
    )


def _scored(
    logprobs: Callable[[Rollout, float], list[float]],
    rollouts: list[Rollout],
    params: list[SamplingParams],
) -> _Trace:
    scored = (logprobs(each, params[each.prompt_index].temperature) for each in rollouts)
    return _trace([replace(r, logprobs=new) for r, new in zip(rollouts, scored, strict=True)])


def _engine_logprobs(engine: Engine, rollout: Rollout, temperature: float) -> list[float]:
    (score,) = engine.logprob([rollout.prompt_ids], [rollout.token_ids], temperature=temperature)
    return score.logprobs


def _trainer(folder: Path, options: dict[str, Any]) -> Callable[[Rollout, float], list[float]]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    model.to(resolve_device(options.get("device", "auto")))
    train.align(model, **{n: options[n] for n in TRAINER_SETTINGS if n in options})

    def logprobs(rollout: Rollout, temperature: float) -> list[float]:
        with torch.no_grad():
            pair = [rollout.prompt_ids], [rollout.token_ids]
            return train.logprob(model, *pair, temperature=temperature)[0].tolist()

    return logprobs
