"""The fields that each route takes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from rollout import SamplingParams
from rollout.server.sampling import SharedSampling
from rollout.server.wire import Body, Count, Ids, Texts


def _number(given: object) -> object:
    return int(given) if isinstance(given, str) and given.isdecimal() else given


Version = Annotated[int, BeforeValidator(_number), Field(ge=0, lt=2**63)]
_Port = Annotated[int, BeforeValidator(_number), Field(gt=0, lt=2**16)]
_Shape = Annotated[list[Annotated[int, Field(gt=0)]], Field(max_length=8)]


class Sampling(SharedSampling):
    """A field has the name that `SamplingParams` gives it, and SGLang's as an alias."""

    n: Literal[1] = 1
    seed: int | None = Field(None, alias="sampling_seed")
    max_new_tokens: Count | None = 128
    min_tokens: Count = Field(0, alias="min_new_tokens")
    json_schema: str | None = None
    regex: str | None = None
    skip_special_tokens: bool = Field(True, exclude=True)
    no_stop_trim: bool = Field(False, exclude=True)
    spaces_between_special_tokens: bool = Field(True, exclude=True)  # No fast tokenizer reads it.


class Generate(Body):
    input_ids: Ids | None = None
    text: str | None = None
    rid: str | None = None
    sampling_params: Sampling = Field(default_factory=lambda: Sampling.model_validate({}))
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = Field(-1, ge=-1)
    top_logprobs_num: Count = 0
    token_ids_logprob: Ids = Field([])
    return_text_in_logprobs: bool = False
    return_routed_experts: bool = False
    image_data: list[Any] = Field([], max_length=0)  # AReaL always sends it.

    def params(self) -> SamplingParams:
        settings = self.sampling_params.model_dump()
        return SamplingParams(
            max_tokens=settings.pop("max_new_tokens") or None,
            top_logprobs=self.top_logprobs_num if self.return_logprob else 0,
            logprob_token_ids=self.token_ids_logprob if self.return_logprob else (),
            return_experts=self.return_routed_experts,
            **settings,
        )


class Abort(Body):
    rid: str = ""
    abort_all: bool = False


class Pause(Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class Memory(Body):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] = Field([], fail_fast=True)


class Named(Body):
    group_name: str = "weight_update_group"


class AnyNamed(Named):
    """What can still be read of a body that was refused."""

    model_config = ConfigDict(extra="ignore")


class Join(Named):
    master_address: str
    master_port: _Port
    rank_offset: Count
    world_size: Count
    backend: Literal["nccl", "gloo"] = "nccl"


class Begin(Body):
    selector: Literal["all", "target"] = "all"


class _Update(Body):
    weight_version: Version | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True  # Every update does.


class Bucket(Named, _Update):
    names: Texts
    dtypes: Texts
    shapes: list[_Shape] = Field(fail_fast=True)
    load_format: Literal["flattened_bucket"] | None = None


class Checkpoint(_Update):
    model_path: str
    load_format: Literal["auto", "safetensors"] = "auto"


class Relabel(Body):
    new_version: Version
    abort_all_requests: bool = True
