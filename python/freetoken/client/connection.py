"""Calling an OpenAI-compatible server, with every failure explained in one line."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, TypeAlias

import httpx

from freetoken.errors import StartupError

Json: TypeAlias = dict[str, Any]


class BadRequest(StartupError):
    """The server found fault with what it was sent."""


class Connection:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._http = httpx.Client(
            headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else {},
            timeout=httpx.Timeout(None, connect=10),
            # A connection for each request: servers close idle ones, and one may do so just as it is used again.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def first_model(self) -> str:
        try:
            return str(self.call("GET", "/v1/models")["data"][0]["id"])
        except (LookupError, TypeError) as error:
            raise StartupError(f"{self.url} lists no model") from error

    def call(self, method: str, path: str, body: Json | None = None) -> Any:
        with self._response(method, path, body) as response:
            return json.loads(response.read())

    def events(self, path: str, body: Json) -> Iterator[Json]:
        """The chunks of a streamed reply."""
        with self._response("POST", path, body) as response:
            rest = b""
            for piece in response.iter_bytes():  # not `iter_lines`, which also breaks at characters in a reply's text
                *lines, rest = (rest + piece).split(b"\n")
                for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if data != b"[DONE]":
                        chunk = json.loads(data)
                        if not isinstance(chunk, dict) or chunk.get("error"):
                            raise StartupError(f"{self.url}{path} failed part way: {_cause(data)}")
                        yield chunk

    @contextlib.contextmanager
    def _response(self, method: str, path: str, body: Json | None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, self.url + path, json=body) as response:
                if response.is_error:
                    response.read()
                    kind = BadRequest if response.status_code in (400, 422) else StartupError
                    hint = " (see --api-key)" * (response.status_code == 401)
                    raise kind(f"{self.url}{path} answered {response.status_code}: {_cause(response.content)}{hint}")
                yield response
        except UnicodeEncodeError as error:
            raise StartupError("the text to send has bytes that are not UTF-8") from error
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise StartupError(
                f"no usable answer from {self.url} ({error}): is `freetoken serve` running there?"
            ) from error


def _cause(body: bytes) -> str:
    """The message of OpenAI's error object, or else the start of whatever came, quoted so that it stays one line."""
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return repr(text[:300])
