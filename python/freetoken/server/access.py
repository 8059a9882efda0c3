"""Who may ask: the API key, and keeping web pages away from a server that trusts its network."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from freetoken.errors import RequestError
from freetoken.server import playground
from freetoken.server.errors import error_response
from freetoken.settings import ServerSettings

_OPEN = {"/health", "/v1/health", "/metrics", "/docs", "/openapi.json", *playground.FILES}
_LOCAL_NAMES = (".localhost", ".internal")  # no stranger can register these


class Access:
    def __init__(self, app: ASGIApp, settings: ServerSettings, loopback: bool) -> None:
        self._app = app
        self._key = _digest(settings.api_key.encode()) if settings.api_key else None
        self._origins = settings.allowed_origins
        self._hosts = {name.lower() for name in (settings.host, *settings.allowed_hosts)}
        # A page can point its own name at 127.0.0.1. It then passes for the same origin, but it has no key.
        self._checks_host = loopback and not settings.api_key and "*" not in self._hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (error_response(Request(scope), refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> RequestError | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if self._checks_host and not self._is_ours(host):
            return RequestError("this Host is not allowed: see --allowed-hosts", status=403)
        if origin is not None and not self._may_call(origin.lower(), host):
            return RequestError("this Origin is not allowed: see --allowed-origins", status=403)
        if self._key and path not in _OPEN and not self._has_key(self._key, headers):
            return RequestError("the API key is missing or wrong", code="invalid_api_key", status=401)
        return None

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or f".{name}".endswith(_LOCAL_NAMES) or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def _may_call(self, origin: str, host: str) -> bool:
        """Schemes other than the web's are those of installed apps and extensions."""
        scheme, _, place = origin.partition("://")
        is_app = bool(place) and scheme not in ("http", "https")
        return is_app or place == host or origin in self._origins or "*" in self._origins

    def _has_key(self, key: bytes, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(_digest(each.encode("latin-1")), key) for each in offered)


def _digest(key: bytes) -> bytes:
    """So that the time a comparison takes does not even tell the key's length."""
    return hashlib.sha256(key).digest()
