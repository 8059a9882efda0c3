"""Streams as other servers write them, from a mock transport."""

import httpx
import pytest

from freetoken.client.connection import BadRequest, Connection
from freetoken.errors import StartupError


def connection_answering(content, status=200, content_type="text/event-stream"):
    """The response arrives one byte at a time, so every line and every character is split."""

    def respond(request):
        pieces = (bytes([byte]) for byte in content.encode())
        return httpx.Response(status, headers={"Content-Type": content_type}, content=pieces)

    connection = Connection("mock")
    connection._http = httpx.Client(transport=httpx.MockTransport(respond))
    return connection


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_form_of_event_is_parsed(newline):
    lines = [
        ": keep-alive",
        "",
        "retry: 1000",
        "",
        'data:{"text": "a\u2028b\x85🙂"}',  # str.splitlines would break this line
        "",
        "event: message",
        'data: {"text":',
        'data: "two lines"}',
        "",
        "data: [DONE]",
        "",
    ]
    connection = connection_answering(newline.join(lines) + newline)
    assert list(connection.stream("/v1/completions", {})) == [{"text": "a\u2028b\x85🙂"}, {"text": "two lines"}]


def test_an_error_event_is_raised_after_the_chunks_before_it():
    connection = connection_answering('data: {"text": "a"}\n\ndata: {"error": {"message": "out of\\nmemory"}}\n\n')
    chunks = connection.stream("/v1/completions", {})
    assert next(chunks) == {"text": "a"}
    with pytest.raises(StartupError, match=r"failed part way: 'out of\\nmemory'"):
        next(chunks)


def test_a_response_that_is_not_a_stream_is_explained():
    connection = connection_answering("{}", content_type="application/json")
    with pytest.raises(StartupError, match="did not answer with an event stream"):
        list(connection.stream("/v1/completions", {}))


@pytest.mark.parametrize(
    ("status", "error_type", "ending"),
    [(400, BadRequest, "'no'"), (401, StartupError, "'no' (see --api-key)"), (503, StartupError, "'no'")],
)
def test_an_error_status_quotes_the_servers_message(status, error_type, ending):
    connection = connection_answering('{"error": {"message": "no"}}', status, "application/json")
    with pytest.raises(StartupError) as caught:
        connection.request("POST", "/v1/completions", {})
    assert caught.type is error_type
    assert str(caught.value) == f"http://mock/v1/completions answered {status}: {ending}"
