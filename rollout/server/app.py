"""Puts the routes together over one engine."""

import asyncio
import socket
from contextlib import closing

import uvicorn
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rollout import Engine, RolloutError
from rollout.server.guard import Guard
from rollout.server.monitor import Monitor
from rollout.server.openai.routes import OpenAI
from rollout.server.samples import Samples
from rollout.server.settings import BACKLOG, Settings
from rollout.server.sglang.control import Control
from rollout.server.sglang.generate import Generation
from rollout.server.updates import Updates
from rollout.server.wire import refusal

_KEEP_ALIVE = 600  # Seconds. Longer than clients keep theirs, so that none is closed under a call.
_GRACE = 5


class Server(uvicorn.Server):
    """`run([listener])` serves until a signal comes, or `should_exit` is set."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        self._updates = updates = Updates(engine, settings.transfer_timeout)
        samples = Samples(engine, updates)
        self._monitor = Monitor(engine, updates, settings.health_timeout)
        self._generation = Generation(engine, samples)
        self._control = Control(engine, updates, settings)
        openai = OpenAI(engine, samples, settings.served_model_name)
        errors = (RolloutError, HTTPException, Exception)
        app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(errors, refusal))
        for part in (self._generation, openai, self._control, self._monitor):
            app.include_router(part.routes)
        app.router.default = _no_route
        config = uvicorn.Config(
            self._monitor.timed(Guard(app, settings)),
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
        with (
            closing(self._monitor),
            closing(self._generation),
            closing(self._updates),
            closing(self._control),
        ):
            aborted = asyncio.to_thread(self._engine.abort)
            await asyncio.gather(super().shutdown(sockets), aborted, return_exceptions=True)


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404, f"the route {scope['path']} is not supported")
