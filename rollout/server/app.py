"""Puts the routes together over one engine."""

import asyncio
import socket
from contextlib import ExitStack
from typing import Protocol

import uvicorn
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rollout import Engine, RolloutError, __version__
from rollout.server.core import ServerCore
from rollout.server.guard import Guard
from rollout.server.info import Info
from rollout.server.monitor import Monitor
from rollout.server.openai.routes import OpenAI
from rollout.server.settings import BACKLOG, Settings
from rollout.server.sglang.control import SglangControl
from rollout.server.sglang.generate import SglangGeneration
from rollout.server.tokenizer import Tokenizer
from rollout.server.vllm.control import VllmControl
from rollout.server.vllm.generate import VllmGeneration
from rollout.server.wire import refusal

_KEEP_ALIVE = 600  # Seconds. Longer than clients keep theirs, so that none is closed under a call.
_GRACE = 5


class _Closable(Protocol):
    def close(self) -> None: ...


class Server(uvicorn.Server):
    """`run([listener])` serves until a signal comes, or `should_exit` is set."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        core = ServerCore(engine, settings)
        monitor = Monitor(engine, core.updates, settings.health_timeout)
        sglang, vllm = SglangControl(core), VllmControl(core)
        self._to_close: list[_Closable] = [
            monitor,
            core.samples,
            core.updates,
            sglang,
            vllm,
            core.control,
        ]
        errors = (RolloutError, HTTPException, Exception)
        app = FastAPI(
            title="rollout-engine",
            version=__version__,
            docs_url=None,
            redoc_url=None,
            exception_handlers=dict.fromkeys(errors, refusal),
        )
        for kind in (SglangGeneration, VllmGeneration, OpenAI, Tokenizer, Info):
            app.include_router(kind(core).routes)
        for part in (sglang, vllm, core.adapters, monitor):
            app.include_router(part.routes)
        app.router.default = _no_route
        config = uvicorn.Config(
            monitor.timed(Guard(app, settings)),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=_GRACE,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Each waiting client gets its output so far."""
        with ExitStack() as stack:
            for part in self._to_close:  # The last is closed first.
                stack.callback(part.close)
            aborted = asyncio.to_thread(self._engine.abort)
            await asyncio.gather(super().shutdown(sockets), aborted, return_exceptions=True)


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404, f"the route {scope['path']} is not supported")
