"""What every call passes before it reaches a route: the API key and the body limit."""

import hmac

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout.server.settings import Settings
from rollout.server.wire import Http, refusal

_OPEN = ("/health", "/health_generate")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._key, self._limit = app, settings.api_key, settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, size = Http(scope), 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            self._check_size(size)
            return message

        try:
            if scope["path"] not in _OPEN:
                self._check_caller(http)
            self._check_size(int(http.headers.get("content-length", 0)))
        except HTTPException as error:
            await (await refusal(http, error))(scope, receive, send)
        else:
            await self._app(scope, receive_within_limit, send)

    def _check_caller(self, http: Http) -> None:
        if self._key is None:
            if "origin" in http.headers:  # Any page in a browser on this host can reach loopback.
                raise HTTPException(
                    403, "a server without an API key takes no calls from web pages"
                )
            return
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode(), self._key.encode()):
            advice = "the API key is missing or wrong: send 'Authorization: Bearer KEY'"
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(413, f"the body is over --max-body-bytes={self._limit}")
