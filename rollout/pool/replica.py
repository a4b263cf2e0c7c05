"""One engine, in its own process. All that it has to say goes through one queue, in order."""

import pickle
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from rollout.api import Engine
from rollout.engine.adapters import Joined
from rollout.engine.execution.stored import StoredModel
from rollout.errors import RolloutError
from rollout.pool.messages import (
    Breakdown,
    EngineSpec,
    Event,
    ReplicaInfo,
    Reply,
    Stats,
    Work,
)
from rollout.pool.reporter import Reporter
from rollout.weights.transfer.transports.identity import DeviceIdentity

_HEARTBEAT_SECONDS = 0.5


class Replica:
    _engine: Engine
    _reporter: Reporter

    def __init__(self, host: str) -> None:
        self._host = f"[{host}]" if ":" in host else host
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._is_open = False
        self._last_heartbeat = 0.0

    def run(self, name: str, arguments: tuple[Any, ...], replies: bool) -> None:
        try:
            try:
                reply = Reply(getattr(self, name)(*arguments))
            except RolloutError as refusal:
                if not replies:
                    raise
                self.report()  # Only a sound engine can refuse.
                reply = Reply(None, refusal)
        except Exception as error:
            self._events.put(Breakdown(f"{name} failed with {type(error).__name__}: {error}"))
        else:
            if replies:
                self._events.put(reply)

    def poll(self) -> bytes:
        """Waits briefly for any. If the engine's thread has ended or hangs, so does this call."""
        if time.monotonic() > self._last_heartbeat + _HEARTBEAT_SECONDS:
            self.report()
            self._last_heartbeat = time.monotonic()
        events = []
        with suppress(Empty):
            events.append(self._events.get(timeout=_HEARTBEAT_SECONDS))
        events += [self._events.get() for _ in range(self._events.qsize())]
        return pickle.dumps(events)  # Ray would give each small array a buffer of its own.

    def gpu_memory(self) -> tuple[str | None, int]:
        """The GPU that Ray gave this process, and its free bytes. This makes its CUDA context."""
        return DeviceIdentity.of(torch.device("cuda")).gpu, torch.cuda.mem_get_info()[0]

    def open(self, spec: EngineSpec) -> ReplicaInfo:
        model: Any = nn.Module()
        model.config = spec.config
        model.generation_config = SimpleNamespace(eos_token_id=spec.end_ids)
        self._engine = engine = Engine(model, tokenizer=spec.tokenizer, **spec.options)
        self._reporter = Reporter(engine._inputs, self._events.put)
        self._is_open = True
        return ReplicaInfo(
            address=engine.listen(f"tcp://{self._host}:*", secret=spec.secret),
            gpu=DeviceIdentity.of(engine._lifecycle.store.device).gpu,
            fingerprint=engine.fingerprint,
            max_model_len=engine.max_model_len,
            kv_tokens=engine.stats()["kv_tokens"],
        )

    def report(self) -> None:
        if self._is_open:
            loop = self._engine._loop
            loop.call(lambda _: self._events.put(Stats(loop.stats())))

    def add(self, work: list[Work]) -> None:
        sequences = self._reporter.sequences_for(work)
        self._engine._loop.post(lambda _: self._reporter.add(sequences))
        self._engine._loop.submit(list(sequences.values()))

    def abort(self, keys: list[int]) -> None:
        self._engine._loop.post(lambda core: self._reporter.abort(core, keys))

    def stream(self, keys: list[int]) -> None:
        self._engine._loop.post(lambda core: self._reporter.stream(core, keys))

    def freeze(self) -> None:
        """Stops, and reports every sample so far: other weights could not draw it again."""
        self._engine.pause()
        self._engine._loop.call(self._reporter.flush)

    def load_adapter(self, name: str, joined: Joined, version: int) -> None:
        self._engine._lifecycle.store_adapter(name, joined, version)

    def store_draft(self, draft: StoredModel) -> None:
        self._engine._lifecycle.store_draft(draft)

    def call(self, method: str, *arguments: object) -> Any:
        return getattr(self._engine, method)(*arguments)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._engine.close()
