"""Prefect on SQLite answers 503 when two writes collide, and leaves it to the client to ask again.

Its UI does not, so a button would now and then do nothing; its Python client waits for seconds.
"""

import asyncio
import random
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ATTEMPTS = 20


@dataclass(frozen=True)
class RetryBusy:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        for attempt in range(1, ATTEMPTS + 1):
            if await self._answered(dict(scope), body, receive, send, last=attempt == ATTEMPTS):
                return
            await asyncio.sleep(random.uniform(0, 0.05 * attempt))

    async def _answered(self, scope: Scope, body: bytes, receive: Receive, send: Send, last: bool) -> bool:
        unread, busy = [{"type": "http.request", "body": body}], False

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def pass_on(message: Message) -> None:
            nonlocal busy
            busy = busy or (message.get("status") == 503 and not last)
            if not busy:
                await send(message)

        try:
            await self.app(scope, replay, pass_on)
        except Exception:  # Starlette answers, and then raises the cause
            if not busy:
                raise
        return not busy
