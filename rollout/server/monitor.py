"""The routes that watch the server: health, load and Prometheus metrics."""

import asyncio
import time
from collections.abc import Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout import Engine, EngineStateError, RolloutError, SamplingParams
from rollout.server.updates import Updates
from rollout.server.wire import answer

T = TypeVar("T")
_BUSY = ("running", "waiting", "paused", "asleep", "missing_weights")
_GAUGES = (*_BUSY, "kv_tokens", "kv_tokens_used", "cache_hit_percent", "version")
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_PROBE = SamplingParams(max_tokens=1, seed=0)


class Monitor:
    def __init__(self, engine: Engine, updates: Updates, timeout: float) -> None:
        self._engine, self._updates, self._timeout = engine, updates, timeout
        self._asker = ThreadPoolExecutor(1, "rollout-monitor")  # A stuck loop holds only this one.
        self._stats: dict[str, int] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._seconds = Histogram(
            "rollout_http_request_seconds", "From a call's start to its answer's end.",
            ["route", "status"], buckets=_SECONDS, registry=self._registry,
        )  # fmt: skip
        self.routes = APIRouter()
        self.routes.get("/health")(self._health)
        self.routes.get("/health_generate")(self._health_generate)
        self.routes.get("/metrics")(self._metrics)
        self.routes.get("/v1/loads")(self._loads)
        self.routes.get("/get_load")(self._router_load)

    def timed(self, app: ASGIApp) -> ASGIApp:
        async def call(scope: Scope, receive: Receive, send: Send) -> None:
            start, status = time.monotonic(), 500

            async def send_noting_status(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, send_noting_status)
            finally:
                route = scope["path"] if "endpoint" in scope else "other"
                self._seconds.labels(route, status).observe(time.monotonic() - start)

        return call

    def collect(self) -> Iterator[Metric]:
        for name, value in self._stats.items():
            kind = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            yield kind(f"rollout_{name}", f"{name} in Engine.stats().", value)

    def close(self) -> None:
        self._asker.shutdown(wait=False, cancel_futures=True)

    async def _health(self) -> Response:
        await self._ask()
        return answer({"status": "ok"})

    async def _health_generate(self) -> Response:
        """A token would wait behind other work, so only an idle engine draws one."""
        stats = await self._ask()
        if self._updates.failure is not None:
            raise EngineStateError("a failed update has left the weights incomplete")
        if not any(stats[name] for name in _BUSY):
            (probe,) = await self._in_time(self._engine.submit([0], _PROBE))
            if probe.error:
                raise RolloutError(probe.error)
        return answer({"status": "ok"})

    async def _metrics(self) -> Response:
        self._stats = await self._ask()
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    async def _loads(self) -> Response:
        stats = await self._ask()
        load = {
            "dp_rank": 0,
            "num_running_reqs": stats["running"],
            "num_waiting_reqs": stats["waiting"],
            "num_used_tokens": stats["kv_tokens_used"],
            "max_total_num_tokens": stats["kv_tokens"],
        }
        return answer({"loads": [load]})

    async def _router_load(self) -> Response:
        """The older form, which sglang-router reads."""
        stats = await self._ask()
        count, waiting = stats["running"] + stats["waiting"], stats["waiting"]
        load = {
            "num_reqs": count,
            "num_waiting_reqs": waiting,
            "num_tokens": stats["kv_tokens_used"],
        }
        return answer([load])

    async def _ask(self) -> dict[str, int]:
        """The loop itself answers this, between two steps."""
        return await self._in_time(asyncio.wrap_future(self._asker.submit(self._engine.stats)))

    async def _in_time(self, outcome: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(outcome, self._timeout)
        except TimeoutError:
            raise EngineStateError(f"the engine did not answer in {self._timeout:g} s") from None
