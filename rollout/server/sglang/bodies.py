"""The fields that each route takes."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from rollout import RequestError, SamplingParams
from rollout.server.control import GivenVersion
from rollout.server.group import Rendezvous, Shapes
from rollout.server.samples import check_size
from rollout.server.sampling import SharedSampling
from rollout.server.wire import Body, Count, Empty, Ids, Json, Off, Texts

# In a batch, each of these is one value for all prompts, or a list of one for each.
_BY_PROMPT = (
    "text", "rid", "sampling_params", "lora_path", "return_logprob", "logprob_start_len",
    "top_logprobs_num", "return_sampling_mask", "cache_salt", "extra_key",
)  # fmt: skip
_LISTS_BY_PROMPT = ("input_ids", "token_ids_logprob")
_DEFAULT_GROUP = "weight_update_group"


class _CustomParams(Body):
    return_top_p_token_ids: bool = False  # slime's own name for `return_sampling_mask`.


class Sampling(SharedSampling):
    """A field has the name that `SamplingParams` gives it, and SGLang's as an alias."""

    n: int = Field(1, ge=1, lt=2**31)
    seed: int | None = Field(None, alias="sampling_seed")
    max_new_tokens: Count | None = 128
    min_tokens: Count = Field(0, alias="min_new_tokens")
    json_schema: str | None = None
    regex: str | None = None
    skip_special_tokens: bool = Field(True, exclude=True)
    no_stop_trim: bool = Field(False, exclude=True)
    custom_params: _CustomParams = Field(_CustomParams(), exclude=True)
    spaces_between_special_tokens: bool = Field(True, exclude=True)  # No fast tokenizer reads it.
    stream_interval: Count = Field(1, exclude=True)  # Tokens are sent as they come.
    stop_regex: Empty = Field([], exclude=True)


class _Harmless(Body):
    """Fields that change no result here. sglang-router adds several to every call."""

    log_metrics: bool = True
    no_logs: bool = False
    custom_labels: Json | None = None
    priority: int = 0  # Unlike ours and vLLM's, the highest runs first.
    routing_key: str = ""
    conversation_id: str = ""
    cache_salt: str = ""  # A cached prefix has the bits of a computed one.
    extra_key: str = ""
    image_data: Empty = Field([])
    video_data: Empty = Field([])
    audio_data: Empty = Field([])
    modalities: Empty = Field([])
    background: Off = False
    require_reasoning: Off = False
    return_bytes: Off = False
    return_entropy: Off = False
    return_hidden_states: Off = False
    return_indexer_topk: Off = False
    return_prompt_token_ids: Off = False
    return_flat_raw_top_logprobs: Off = False
    use_audio_in_video: Off = False


class Generate(_Harmless):
    """One prompt of a call."""

    input_ids: Ids | None = None
    text: str | None = None
    rid: str | None = None
    model: str | None = None
    lora_path: str | None = None
    sampling_params: Sampling = Field(default_factory=lambda: Sampling.model_validate({}))
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = Field(-1, ge=-1)
    top_logprobs_num: Count = 0
    token_ids_logprob: Ids = Field([])
    return_text_in_logprobs: bool = False
    return_sampling_mask: bool = False
    sampling_logprobs_mode: Literal["selected"] = "selected"
    return_routed_experts: bool = False
    routed_experts_start_len: Count = 0

    @classmethod
    def batch(cls, given: Json) -> list[Self]:
        """The prompts of a body, whether it has one or a list of them."""
        bodies = cls._each(given) if is_batch(given) else [cls.checked(given)]
        sizes = [
            (each.sampling_params.n, each.sampling_params.listed() + len(each.token_ids_logprob))
            for each in bodies
        ]
        check_size(sum(n for n, _ in sizes), sum(n * listed for n, listed in sizes))
        return bodies

    @classmethod
    def _each(cls, given: Json) -> list[Self]:
        lists = {name: each for name, each in given.items() if _is_by_prompt(name, each)}
        shared = cls.checked({name: each for name, each in given.items() if name not in lists})
        count = len(lists["text" if "text" in lists else "input_ids"])
        check_size(count, 0)
        if not count:
            raise RequestError("text is an empty list; a batch needs at least one prompt")
        for name, each in lists.items():
            if len(each) != count:
                raise RequestError(f"{name} has {len(each)} entries for {count} prompts")
        bodies = []
        for index in range(count):
            try:
                own = cls.checked({name: each[index] for name, each in lists.items()})
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}") from error
            bodies.append(shared.model_copy(update={name: getattr(own, name) for name in lists}))
        return bodies

    @property
    def wants_mask(self) -> bool:
        custom = self.sampling_params.custom_params
        return self.return_sampling_mask or custom.return_top_p_token_ids

    def params(self, **others: Any) -> SamplingParams:
        settings = self.sampling_params.model_dump()
        return SamplingParams(
            max_tokens=settings.pop("max_new_tokens") or None,
            top_logprobs=self.top_logprobs_num if self.return_logprob else 0,
            logprob_token_ids=self.token_ids_logprob if self.return_logprob else (),
            **settings | others,
        )


def is_batch(given: Json) -> bool:
    return any(_is_by_prompt(name, given.get(name)) for name in ("text", "input_ids"))


def _is_by_prompt(name: str, value: object) -> bool:
    if not isinstance(value, list):
        return False
    is_nested = any(isinstance(first, list) for first in value[:1])
    return name in _BY_PROMPT or (name in _LISTS_BY_PROMPT and is_nested)


class Abort(Body):
    rid: str = ""
    abort_all: bool = False


class Pause(Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class Continue(Body):
    torch_empty_cache: bool = True  # No effect.


class Memory(Body):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] = Field([], fail_fast=True)


class Named(Body):
    group_name: str = _DEFAULT_GROUP


class AnyNamed(Named):
    """What can still be read of a body that was refused."""

    model_config = ConfigDict(extra="ignore")


class Join(Rendezvous):
    group_name: str = _DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"


class Begin(Body):
    selector: Literal["all", "target"] = "all"


class _Update(Body):
    weight_version: GivenVersion | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True  # Every update does.
    torch_empty_cache: bool = False  # No effect.


class Bucket(Named, _Update):
    names: Texts
    dtypes: Texts
    shapes: Shapes
    selector: Literal["all", "target"] = "all"
    load_format: Literal["flattened_bucket"] | None = None


class Checkpoint(_Update):
    model_path: str
    load_format: Literal["auto", "safetensors"] = "auto"
    is_async: Off = False
    keep_pause: Off = False
    recapture_cuda_graph: bool = False  # The graphs read the new weights as they are.
    token_step: int = 0  # No effect.


class Check(Begin):
    action: Literal["checksum", "snapshot", "reset_tensors", "compare"] = "checksum"
    allow_quant_error: Off = False
    skip_tensor_list: Empty = Field([])


class Relabel(Body):
    new_version: GivenVersion
    abort_all_requests: bool = True
