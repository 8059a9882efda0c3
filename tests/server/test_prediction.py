"""Predicted outputs: the `prediction` field."""

import pytest

from tests.support.server import Server

CHAT = "/v1/chat/completions"
REQUEST = {"messages": [{"role": "user", "content": "Why is the sea salty?"}], "max_tokens": 48}


def with_prediction(content):
    return {"prediction": {"type": "content", "content": content}}


def accepted_and_rejected(reply):
    details = reply["usage"]["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


@pytest.fixture(scope="module")
def baseline(server):
    return server.post_json(CHAT, **REQUEST, speculation=False)


@pytest.fixture(scope="module")
def text(baseline):
    return baseline["choices"][0]["message"]["content"]


def test_a_correct_prediction_is_counted_as_accepted(server, baseline, text):
    reply = server.openai.chat.completions.create(
        model="any", temperature=0, **REQUEST, **with_prediction(text)
    ).model_dump()
    assert reply["choices"][0]["message"]["content"] == text
    assert accepted_and_rejected(reply) == (48, 0)
    assert accepted_and_rejected(baseline) == (0, 0)
    assert reply["timings"]["draft_n_accepted"] > 0


def test_a_correct_prediction_is_drafted_in_long_runs(tmp_path, smol, text):
    """The draft length is fixed, because the planner's depends on the machine's speed. No draft model competes."""
    with Server(tmp_path, smol, "--drafter", "lookup") as server:
        reply = server.wait_until_ready().post_json(CHAT, **REQUEST, **with_prediction(text), speculation=16)
    assert reply["timings"]["draft_n_accepted"] > 36


@pytest.mark.parametrize("speculation", [False, 4, True])
def test_an_edited_prediction_changes_neither_the_reply_nor_its_count(server, baseline, text, speculation):
    cut = text.index(" ", 80)
    parts = [{"type": "text", "text": part} for part in (text[:cut], " purple elephants dance", text[cut:])]
    reply = server.post_json(CHAT, **REQUEST, **with_prediction(parts), speculation=speculation)
    usage_chunk = server.stream_chunks(
        CHAT, **REQUEST, **with_prediction(parts), stream_options={"include_usage": True}
    )[-1]
    assert reply["choices"] == baseline["choices"]
    assert accepted_and_rejected(reply) == accepted_and_rejected(usage_chunk) == (48, 3)
    assert reply["usage"]["completion_tokens"] == 48


def test_a_prediction_past_a_stop_string_or_the_context_is_rejected(server, text):
    reply = server.post_json(CHAT, **REQUEST, **with_prediction(text + " and" * 9000), stop=".")
    accepted = reply["usage"]["completion_tokens"]
    assert accepted_and_rejected(reply) == (accepted, 48 + 9000 - accepted)


@pytest.mark.parametrize(
    "prediction", ["text", {"type": "file", "content": "a"}, {"type": "content"}, with_prediction([1])["prediction"]]
)
def test_a_malformed_prediction_is_rejected(server, prediction):
    response = server.post(CHAT, **REQUEST, prediction=prediction)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("prediction")
