"""The fields that each route takes."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field

from rollout.server.control import GivenVersion, PauseMode
from rollout.server.group import Rendezvous, Shapes
from rollout.server.sampling import VllmSampling
from rollout.server.wire import Body, Count, Empty, Http, Ids, Off, Texts, as_number, read_json

_BufferBytes = Annotated[int, Field(ge=16, lt=2**63)]
_Tags = Annotated[list[Literal["weights", "kv_cache", "scheduling"]], Field(fail_fast=True)]


class Sampling(VllmSampling):
    logprobs: Count | None = None
    routed_experts_prompt_start: Count = 0
    logprob_token_ids: Empty = Field([])
    # These shape text, which the route does not give, or how vLLM works inside.
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: Literal[0, 2] = 2
    flat_logprobs: bool = False
    skip_clone: bool = False
    skip_reading_prefix_cache: bool = False
    return_token_ids: bool = False  # prime-rl puts it here. The ids always come.


class Generate(Body):
    token_ids: Ids
    sampling_params: Sampling = Field(default_factory=lambda: Sampling.model_validate({}))
    model: str | None = None
    request_id: str | None = None
    return_token_ids: bool = False
    cache_salt: str = ""  # A cached prefix has the bits of a computed one.
    priority: int = 0
    output_mode: Literal["tokens"] = "tokens"
    stream: Off = False


class _Query(Body):
    """Arguments that vLLM takes in the query, and some clients send in the body."""

    model_config = ConfigDict(strict=False)

    @classmethod
    async def read(cls, http: Http) -> Self:
        query = http.query_params
        given = {name: query.getlist(name) if name == "tags" else query[name] for name in query}
        return cls.checked(await read_json(http) | given)


class Pause(_Query):
    mode: PauseMode = "abort"
    clear_cache: bool = True  # Every update does.


class Sleep(_Query):
    level: Annotated[Literal[1, 2], BeforeValidator(as_number)] = 1
    mode: PauseMode = "abort"
    tags: _Tags = Field([])  # SkyRL sends them, and vLLM does not read them.
    reset_connector: bool = True  # There is none.


class Wake(_Query):
    tags: _Tags = Field([])


class ResetCache(_Query):
    reset_running_requests: bool = False
    reset_external: bool = False


class Abort(Body):
    request_ids: Texts = Field([])


class InitInfo(Rendezvous):
    packed: bool = False
    packed_buffer_size_bytes: _BufferBytes = 1 << 30
    # These change how vLLM receives, and not what is sent.
    packed_num_buffers: Count = 2
    use_load_plan: bool = False
    metadata: list[list[str | Ids]] = Field([], fail_fast=True)


class Join(Body):
    init_info: InitInfo


class Start(Body):
    is_checkpoint_format: Literal[True] = True


class UpdateInfo(Start):
    """Before vLLM 0.28, it is here that the packing is named, and not on joining."""

    names: Texts = Field([])
    dtype_names: Texts = Field([])
    shapes: Shapes = Field([])
    src: Count = 0
    packed: bool | None = None
    packed_buffer_size_bytes: _BufferBytes | None = None
    packed_num_buffers: Count = 2


class Update(Body):
    update_info: UpdateInfo | None = None
    weight_dir: str | None = None  # prime-rl's.


class Finish(Body):
    weight_version: GivenVersion | None = None


class _Arguments(Start):
    update_info: UpdateInfo | None = None


class Rpc(Body):
    """SkyRL's names for the three steps of an update. No other method is ever looked up."""

    method: Literal[
        "skyrl_start_weight_update", "update_weights_nccl", "skyrl_finish_weight_update"
    ]
    kwargs: _Arguments = _Arguments()
    args: Empty = Field([])
    timeout: float | None = None  # --transfer-timeout holds.
