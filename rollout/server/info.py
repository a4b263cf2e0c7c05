"""The routes that describe the server. Where dialects share a path, it has the fields of each."""

import time

from fastapi import APIRouter, Response

from rollout import __version__
from rollout.server.core import ServerCore
from rollout.server.wire import Json, answer


class Info:
    def __init__(self, core: ServerCore) -> None:
        self._engine, self._updates, self._adapters = core.engine, core.updates, core.adapters
        self._settings, self._started = core.settings, int(time.time())
        self._dtype = core.engine._lifecycle.store.dtype
        self.routes = APIRouter()
        for path, route in {
            "/v1/models": self._models,
            "/server_info": self._server_info,
            "/model_info": self._model_info,
            "/get_model_info": self._model_info,
            "/get_weight_version": self._weight_version,
            "/weight_info": self._weight_version,
            "/get_world_size": self._world_size,
            "/version": self._dialect_version,
        }.items():
            self.routes.get(path)(route)

    async def _models(self) -> Response:
        name = self._settings.served_model_name
        model = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "rollout-engine",
            "max_model_len": self._engine.max_model_len,
        }
        adapters = [model | {"id": each, "parent": name} for each in self._engine.adapters]
        return answer({"object": "list", "data": [model, *adapters]})

    async def _server_info(self) -> Response:
        return answer(
            self._names()
            | {
                "version": __version__,
                "fingerprint": self._engine.fingerprint,
                "context_length": self._engine.max_model_len,
                "dtype": str(self._dtype).removeprefix("torch."),
                # Trainers count a server's ranks in a weight group from these.
                **dict.fromkeys(("tp_size", "pp_size", "dp_size"), 1),
                # slime checks these flags of SGLang's on a server that it did not start.
                "enable_memory_saver": False,
                "enable_return_routed_experts": True,
                "vllm_config": self._vllm_config(),
            }
        )

    async def _model_info(self) -> Response:
        media = dict.fromkeys(("has_image_understanding", "has_audio_understanding"), False)
        return answer(self._names() | {"is_generation": True} | media)

    async def _weight_version(self) -> Response:
        return answer({"weight_version": self._updates.label()})

    async def _world_size(self) -> Response:
        """A server is one rank of a weight group, however many GPUs it has."""
        return answer({"world_size": 1})

    async def _dialect_version(self) -> Response:
        """vLLM's clients choose what to send by this."""
        return answer({"version": self._settings.dialect_version})

    def _names(self) -> Json:
        names = ("model_path", "served_model_name")
        version = {"weight_version": self._updates.label()}
        return dict.fromkeys(names, self._settings.served_model_name) | version

    def _vllm_config(self) -> Json:
        settings, adapters = self._settings, self._adapters
        lora = {"max_loras": adapters.slots, "max_lora_rank": adapters.max_rank}
        return {
            "model_config": {
                "model": settings.served_model_name,
                "dtype": str(self._dtype),
                "max_model_len": self._engine.max_model_len,
                "logprobs_mode": settings.logprobs_mode,
                "return_sampling_mask": settings.return_sampling_mask,
            },
            "parallel_config": {"data_parallel_size": 1},
            "lora_config": lora if adapters.slots else None,
            "weight_transfer_config": {"backend": "nccl"},
        }
