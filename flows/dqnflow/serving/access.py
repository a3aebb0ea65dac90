"""Keeping other web pages, and strangers, away from servers that can start code."""

import base64
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dqnflow.serving.addresses import LOOPBACK


class AccessControl:
    """ASGI middleware that refuses a request with a foreign host, a foreign origin or a wrong password.

    CORS alone only hides the answer: a page elsewhere could still post a form, or point its own name at 127.0.0.1.
    `any_host` is for servers with a password, and `password` for an app that cannot ask for one.
    """

    def __init__(self, app: ASGIApp, *, any_host: bool, password: str | None = None) -> None:
        self._app = app
        self._any_host = any_host
        self._authorization = password and b"Basic " + base64.b64encode(password.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframeable(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(raw=list(message.get("headers", [])))
                headers.setdefault("X-Frame-Options", "SAMEORIGIN")
                headers.setdefault("X-Content-Type-Options", "nosniff")
                message["headers"] = headers.raw
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(Headers(scope=scope))
        if refusal is None:
            await self._app(scope, receive, send_unframeable)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await refusal(scope, receive, send)

    def _refusal(self, headers: Headers) -> Response | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        try:
            is_local = urlsplit(f"//{host}").hostname in LOOPBACK
        except ValueError:
            is_local = False
        if not (is_local or self._any_host):
            return PlainTextResponse("This server answers only as 127.0.0.1 or localhost.", 403)
        if origin is not None and origin.partition("://")[2] != host:
            return PlainTextResponse("This server answers only its own pages.", 403)
        given = headers.get("authorization", "").encode("latin-1")
        if self._authorization and not hmac.compare_digest(given, self._authorization):
            return PlainTextResponse("Log in.", 401, {"WWW-Authenticate": 'Basic realm="dqnflow", charset="UTF-8"'})
        return None
