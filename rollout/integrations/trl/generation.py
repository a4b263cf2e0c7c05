"""The engine behind the interface that TRL's trainers expect of vLLM."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any

from torch import nn

from rollout.api import Engine
from rollout.errors import EngineStateError, RequestError
from rollout.integrations.trl.masks import MaskCarrier
from rollout.results import Rollout
from rollout.sampling.params import GRAMMAR_FIELDS, SamplingParams

_OURS_TO_SET = {"n", "seed", "first_sample", "logprob_mode"}


def sampling_params(trainer: Any) -> SamplingParams:
    """What the trainer's config asks for. A setting that the engine lacks is refused."""
    args, extra = trainer.args, dict(trainer.args.generation_kwargs or {})
    allowed = {each.name for each in fields(SamplingParams)} - _OURS_TO_SET
    refused = {
        **{f"generation_kwargs[{name!r}]": name not in allowed for name in extra},
        # The trainer scores at its own temperature, so the two would differ.
        "generation_kwargs['temperature']": "temperature" in extra,
    }
    if names := [name for name, is_set in refused.items() if is_set]:
        raise RequestError(f"the engine does not support this config's {', '.join(names)}")
    settings: Mapping[str, Any] = {
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p or 0.0,
        "repetition_penalty": args.repetition_penalty,
        "regex": args.vllm_structured_outputs_regex,
        "stop_token_ids": trainer.eos_token_ids,
        "ignore_eos": True,  # TRL takes any other ending for a truncation.
    }
    params = SamplingParams(**{**settings, **extra})
    corrects = getattr(trainer, "vllm_importance_sampling_correction", False)  # Only GRPO can.
    return _with_masks(params) if corrects else params


def _with_masks(params: SamplingParams) -> SamplingParams:
    """With vLLM, TRL takes each softmax over the ids that the filters and the grammar kept."""
    penalties = {
        "repetition_penalty": params.repetition_penalty != 1,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "logit_bias": any(
            each not in (0, -math.inf) for each in (params.logit_bias or {}).values()
        ),
    }
    if names := [name for name, is_set in penalties.items() if is_set]:
        warnings.warn(
            f"no mask records {', '.join(names)}, so the loss takes the policy's softmax over the "
            "whole vocabulary, with no importance weight. TRL with vLLM would correct for the "
            "penalty and the filters, and so compute another loss",
            stacklevel=5,
        )
        return params
    is_filtered = params.top_k or params.top_p < 1 or params.min_p
    has_grammar = any(getattr(params, name) is not None for name in GRAMMAR_FIELDS)
    if params.temperature and (is_filtered or has_grammar):
        return replace(params, logprob_mode="filtered", return_mask=True)
    return params


class Generation:
    def __init__(self, engine: Engine, params: SamplingParams, *, sleeps: bool) -> None:
        self._engine, self._params, self._sleeps = engine, params, sleeps
        self._first_sample = 0
        self.first_turns: list[Rollout] = []  # Of the last batch.
        self.masks = MaskCarrier(params.top_k or 0, engine.vocab_size)
        limits = SimpleNamespace(max_model_len=engine.max_model_len)
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=limits))
        if sleeps:
            engine.sleep(level=2)

    @contextmanager
    def batch(self, model: nn.Module, key: object, first_sample: int) -> Iterator[None]:
        """Spans all the turns of one batch, which so share their KV. `key` decides the seed."""
        digest = hashlib.blake2b(repr(key).encode(), digest_size=7).digest()
        self._params = replace(self._params, seed=int.from_bytes(digest))
        self._first_sample, self.first_turns = first_sample, []
        self.masks.start_batch(is_training=model.training)
        self._engine.wake("weights")
        try:
            self._engine.update_weights(model)
            self._engine.wake()
            yield
        finally:
            if self._sleeps:
                self._engine.sleep(level=2)

    def sync_weights(self) -> None:
        """`batch` has sent them by the time that TRL asks."""

    def generate(
        self,
        prompts: list[list[int]],
        images: object,
        num_generations: int,
        profiler: AbstractContextManager[object] | None = None,
    ) -> tuple[Any, ...]:
        """The prompts come already repeated, once for each generation."""
        indexes = range(self._first_sample, self._first_sample + len(prompts))
        params = [replace(self._params, first_sample=index) for index in indexes]
        with profiler or nullcontext():
            rollouts = self._engine.generate(prompts, params, progress=False)
        for each in rollouts:
            if each.finish_reason in ("error", "abort"):
                raise EngineStateError(f"a rollout failed: {each.error or 'it was aborted'}")
        self.first_turns = self.first_turns or rollouts
        completions = [each.token_ids for each in rollouts]
        logprobs = [[[logprob] for logprob in each.logprobs] for each in rollouts]
        masks = None
        if self._params.logprob_mode == "filtered":
            masks = [self.masks.for_trl(each.mask) for each in rollouts if each.mask is not None]
        return prompts, completions, logprobs, None, masks
