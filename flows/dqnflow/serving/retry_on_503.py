"""Trying a request again while Prefect's database is locked."""

from collections import deque

import tenacity
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS = 60.0


class RetryOn503:
    """ASGI middleware that repeats a request for as long as the app answers 503, up to a minute.

    SQLite refuses at once a transaction that has read before another one wrote. Prefect rolls it back and answers
    503, upon which its Python client asks again, but its pages show "Unknown error" and drop the form.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request: list[Message] = []

        async def attempt() -> list[Message]:
            """Call the app once. Return the messages of a 503, which are held back."""
            again, refusal = deque(request), list[Message]()

            async def receive_again() -> Message:
                if not again:
                    request.append(await receive())
                    return request[-1]
                return again.popleft()

            async def send_unless_refused(message: Message) -> None:
                if refusal or message.get("status") == 503:
                    refusal.append(message)
                else:
                    await send(message)

            try:
                await self._app(dict(scope), receive_again, send_unless_refused)
            except Exception:  # Starlette raises the error after it has answered
                if not refusal:
                    raise
            return refusal

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(bool),
            wait=tenacity.wait_random_exponential(0.02, max=1),
            stop=tenacity.stop_after_delay(_SECONDS),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        last: list[Message] = await retrying(attempt)
        for message in last:
            await send(message)
