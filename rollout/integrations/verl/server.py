"""The Ray actor that holds one replica's engine. verl's clients call it by these method names."""

import asyncio
import hashlib
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import partial
from typing import Any, Literal

import numpy as np
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode, TokenOutput

from rollout.api import Engine
from rollout.errors import EngineStateError, RequestError
from rollout.integrations.verl import settings
from rollout.sampling.params import SamplingParams
from rollout.weights.lora import Lora

_ADAPTER = "policy"
_SCORED_AT_ONCE = 64


class Server:
    def __init__(self, config: Any, model_config: Any, mode: RolloutMode, rank: int) -> None:
        model = omega_conf_to_dataclass(model_config)
        settings.check_rollout(config, model)
        self._config, self._mode, self._rank = config, mode, rank
        self._adapter = _ADAPTER if settings.adapter_rank(model) else None
        self._engine = _start_engine(config, model, mode)
        self._address = self._engine.listen()
        self._scorers = ThreadPoolExecutor(_SCORED_AT_ONCE)  # So that no command waits for one.
        self._is_rejecting = False
        self._samples: tuple[int, Counter[bytes]] = 0, Counter()

    async def address(self) -> str:
        """For a `WeightSender` on this node."""
        return self._address

    async def generate(
        self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any], **media: Any
    ) -> TokenOutput:
        if given := [name for name, value in media.items() if value]:
            raise RequestError(f"the engine takes only text, so not {', '.join(given)}")
        extras: dict[str, Any] = {"global_steps": self._version}
        if self._is_rejecting:
            return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields=extras)
        asked = dict(sampling_params)
        wants_logprobs, top = asked.pop("logprobs", False), asked.pop("prompt_logprobs", None)
        params = self._params(prompt_ids, asked)
        if top is not None:  # First, so that the sample finds the prompt in the prefix cache.
            score = partial(self._score, prompt_ids, top)
            extras |= await asyncio.get_running_loop().run_in_executor(self._scorers, score)
        (rollout,) = await self._engine.submit(prompt_ids, params)
        if rollout.error:
            raise EngineStateError(f"request {request_id} failed: {rollout.error}")
        if versions := rollout.adapter_versions if self._adapter else rollout.versions:
            extras["global_steps"] = versions[-1]
        extras["num_cached_tokens"] = rollout.cached_tokens
        return TokenOutput(
            token_ids=rollout.token_ids,
            log_probs=rollout.logprobs if wants_logprobs else None,
            routed_experts=rollout.experts if rollout.token_ids else None,
            stop_reason="aborted" if rollout.finish_reason == "abort" else "completed",
            extra_fields=extras,
        )

    async def load_adapter(self, lora: Lora, version: int | None) -> None:
        await asyncio.to_thread(self._engine.load_adapter, _ADAPTER, lora, version=version)  # type: ignore[arg-type]

    async def sleep(self) -> None:
        """A standalone replica has its GPUs to itself."""
        if self._config.free_cache_engine and self._mode != RolloutMode.STANDALONE:
            await asyncio.to_thread(self._engine.sleep, self._sleep_level)

    async def wake_up(self, tags: list[Any] | None = None) -> None:
        await asyncio.to_thread(self._engine.wake, *(tags or ()))

    async def release_kv_cache(self) -> None:
        """Makes room for the buckets of the update that follows."""
        if self._config.free_cache_engine:
            await asyncio.to_thread(self._engine.sleep, self._sleep_level)
            await self.wake_up(["weights"])

    async def resume_kv_cache(self) -> None:
        await self.wake_up(["kv_cache"])

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Later ones wait for `resume_generation`, or with `reject_request` come back aborted."""
        self._is_rejecting = reject_request
        await asyncio.to_thread(self._engine.pause, "abort")

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._engine.resume)
        self._is_rejecting = False

    @property
    def _version(self) -> int:
        return self._engine.adapters.get(_ADAPTER, self._engine.version)

    @property
    def _sleep_level(self) -> Literal[1, 2]:
        """Weights are dropped only if the next update brings them all."""
        return 1 if self._adapter or self._mode == RolloutMode.COLOCATED else 2

    def _params(self, prompt: list[int], asked: dict[str, Any]) -> SamplingParams:
        """`asked` has vLLM's names, which are ours too, or SGLang's for the length."""
        config = self._config
        room = config.response_length + min(config.prompt_length - len(prompt), 0)
        asked["max_tokens"] = max(asked.get("max_tokens", asked.pop("max_new_tokens", room)), 1)
        asked.pop("detokenize", None)
        allowed = {each.name for each in fields(SamplingParams)} - {"n"}
        if unknown := sorted(asked.keys() - allowed):
            raise RequestError(f"the engine does not support the sampling settings {unknown}")
        is_filtered = (asked.get("top_k") or 0) > 0 or asked.get("top_p", 1) < 1
        mode = settings.LOGPROB_MODES[config.logprobs_mode]
        defaults = {
            "ignore_eos": config.ignore_eos,
            "return_experts": config.enable_rollout_routing_replay,
            "adapter": self._adapter,
            "logprob_mode": "tempered" if mode == "filtered" and not is_filtered else mode,
            **({} if "seed" in asked else self._next_sample(prompt)),
        }
        return SamplingParams(**defaults | asked)

    def _next_sample(self, prompt: list[int]) -> dict[str, int]:
        """verl asks for a group's samples one by one, with no seed. They are numbered as they come,
        under a seed that follows from the step, so a run that is repeated or resumed draws them
        again."""
        if self._samples[0] != (version := self._version):
            self._samples = version, Counter()
        counts, key = self._samples[1], _digest(np.asarray(prompt, np.int64).tobytes(), 16)
        counts[key] += 1
        seed = _digest(repr((self._config.seed, self._rank, version)).encode(), 7)
        return {"seed": int.from_bytes(seed), "first_sample": counts[key] - 1}

    def _score(self, ids: list[int], top: int) -> dict[str, Any]:
        """At each position the next token, or the `top` likeliest. The last has only zeros."""
        (score,) = self._engine.logprob([ids[:1]], [ids[1:]], top_logprobs=top)
        columns: Any = (score.top_ids, score.top_logprobs) if top else (ids[1:], score.logprobs)
        chosen, logprobs = (
            np.pad(np.reshape(each, (-1, top or 1)), ((0, 1), (0, 0))).tolist() for each in columns
        )
        return {"prompt_ids": chosen, "prompt_logprobs": logprobs}


def _start_engine(config: Any, model: Any, mode: RolloutMode) -> Engine:
    """The model's config is verl's, with its overrides, rather than the checkpoint's."""
    options = settings.engine_options(config, model, is_standalone=mode == RolloutMode.STANDALONE)
    with tempfile.TemporaryDirectory() as folder:
        model.hf_config.to_json_file(f"{folder}/config.json")
        if model.generation_config is not None:
            model.generation_config.to_json_file(f"{folder}/generation_config.json")
        engine = Engine(folder, load="empty", **options)
    if "dummy" not in config.load_format or mode != RolloutMode.HYBRID:
        engine.update_weights(model.local_path, version=0)
    return engine


def _digest(data: bytes, size: int) -> bytes:
    return hashlib.blake2b(data, digest_size=size).digest()
