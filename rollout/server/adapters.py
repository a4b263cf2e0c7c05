"""LoRA adapters, which a call chooses by `lora_path` or by naming one as its `model`."""

from contextlib import suppress

from fastapi import APIRouter, HTTPException

from rollout import Engine, EngineStateError, WeightError
from rollout.server.control import Control, require_safetensors
from rollout.server.updates import Updates
from rollout.server.wire import Body, Name, Off


class Unload(Body):
    lora_name: Name


class Load(Unload):
    lora_path: str
    load_inplace: bool = False  # A name that is loaded is always replaced.
    pinned: Off = False
    is_3d_lora_weight: Off = False


class Adapters:
    def __init__(self, engine: Engine, control: Control, updates: Updates, model: str) -> None:
        self._engine, self._updates, self._model = engine, updates, model
        self.slots = engine._lifecycle.adapters.slots
        self.max_rank = engine._lifecycle.max_adapter_rank
        self._by_age = dict.fromkeys(engine.adapters)
        self.routes = APIRouter()
        for prefix in ("", "/v1"):  # SGLang's and vLLM's.
            self.routes.post(f"{prefix}/load_lora_adapter")(control.route(Load, self._load))
            self.routes.post(f"{prefix}/unload_lora_adapter")(control.route(Unload, self._unload))

    def of_model(self, model: str | None) -> str | None:
        """The adapter that a call's `model` names, or None for the model itself."""
        if model in (None, self._model):
            return None
        if model not in (loaded := self._engine.adapters):
            others = f"; the adapters are {list(loaded)}" if loaded else ""
            raise HTTPException(404, f"the model here is {self._model!r}, not {model!r}{others}")
        return model

    def _load(self, body: Load) -> None:
        name, lifecycle = body.lora_name, self._engine._lifecycle
        if not self.slots:
            raise WeightError("there is no room for an adapter: serve with --max-adapters")
        if name == self._model:
            raise WeightError(f"lora_name {name!r} is the model's own name")
        require_safetensors("lora_path", body.lora_path, of_adapter=True)
        factors = lifecycle.read_adapter(body.lora_path)  # So that a bad one evicts nothing.
        self._updates.give_way()
        if name not in self._by_age and len(self._by_age) == self.slots:
            self._evict()
        lifecycle.store_adapter(name, factors, None)
        self._by_age.pop(name, None)
        self._by_age[name] = None

    def _unload(self, body: Unload) -> None:
        self._updates.give_way()
        self._engine.unload_adapter(body.lora_name)
        del self._by_age[body.lora_name]

    def _evict(self) -> None:
        """AReaL loads each version under a new name, and unloads none."""
        for name in list(self._by_age):
            with suppress(EngineStateError):
                return self._unload(Unload(lora_name=name))
        raise EngineStateError(
            f"all {self.slots} adapters have unfinished samples: wait, or raise --max-adapters"
        )
