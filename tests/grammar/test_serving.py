"""The trial compile as the server uses it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_bytes):
    with Server(tmp_path_factory.mktemp("served"), tiny_bytes) as server:
        yield server.wait_until_ready()


def forced_reply(server, text):
    reply = server.whole(prompt="Hi", max_tokens=16, structured_outputs={"choice": [text]})
    return reply["choices"][0]["text"]


def test_200_concurrent_requests_with_new_grammars_are_all_answered(served):
    texts = [str(number) for number in range(200)]
    with ThreadPoolExecutor(len(texts)) as pool:
        replies = list(pool.map(lambda text: forced_reply(served, text), texts))
    assert replies == texts
    assert "fork" not in served.log


def test_a_killed_helper_fails_no_request(served):
    assert forced_reply(served, "before") == "before"
    served.child("grammar.trial").kill()
    assert forced_reply(served, "after") == "after"
