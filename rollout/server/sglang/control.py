"""The routes with which a trainer pauses the engine, takes its memory and updates its weights."""

import hashlib
import logging
from functools import partial

from fastapi import APIRouter, Response

from rollout import RequestError, WeightError
from rollout.server.control import require_folder
from rollout.server.core import ServerCore
from rollout.server.sglang import bodies
from rollout.server.sglang.group import TorchGroup
from rollout.server.wire import Body, Http, Json, answer

_log = logging.getLogger("rollout")


class SglangControl:
    def __init__(self, core: ServerCore) -> None:
        self._engine, self._updates = core.engine, core.updates
        self._control = control = core.control
        self._settings, self._groups = core.settings, dict[str, TorchGroup]()
        self.routes, route = APIRouter(), control.route
        for path, each in {
            "/pause_generation": route(bodies.Pause, self._pause),
            "/continue_generation": route(bodies.Continue, lambda _: control.resume()),
            "/release_memory_occupation": route(bodies.Memory, lambda b: control.release(b.tags)),
            "/resume_memory_occupation": route(bodies.Memory, lambda b: control.wake(b.tags)),
            "/init_weights_update_group": route(bodies.Join, self._join),
            "/destroy_weights_update_group": route(bodies.Named, self._destroy),
            "/begin_weight_update": route(bodies.Begin, lambda _: control.begin_update()),
            "/end_weight_update": route(Body, lambda _: control.end_update()),
            "/update_weights_from_distributed": self._bucket_route,
            "/update_weights_from_disk": route(bodies.Checkpoint, self._load),
            "/update_weight_version": route(bodies.Relabel, self._relabel),
            "/weights_checker": route(bodies.Check, self._check),
            "/flush_cache": self._flush_cache,
        }.items():
            self.routes.post(path)(each)
        self.routes.get("/flush_cache")(self._flush_cache)

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()

    async def _bucket_route(self, http: Http) -> Response:
        try:
            bucket = await bodies.Bucket.read(http)
        except RequestError as error:
            named = await bodies.AnyNamed.read(http)
            await self._control.in_turn(partial(self._break_off, named.group_name), error)
            raise
        return await self._control.in_turn(self._take_bucket, bucket)

    async def _flush_cache(self, http: Http) -> Response:
        await Body.read(http)
        return answer({"success": True, "message": "the cache never outlives its weights"})

    def _pause(self, body: bodies.Pause) -> None:
        keep_kv = body.mode == "in_place"
        self._control.pause("abort" if body.mode == "abort" else "keep", keep_kv=keep_kv)

    def _join(self, body: bodies.Join) -> None:
        """A trainer that has restarted uses its old name."""
        group = TorchGroup(body, self._settings)
        self._leave(body.group_name)
        self._groups[body.group_name] = group

    def _destroy(self, body: bodies.Named) -> None:
        self._leave(body.group_name)

    def _leave(self, name: str) -> None:
        if name in self._groups:
            self._groups.pop(name).close()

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
        if self._control.takes_buckets:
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
        require_folder("model_path", body.model_path)
        self._control.load(body.model_path, body.weight_version, abort=body.abort_all_requests)

    def _relabel(self, body: bodies.Relabel) -> None:
        self._control.relabel(body.new_version, abort=body.abort_all_requests)

    def _check(self, body: bodies.Check) -> Json | None:
        match body.action:
            case "snapshot":
                self._control.take_snapshot()
            case "reset_tensors":
                self._control.discard_weights()
            case "compare":
                self._control.compare_with_snapshot()
            case "checksum":
                checksums = self._control.checksums()
                whole = hashlib.sha256(str(sorted(checksums.items())).encode()).hexdigest()
                rank = {"checksums": checksums, "per_gpu_checksum": whole}
                return {"ranks": [rank], "per_engine_checksum": whole}
        return None
