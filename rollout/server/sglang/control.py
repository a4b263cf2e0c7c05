"""The routes with which a trainer pauses the engine, takes its memory and updates its weights."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from fastapi import APIRouter, Response

from rollout import Engine, EngineStateError, RequestError, WeightError, __version__
from rollout.server.settings import Settings
from rollout.server.sglang import bodies
from rollout.server.sglang.group import Group
from rollout.server.updates import Updates
from rollout.server.wire import Body, Http, answer

B = TypeVar("B", bound=Body)
_Part = Literal["weights", "kv_cache"]
_PARTS: tuple[_Part, ...] = ("weights", "kv_cache")
_log = logging.getLogger("rollout")


class Control:
    """Commands run in their order of arrival, on one thread."""

    def __init__(self, engine: Engine, updates: Updates, settings: Settings) -> None:
        self._engine, self._updates, self._settings = engine, updates, settings
        self._thread = ThreadPoolExecutor(1, "rollout-control")
        self._groups: dict[str, Group] = {}
        self._released: set[_Part] = set()
        self._is_paused = self._has_begun = False
        self.routes = APIRouter()
        for path, route in {
            "/pause_generation": self._command(bodies.Pause, self._pause),
            "/continue_generation": self._command(Body, self._continue),
            "/release_memory_occupation": self._command(bodies.Memory, self._release),
            "/resume_memory_occupation": self._command(bodies.Memory, self._take_back),
            "/init_weights_update_group": self._command(bodies.Join, self._join),
            "/destroy_weights_update_group": self._command(bodies.Named, self._destroy),
            "/begin_weight_update": self._command(bodies.Begin, self._begin),
            "/end_weight_update": self._command(Body, self._end),
            "/update_weights_from_distributed": self._bucket_route,
            "/update_weights_from_disk": self._command(bodies.Checkpoint, self._load),
            "/update_weight_version": self._command(bodies.Relabel, self._relabel),
        }.items():
            self.routes.post(path)(route)
        self.routes.api_route("/flush_cache", methods=["GET", "POST"])(self._flush_cache)
        self.routes.get("/get_weight_version")(self._version)
        self.routes.get("/server_info")(self._info)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        while self._groups:
            self._groups.popitem()[1].close()

    def _command(self, kind: type[B], act: Callable[[B], None]) -> Callable[[Http], Awaitable[Any]]:
        async def route(http: Http) -> Response:
            return await self._in_turn(act, await kind.read(http))

        return route

    async def _in_turn(self, act: Callable[[B], None], body: B) -> Response:
        await asyncio.wrap_future(self._thread.submit(act, body))
        return answer({"success": True, "message": "done"})

    async def _bucket_route(self, http: Http) -> Response:
        try:
            bucket = await bodies.Bucket.read(http)
        except RequestError as error:
            named = await bodies.AnyNamed.read(http)
            await asyncio.wrap_future(self._thread.submit(self._break_off, named.group_name, error))
            raise
        return await self._in_turn(self._take_bucket, bucket)

    async def _flush_cache(self, http: Http) -> Response:
        await Body.read(http)
        return answer({"success": True, "message": "the cache never outlives its weights"})

    async def _version(self) -> Response:
        return answer({"weight_version": str(self._engine.version)})

    async def _info(self) -> Response:
        engine, name = self._engine, self._settings.served_model_name
        return answer(
            {
                "model_path": name,
                "served_model_name": name,
                "version": __version__,
                "fingerprint": engine.fingerprint,
                "context_length": engine.max_model_len,
                "weight_version": str(engine.version),
                # Trainers count a server's ranks in a weight group from these.
                **dict.fromkeys(("tp_size", "pp_size", "dp_size"), 1),
                # slime checks these flags of SGLang's on a server that it did not start.
                "enable_memory_saver": False,
                "enable_return_routed_experts": True,
            }
        )

    def _pause(self, body: bodies.Pause) -> None:
        self._updates.give_way()
        self._engine.pause("abort" if body.mode == "abort" else "keep")
        self._is_paused = True
        self._updates.in_flight = "keep_kv" if body.mode == "in_place" else "recompute"

    def _continue(self, body: Body) -> None:
        self._end(body)
        self._engine.resume()
        self._is_paused, self._updates.in_flight = False, "recompute"

    def _release(self, body: bodies.Memory) -> None:
        if parts := set(_parts(body)) - self._released:
            self._updates.give_way()
            kept = set(_PARTS) - self._released - parts
            self._engine.sleep()
            self._released = set(_PARTS)
            self._wake(kept)

    def _take_back(self, body: bodies.Memory) -> None:
        self._wake(self._released.intersection(_parts(body)))

    def _wake(self, parts: set[_Part]) -> None:
        if parts:
            self._updates.give_way()
            self._engine.wake(*parts)
            self._released -= parts

    def _join(self, body: bodies.Join) -> None:
        """A trainer that has restarted uses its old name."""
        group = Group(body, self._settings)
        self._leave(body.group_name)
        self._groups[body.group_name] = group

    def _destroy(self, body: bodies.Named) -> None:
        self._leave(body.group_name)

    def _leave(self, name: str) -> None:
        if name in self._groups:
            self._groups.pop(name).close()

    def _begin(self, body: bodies.Begin) -> None:
        self._updates.give_way()
        self._has_begun = True

    def _end(self, body: Body) -> None:
        self._has_begun = False
        self._updates.finish()
        if self._updates.failure is not None:
            raise EngineStateError(self._updates.failure)

    def _take_bucket(self, body: bodies.Bucket) -> None:
        """Receives before it judges, as the trainer reads the answer only after its broadcasts."""
        if (name := body.group_name) not in self._groups:
            raise RequestError(f"there is no group {name!r}: call /init_weights_update_group")
        try:
            tensors = self._groups[name].receive(body)
        except Exception as error:
            self._break_off(name, error)
            raise
        if body.abort_all_requests:
            self._engine.abort()
        if self._is_paused or self._has_begun:
            self._updates.add(tensors, body.weight_version)
            return
        try:
            self._updates.apply(tensors, body.weight_version)
        except WeightError as error:
            advice = "an update in many buckets needs /pause_generation or /begin_weight_update"
            raise WeightError(f"{error}; {advice}") from error

    def _break_off(self, name: str, cause: Exception) -> None:
        """After a broadcast that was not received, later ones would be taken for other tensors."""
        if name in self._groups:
            _log.warning("leaving weight group %r: %s", name, cause)
            self._leave(name)
            self._updates.give_way()

    def _load(self, body: bodies.Checkpoint) -> None:
        if not os.path.isdir(body.model_path):
            raise WeightError(f"model_path {body.model_path!r} is not a folder on the server")
        self._updates.give_way()
        if body.abort_all_requests:
            self._engine.abort()
        self._updates.apply(body.model_path, body.weight_version)

    def _relabel(self, body: bodies.Relabel) -> None:
        self._updates.finish()
        if body.abort_all_requests:
            self._engine.abort()
        self._updates.relabel(body.new_version)


def _parts(body: bodies.Memory) -> list[_Part]:
    """CudaGraphs hold no memory that could be released apart from the KV pool's."""
    return [part for part in _PARTS if not body.tags or part in body.tags]
