"""What a trainer does to the engine between rollouts, in whichever dialect it asks."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from fastapi import Response
from pydantic import BeforeValidator, Field

from rollout import Engine, EngineStateError, RequestError, WeightError
from rollout.server.updates import Updates, Version
from rollout.server.wire import Body, Http, Json, Name, answer, as_number
from rollout.weights import files
from rollout.weights.entry import name_list

B = TypeVar("B", bound=Body)
T = TypeVar("T")
Part = Literal["weights", "kv_cache"]
PauseMode = Literal["keep", "wait", "abort"]
Route = Callable[[Http], Awaitable[Response]]
GivenVersion = Annotated[Annotated[int, Field(ge=0, lt=2**63)] | Name, BeforeValidator(as_number)]
_PARTS: tuple[Part, ...] = ("weights", "kv_cache")


class Control:
    """Commands run in their order of arrival, on one thread: call the others through `in_turn`."""

    def __init__(self, engine: Engine, updates: Updates) -> None:
        self._engine, self._updates = engine, updates
        self._thread = ThreadPoolExecutor(1, "rollout-control")
        self._released: set[Part] = set()
        self._snapshot: dict[str, str] | None = None
        self.is_paused = self._has_begun = False

    def route(self, kind: type[B], act: Callable[[B], Json | None]) -> Route:
        async def route(http: Http) -> Response:
            return await self.in_turn(act, await kind.read(http))

        return route

    async def in_turn(self, act: Callable[[T], Json | None], given: T) -> Response:
        more = await asyncio.wrap_future(self._thread.submit(act, given))
        return answer({"success": True, "message": "done"} | (more or {}))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    @property
    def is_asleep(self) -> bool:
        return bool(self._released)

    @property
    def takes_buckets(self) -> bool:
        """Whether a later call will say where the update ends."""
        return self.is_paused or self._has_begun

    def pause(self, mode: PauseMode, *, keep_kv: bool = False) -> None:
        self._updates.give_way()
        self._engine.pause(mode)
        self.is_paused, self._updates.in_flight = True, "keep_kv" if keep_kv else "recompute"

    def resume(self) -> None:
        self.end_update()
        self._engine.resume()
        self.is_paused, self._updates.in_flight = False, "recompute"

    def sleep(self, level: Literal[1, 2], mode: PauseMode = "keep") -> None:
        self._updates.give_way()
        try:
            if mode != "keep":
                self._engine.pause(mode)
            self._engine.sleep(level)
            self._released = set(_PARTS)
        finally:
            if mode != "keep" and not self.is_paused:
                self._engine.resume()

    def release(self, tags: Collection[str]) -> None:
        """No tags mean both parts. The engine sleeps as a whole, so the other part is woken."""
        if parts := _parts(tags) - self._released:
            kept = set(_PARTS) - self._released - parts
            self.sleep(1)
            self._wake(kept)

    def wake(self, tags: Collection[str]) -> None:
        self._wake(self._released & _parts(tags))

    def begin_update(self) -> None:
        self._updates.give_way()
        self._has_begun = True

    def end_update(self, version: Version | None = None) -> None:
        self._has_begun = False
        self._updates.finish(version)
        if self._updates.failure is not None:
            raise EngineStateError(self._updates.failure)

    def load(self, folder: str, version: Version | None, *, abort: bool = False) -> None:
        self._updates.give_way()
        if abort:
            self._engine.abort()
        self._updates.apply(folder, version)

    def relabel(self, version: Version, *, abort: bool) -> None:
        self._updates.finish()
        if abort:
            self._engine.abort()
        self._updates.relabel(version)

    def discard_weights(self) -> None:
        """Nothing is generated until an update has brought them all."""
        awake = set(_PARTS) - self._released
        self.sleep(2)
        self._wake(awake)

    def checksums(self) -> dict[str, str]:
        self._updates.give_way()
        return self._engine.checksums()

    def take_snapshot(self) -> None:
        self._snapshot = self.checksums()

    def compare_with_snapshot(self) -> None:
        if self._snapshot is None:
            raise RequestError('there is nothing to compare with: send the action "snapshot" first')
        now = self.checksums()
        if changed := [name for name, digest in self._snapshot.items() if now[name] != digest]:
            raise WeightError(f"these weights differ from the snapshot: {name_list(changed)}")

    def _wake(self, parts: set[Part]) -> None:
        if parts:
            self._updates.give_way()
            self._engine.wake(*parts)
            self._released -= parts


def require_folder(field: str, path: str) -> Path:
    if not os.path.isdir(path):
        raise WeightError(f"{field} {path!r} is not a folder on the server")
    return Path(path)


def require_safetensors(field: str, path: str, *, of_adapter: bool) -> None:
    """The library also reads `.bin` files, which are pickles."""
    folder = require_folder(field, path)
    if files.has_adapter(folder) != of_adapter:
        wanted = "an adapter" if of_adapter else "a whole model, without an adapter"
        raise WeightError(f"{field} {path!r} must hold {wanted}")
    read = [files.adapter_tensors_file(folder)] if of_adapter else files.weight_files(folder)
    if pickles := [each.name for each in read if each.suffix == ".bin"]:
        raise WeightError(f"{field} has {pickles[0]}, a pickle; save it as safetensors")


def _parts(tags: Collection[str]) -> set[Part]:
    """Other tags name nothing that holds memory of its own here."""
    return {part for part in _PARTS if not tags or part in tags}
