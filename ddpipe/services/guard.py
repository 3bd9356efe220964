"""The gate in front of both servers. Whoever can start a flow run can run code on a worker."""

import base64
import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Guard:
    """Refuses requests that another site's page makes through the user's browser."""

    app: ASGIApp
    any_host: bool
    """Answer to any host name. Without credentials that would let a page in by DNS rebinding."""
    password: str | None = None
    """`user:password` to ask for, where the server cannot do that itself."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
        elif not (refusal := self._refusal(Headers(scope=scope), scope["path"])):
            # The servers' own checks know only loopback origins, and would refuse their own UI elsewhere.
            headers = [header for header in scope["headers"] if header[0] != b"origin"]
            await self.app({**scope, "headers": headers}, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await refusal(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Response | None:
        host = headers.get("host", "")
        try:
            known = self.any_host or is_loopback(urlsplit(f"//{host}").hostname or "")
            same_origin = "origin" not in headers or urlsplit(headers["origin"]).netloc == host
        except ValueError:
            known = same_origin = False
        if not (known and same_origin):
            return PlainTextResponse("Requests from other origins are refused.", 403)
        if self.password and path != "/health":
            expected = b"Basic " + base64.b64encode(self.password.encode())
            if not hmac.compare_digest(headers.get("authorization", "").encode("latin-1"), expected):
                return PlainTextResponse("Unauthorized", 401, {"WWW-Authenticate": 'Basic realm="ddpipe"'})
        return None
