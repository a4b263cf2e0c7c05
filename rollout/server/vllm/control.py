"""The routes with which a trainer pauses the engine, puts it to sleep and updates its weights."""

import asyncio
import logging
from collections.abc import Callable

from fastapi import APIRouter, Response

from rollout import RequestError, RolloutError
from rollout.server.control import B, Route, require_safetensors
from rollout.server.core import ServerCore
from rollout.server.group import TensorSpec
from rollout.server.vllm import bodies
from rollout.server.vllm.group import NcclGroup
from rollout.server.wire import Body, Http, Json, answer, read_json

_log = logging.getLogger("rollout")


class VllmControl:
    def __init__(self, core: ServerCore) -> None:
        self._engine, self._updates = core.engine, core.updates
        self._control = control = core.control
        self._samples, self._settings = core.samples, core.settings
        self._group: NcclGroup | None = None
        self.routes, route = APIRouter(), control.route
        for path, each in {
            "/pause": route(bodies.Pause, self._pause),
            "/resume": route(Body, self._resume),
            "/sleep": route(bodies.Sleep, self._sleep),
            "/wake_up": route(bodies.Wake, self._wake),
            "/abort_requests": self._abort,
            "/reset_prefix_cache": self._reset_prefix_cache,
            "/init_weight_transfer_engine": route(bodies.Join, self._join),
            "/shutdown_weight_transfer_engine": route(Body, lambda _: self.close()),
            "/start_weight_update": route(bodies.Start, lambda _: control.begin_update()),
            "/update_weights": self._receiving_route(bodies.Update, self._update),
            "/finish_weight_update": route(bodies.Finish, self._finish),
            "/collective_rpc": self._receiving_route(bodies.Rpc, self._rpc),
        }.items():
            self.routes.post(path)(each)
        self.routes.get("/is_paused")(self._is_paused)
        self.routes.get("/is_sleeping")(self._is_sleeping)

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()

    def _receiving_route(self, kind: type[B], act: Callable[[B], Json | None]) -> Route:
        """A trainer goes on to broadcast even if the body that announces it is refused."""

        async def route(http: Http) -> Response:
            given = await read_json(http)
            try:
                body = kind.checked(given)
            except RequestError as error:
                if "update_info" in given or given.get("method") == "update_weights_nccl":
                    await self._control.in_turn(self._break_off, error)
                raise
            return await self._control.in_turn(act, body)

        return route

    async def _is_paused(self) -> Response:
        return answer({"is_paused": self._control.is_paused})

    async def _is_sleeping(self) -> Response:
        return answer({"is_sleeping": self._control.is_asleep})

    async def _abort(self, http: Http) -> Response:
        """With no ids, all of them."""
        if names := (await bodies.Abort.read(http)).request_ids:
            self._samples.abort(set(names))
        else:
            await asyncio.to_thread(self._engine.abort)
        return answer({"success": True, "status": "aborted"})

    async def _reset_prefix_cache(self, http: Http) -> Response:
        await bodies.ResetCache.read(http)
        return answer({"success": True, "message": "the cache never outlives its weights"})

    def _pause(self, body: bodies.Pause) -> Json:
        self._control.pause(body.mode)
        return {"status": "paused"}

    def _resume(self, body: Body) -> Json:
        self._control.resume()
        return {"status": "resumed"}

    def _sleep(self, body: bodies.Sleep) -> Json:
        self._control.sleep(body.level, body.mode)
        return {"status": "sleeping", "level": body.level}

    def _wake(self, body: bodies.Wake) -> Json:
        self._control.wake(body.tags)
        return {"status": "sleeping" if self._control.is_asleep else "awake"}

    def _join(self, body: bodies.Join) -> None:
        group = NcclGroup(body.init_info, self._settings)
        self.close()
        self._group = group

    def _finish(self, body: bodies.Finish) -> None:
        self._control.end_update(body.weight_version)

    def _update(self, body: bodies.Update) -> None:
        if body.update_info is not None and body.weight_dir is None:
            self._receive(body.update_info)
        elif body.weight_dir is not None and body.update_info is None:
            require_safetensors("weight_dir", body.weight_dir, of_adapter=False)
            self._control.load(body.weight_dir, None)
        else:
            raise RequestError("give either update_info or weight_dir")

    def _rpc(self, body: bodies.Rpc) -> Json:
        if body.method == "skyrl_start_weight_update":
            self._control.begin_update()
        elif body.method == "skyrl_finish_weight_update":
            self._control.end_update()
        elif body.kwargs.update_info is None:
            raise RequestError("update_weights_nccl needs kwargs.update_info")
        else:
            self._receive(body.kwargs.update_info)
        return {"results": [None]}

    def _receive(self, info: bodies.UpdateInfo) -> None:
        """Takes every broadcast before it refuses, as only then does the trainer read answers."""
        if self._group is None:
            raise RequestError("there is no weight group: call /init_weight_transfer_engine")
        try:
            specs = self._group.specs(info)
            refusal = _failure_of(self._check, specs)
            for tensors in self._group.receive(info, specs):
                refusal = refusal or _failure_of(self._updates.add, tensors, None)
                del tensors  # Their memory is needed for the next.
        except Exception as error:
            self._break_off(error)
            raise
        if refusal is not None:
            raise refusal

    def _check(self, specs: list[TensorSpec]) -> None:
        if not self._control.takes_buckets:
            raise RequestError("an update needs /start_weight_update or /pause first")
        self._updates.check(specs)

    def _break_off(self, cause: Exception) -> None:
        """After a broadcast that was not received, later ones would be taken for other tensors."""
        if self._group is not None:
            _log.warning("leaving the weight group: %s", cause)
            self.close()
            self._updates.give_way()


def _failure_of(call: Callable[..., None], *arguments: object) -> RolloutError | None:
    try:
        call(*arguments)
    except RolloutError as error:
        return error
    return None
