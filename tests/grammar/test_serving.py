"""The trial compile as the server uses it."""

import asyncio

import httpx
import pytest

from tests.support.server import Server


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_bytes):
    with Server(tmp_path_factory.mktemp("served"), tiny_bytes) as server:
        yield server.wait_until_ready()


def forced_replies(server, texts):
    """Send concurrent requests, each with a grammar that allows only one of the texts."""

    async def send(client, text):
        body = {"prompt": "Hi", "max_tokens": 16, "structured_outputs": {"choice": [text]}}
        response = await client.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["text"]

    async def send_all():
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=server.url, limits=limits, timeout=120) as client:
            return await asyncio.gather(*(send(client, text) for text in texts))

    return asyncio.run(send_all())


def test_200_concurrent_requests_with_new_grammars_are_all_answered(served):
    texts = [str(number) for number in range(200)]
    assert forced_replies(served, texts) == texts


def test_a_killed_helper_fails_no_request(served):
    assert forced_replies(served, ["before"]) == ["before"]
    served.child("grammar.trial").kill()
    assert forced_replies(served, ["after"]) == ["after"]
