"""An HTTP client for OpenAI-compatible servers. Every failure becomes a one-line StartupError."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, TypeAlias

import httpx
from httpx_sse import EventSource, SSEError

from freetoken.errors import StartupError

Json: TypeAlias = dict[str, Any]

_MAX_QUOTED_CHARACTERS = 300


class BadRequest(StartupError):
    """The server rejected the request's body, with a 400 or a 422."""


def iter_chunks(response: httpx.Response) -> Iterator[Any]:
    """Yield the JSON payload of each server-sent event in an OpenAI-style stream."""
    for event in EventSource(response).iter_sse():
        if event.data.strip() not in ("", "[DONE]"):
            yield event.json()


class Connection:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        if "://" not in url:
            url = f"http://{url}"
        self.url = url.rstrip("/").removesuffix("/v1")
        self._http = httpx.Client(
            headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else {},
            timeout=httpx.Timeout(None, connect=10),
            # No keep-alive: servers close idle connections, and may do so just as one is reused.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def first_model(self) -> str:
        models = self.request("GET", "/v1/models")
        try:
            return str(models["data"][0]["id"])
        except (LookupError, TypeError) as error:
            raise StartupError(f"{self.url} lists no model") from error

    def request(self, method: str, path: str, body: Json | None = None) -> Any:
        """Send a request, and return the JSON of its response."""
        with self._open(method, path, body) as response:
            return json.loads(response.read())

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """POST a request, and yield the chunks of its streamed response."""
        with self._open("POST", path, body) as response:
            for chunk in iter_chunks(response):
                if not isinstance(chunk, dict) or chunk.get("error"):
                    message = _error_message(json.dumps(chunk, ensure_ascii=False))
                    raise StartupError(f"{self.url}{path} failed part way: {message}")
                yield chunk

    @contextlib.contextmanager
    def _open(self, method: str, path: str, body: Json | None) -> Iterator[httpx.Response]:
        """Also translates the errors that the caller meets while it reads and parses the response."""
        try:
            with self._http.stream(method, self.url + path, json=body) as response:
                if response.is_error:
                    raise self._status_error(path, response)
                yield response
        except UnicodeEncodeError as error:
            raise StartupError("the text to send has bytes that are not UTF-8") from error
        except SSEError as error:
            raise StartupError(f"{self.url}{path} did not answer with an event stream ({error})") from error
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise StartupError(
                f"no usable answer from {self.url} ({error}): is `freetoken serve` running there?"
            ) from error

    def _status_error(self, path: str, response: httpx.Response) -> StartupError:
        body = response.read().decode(errors="replace")
        message = f"{self.url}{path} answered {response.status_code}: {_error_message(body)}"
        if response.status_code in (400, 422):
            return BadRequest(message)
        if response.status_code == 401:
            return StartupError(f"{message} (see --api-key)")
        return StartupError(message)


def _error_message(body: str) -> str:
    """The message of an OpenAI error object, or else the start of the body. It is quoted so that it stays one line."""
    try:
        message = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = body
    return repr(message[:_MAX_QUOTED_CHARACTERS])
