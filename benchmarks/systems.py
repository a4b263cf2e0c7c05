"""The systems that can be timed. All use random weights and temperature 1."""

import asyncio
import itertools
import random
import string
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rollout import Engine, SamplingParams
from rollout.benchmarks.workloads import Episodes, Generation, Scoring

MODELS = Path(__file__).parent / "models"
_MAX_LENGTH = 32_768
Options = Mapping[str, Any]
"""Arguments of `Engine`. A peer takes those that it has a counterpart for."""


class System(Protocol):
    def generate(self, work: Generation) -> int:
        """Returns the number of tokens that were wanted and generated."""

    def score(self, work: Scoring) -> int: ...
    def close(self) -> None: ...


class Rollout:
    def __init__(
        self,
        model: str,
        device: str,
        options: Options,
        *,
        own: Mapping[str, Any] = {},
        stream: bool = False,
        adapter_rank: int = 0,
        text: bool = False,
        **sampling: Any,
    ) -> None:
        tokenizer = _made_up_tokenizer(model) if text else None
        length = min(_MAX_LENGTH, text_config(model).max_position_embeddings)
        self._streams = stream
        self.engine = Engine(
            model, tokenizer=tokenizer, device=device, load="random",
            max_adapters=int(adapter_rank > 0), **{"max_model_len": length, **options, **own},
        )  # fmt: skip
        if tokenizer:  # An engine decodes each id once, which a long run has behind it.
            self.engine._inputs.vocabulary.detokenizer([]).add(range(len(tokenizer)))
        self._adapter = sampling["adapter"] = "policy" if adapter_rank else None
        if self._adapter:
            self.engine.load_adapter(self._adapter, _random_adapter(model, device, adapter_rank))
        self._params = partial(SamplingParams, ignore_eos=True, **sampling)

    def generate(self, work: Generation) -> int:
        params = [self._params(max_tokens=each) for each in work.lengths]
        if self._streams:
            return _total([*map(self._stream, work.prompts, params)])
        rollouts = self.engine.generate(work.prompts, params, progress=False)
        return sum(len(each.logprobs) for each in rollouts)

    def score(self, work: Scoring) -> int:
        heads, tails = [each[:1] for each in work.sequences], [each[1:] for each in work.sequences]
        return sum(
            len(each.logprobs) for each in self.engine.logprob(heads, tails, adapter=self._adapter)
        )

    def play(self, work: Episodes) -> int:
        return _total([*map(partial(self._episode, work.tool_seconds), work.prompts, work.turns)])

    def close(self) -> None:
        self.engine.close()

    async def _stream(self, prompt: list[int], params: SamplingParams) -> int:
        deltas = self.engine.submit(prompt, params).stream()
        return sum([len(each.logprobs) async for each in deltas])

    async def _episode(
        self, tool_seconds: float, context: list[int], turns: list[tuple[int, list[int]]]
    ) -> int:
        drawn, rng = 0, random.Random(turns[0][1][0])
        for length, reply in turns:
            if drawn and tool_seconds:
                await asyncio.sleep(tool_seconds * rng.uniform(0.3, 1.7))
            (turn,) = await self.engine.submit(context, self._params(max_tokens=length))
            context, drawn = context + turn.token_ids + reply, drawn + len(turn.logprobs)
        return drawn


class Transformers:
    """`generate` in static batches, each as long as its longest request. It returns no logprobs."""

    _BATCH = 64

    def __init__(self, model: str, device: str, options: Options) -> None:
        self._model = random_transformers_model(model, device)

    def generate(self, work: Generation) -> int:
        tokens = 0
        for start in range(0, len(work.prompts), self._BATCH):
            ids = torch.tensor(work.prompts[start : start + self._BATCH], device=self._model.device)
            lengths = work.lengths[start : start + self._BATCH]
            out = self._model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=max(lengths),
                do_sample=True, top_k=0, eos_token_id=None, pad_token_id=0,
            ).cpu()  # fmt: skip
            tokens += sum(min(length, out.shape[1] - ids.shape[1]) for length in lengths)
        return tokens

    def score(self, work: Scoring) -> int:
        tokens = 0
        with torch.no_grad():
            for ids in torch.tensor(work.sequences, device=self._model.device).split(4):
                logits = self._model(ids[:, :-1], use_cache=False).logits.float()
                tokens += logits.log_softmax(-1).gather(2, ids[:, 1:, None]).cpu().numel()
        return tokens

    def close(self) -> None:
        del self._model
        torch.cuda.empty_cache()


