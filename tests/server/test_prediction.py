import pytest

from tests.support.server import Server

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "Why is the sea salty?"}], "max_tokens": 48}


def predicting(content):
    return {"prediction": {"type": "content", "content": content}}


def counts(reply):
    details = reply["usage"]["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


@pytest.fixture(scope="module")
def plain(server):
    return server.whole(CHAT, **ASK, speculation=False)


@pytest.fixture(scope="module")
def text(plain):
    return plain["choices"][0]["message"]["content"]


def test_a_right_prediction_is_counted_as_accepted(server, plain, text):
    reply = server.openai.chat.completions.create(model="any", temperature=0, **ASK, **predicting(text)).model_dump()
    assert reply["choices"][0]["message"]["content"] == text
    assert counts(reply) == (48, 0)
    assert counts(plain) == (0, 0)
    assert reply["timings"]["draft_n_accepted"] > 0


def test_a_right_prediction_is_drafted_in_long_runs(tmp_path, smol, text):
    """At a fixed length, since the planner's depends on the machine's speed, and with no model to overrule it."""
    with Server(tmp_path, smol, "--drafter", "lookup") as server:
        reply = server.wait_until_ready().whole(CHAT, **ASK, **predicting(text), speculation=16)
    assert reply["timings"]["draft_n_accepted"] > 36


@pytest.mark.parametrize("speculation", [False, 4, True])
def test_an_edited_prediction_changes_neither_the_reply_nor_its_count(server, plain, text, speculation):
    cut = text.index(" ", 80)
    parts = [{"type": "text", "text": part} for part in (text[:cut], " purple elephants dance", text[cut:])]
    whole = server.whole(CHAT, **ASK, **predicting(parts), speculation=speculation)
    last = server.chunks(CHAT, **ASK, **predicting(parts), stream_options={"include_usage": True})[-1]
    assert whole["choices"] == plain["choices"]
    assert counts(whole) == counts(last) == (48, 3)
    assert whole["usage"]["completion_tokens"] == 48


def test_a_prediction_past_a_stop_string_or_the_context_is_rejected(server, text):
    reply = server.whole(CHAT, **ASK, **predicting(text + " and" * 9000), stop=".")
    assert counts(reply) == (reply["usage"]["completion_tokens"], 9048 - reply["usage"]["completion_tokens"])


@pytest.mark.parametrize(
    "bad", ["text", {"type": "file", "content": "a"}, {"type": "content"}, predicting([1])["prediction"]]
)
def test_a_malformed_prediction_is_named(server, bad):
    response = server.post(CHAT, **ASK, prediction=bad)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("prediction")