class Vllm:
    """vLLM's default mode. Set VLLM_BATCH_INVARIANT=1 for its invariant one."""

    def __init__(self, model: str, device: str, options: Options) -> None:
        try:
            import vllm
        except ImportError as error:
            raise SystemExit("the vllm peer needs vLLM: pip install vllm") from error
        self._params = vllm.SamplingParams
        self._llm = vllm.LLM(
            model, load_format="dummy", skip_tokenizer_init=True, max_num_seqs=256,
            enable_prefix_caching=True, gpu_memory_utilization=options.get("memory", 0.85),
        )  # fmt: skip

    def generate(self, work: Generation) -> int:
        params = [
            self._params(max_tokens=each, ignore_eos=True, logprobs=0, detokenize=False)
            for each in work.lengths
        ]
        return sum(len(each.outputs[0].token_ids) for each in self._run(work.prompts, params))

    def score(self, work: Scoring) -> int:
        params = self._params(max_tokens=1, prompt_logprobs=0, detokenize=False)
        return sum(len(each.prompt_logprobs) - 1 for each in self._run(work.sequences, params))

    def close(self) -> None:
        del self._llm

    def _run(self, prompts: list[list[int]], params: Any) -> Any:
        requests = [{"prompt_token_ids": each} for each in prompts]
        return self._llm.generate(requests, params, use_tqdm=False)


SYSTEMS: Mapping[str, Callable[[str, str, Options], System]] = {
    "rollout": Rollout,
    "rollout-filtered": partial(Rollout, top_p=0.95, top_k=50),
    "rollout-top-logprobs": partial(Rollout, top_logprobs=8),
    "rollout-text": partial(Rollout, text=True),
    "rollout-stop-strings": partial(Rollout, text=True, stop=["</answer>", "\n\nUser:"]),
    "rollout-streamed": partial(Rollout, text=True, stream=True),
    "rollout-penalised": partial(Rollout, repetition_penalty=1.1, presence_penalty=0.5),
    "rollout-masks": partial(Rollout, top_p=0.95, top_k=50, return_mask=True),
    "rollout-adapter": partial(Rollout, adapter_rank=16),
    "rollout-fp8": partial(Rollout, own={"kv_dtype": "fp8"}),
    "rollout-fp8-weights": partial(Rollout, own={"weight_dtype": "fp8"}),
    "rollout-fp8-weights-and-kv": partial(Rollout, own={"weight_dtype": "fp8", "kv_dtype": "fp8"}),
    "rollout-suffix": partial(Rollout, own={"speculation": "suffix"}),
    "rollout-flashinfer": partial(Rollout, own={"attention": "flashinfer"}),
    "rollout-host-tier": partial(Rollout, own={"host_kv": 80 << 30}),
    "rollout-more-memory": partial(Rollout, own={"memory": 0.9}),
    "transformers": Transformers,
    "vllm": Vllm,
}


def model_path(name: str) -> str:
    return str(MODELS / name) if (MODELS / name).is_dir() else name


def text_config(model: str) -> Any:
    return AutoConfig.from_pretrained(model).get_text_config()


def _total(counts: list[Awaitable[int]]) -> int:
    async def side_by_side() -> int:
        return sum(await asyncio.gather(*counts))

    return asyncio.run(side_by_side())


def _made_up_tokenizer(model: str) -> Any:
    """Byte-level, with a space and four letters for each of the model's ids."""
    size = text_config(model).vocab_size
    words = map("".join, itertools.product("\u0120", *[string.ascii_lowercase] * 4))
    inner = Tokenizer(models.BPE(dict(zip(words, range(size), strict=False)), []))
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner)


def _random_adapter(model: str, device: str, rank: int) -> Any:
    """On every projection. The base weights are not needed, so they are never made."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, target_modules="all-linear")
    adapted = get_peft_model(random_transformers_model(model, "meta"), config)
    for name, module in adapted.named_modules():
        if ".lora_" in name and isinstance(module, torch.nn.Linear):
            module.to_empty(device=device).reset_parameters()
    return adapted


def random_transformers_model(model: str, device: str) -> Any:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with torch.device(device):
        return AutoModelForCausalLM.from_config(text_config(model), dtype=dtype).eval()
