"""Chat and text completions from a real server that runs SmolLM2-135M."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SMOL
from tests.support.server import eventually

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
COUNTING = " one two three four" * 5
REPEAT_REQUEST = [{"role": "user", "content": 'Repeat this exactly: "The old ferry leaves the north pier at seven."'}]


def test_health_models_and_the_startup_log(server):
    assert server.http.get("/health").json() == {"status": "ok"}
    assert [model.id for model in server.openai.models.list()] == [SMOL]
    assert re.search(r"Serving .* \(bfloat16, cpu-\w+ kernels on cpu, \d+ threads, drafter lookup \+ self,", server.log)
    assert "Loading weights: 100%" in server.log


def test_the_openai_client_streams_a_chat_with_drafts_accepted_by_default(server):
    options = {"model": "anything", "messages": REPEAT_REQUEST, "temperature": 0, "max_tokens": 40}
    first, *middle, last = server.openai.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    baseline = server.openai.chat.completions.create(**options, extra_body={"speculation": False})

    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in middle) == baseline.choices[0].message.content
    assert "north pier" in baseline.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in middle] == [None] * (len(middle) - 1) + ["stop"]
    assert last.choices == []
    assert last.usage.completion_tokens == baseline.usage.completion_tokens == last.timings["predicted_n"]
    assert last.timings["draft_n_accepted"] > 0
    assert baseline.timings["draft_n"] == 0
    eventually(lambda: re.search(r"running 0, waiting 0 \| KV .* tok/s \| accepted [1-9]", server.log))


@pytest.mark.parametrize(
    ("body", "text", "reason", "tokens"),
    [
        ({"max_tokens": 1}, " one", "length", 1),
        ({"max_tokens": 7}, " one two three four one two three", "length", 7),
        ({}, " one two three four" * 4, "length", 16),
        ({"stop": "o thr"}, " one tw", "stop", 3),
        ({"stop": [" four", " three", ""]}, " one two", "stop", 3),
        ({"stop": " three", "max_tokens": 3}, " one two", "stop", 3),
        ({"stop": "two threeX", "max_tokens": 3}, " one two three", "length", 3),
        ({"stop_token_ids": [1296]}, " one two", "stop", 3),
        ({"logit_bias": {"2": 100}}, "", "stop", 1),
        ({"logit_bias": {"2": 100}, "ignore_eos": True}, "", "length", 16),
    ],
)
def test_stop_conditions_agree_with_and_without_streaming(server, body, text, reason, tokens):
    reply = server.post_json(prompt=COUNTING, **body)
    assert reply["choices"][0]["text"] == text
    assert reply["choices"][0]["finish_reason"] == reason
    assert reply["usage"]["completion_tokens"] == tokens
    assert reply["usage"]["total_tokens"] == 20 + tokens
    assert (reply["timings"]["draft_n_accepted"] > 0) == (tokens > 1)

    chunks = server.stream_chunks(prompt=COUNTING, **body)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    assert chunks[-1]["choices"][0]["finish_reason"] == reason
    assert chunks[-1]["timings"]["predicted_n"] == tokens
    assert not any("usage" in chunk for chunk in chunks)


def test_timings_count_tokens_after_the_first(server):
    timings = server.post_json(prompt=COUNTING)["timings"]
    assert timings["predicted_per_second"] == pytest.approx(15 / timings["predicted_ms"] * 1000)
    assert timings["prompt_per_second"] == pytest.approx(20 / timings["prompt_ms"] * 1000)
    assert (timings["draft_n"], timings["draft_n_accepted"]) == (12, 12)
    assert server.post_json(prompt=COUNTING, max_tokens=1)["timings"]["predicted_per_second"] == 0


def test_usage_reports_cache_hits_within_a_salt(server):
    replies = [server.post_json(prompt=COUNTING * 2, max_tokens=2, cache_salt=salt) for salt in ("red", "red", "blue")]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 32, 0]
    assert (replies[1]["timings"]["cache_n"], replies[1]["timings"]["prompt_n"]) == (32, 8)


def test_batched_speculative_sampling_matches_unbatched_sampling_without_drafts(server):
    sampling = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "logprobs": 3, "max_tokens": 24}
    bodies = [
        sampling | {"prompt": prompt, "seed": seed} for prompt in (COUNTING, "a = 1\nb = 2\n") for seed in (1, -2, 3)
    ]
    with ThreadPoolExecutor(6) as pool:
        batched = list(pool.map(lambda body: server.post_json(**body), bodies))
    for body, reply in zip(bodies, batched, strict=True):
        assert reply["choices"] == server.post_json(**body, speculation=False)["choices"]

    # The comparison means something only if the seeds matter, and drafts were both accepted and rejected.
    assert len({reply["choices"][0]["text"] for reply in batched[3:]}) == 3
    accepted = sum(reply["timings"]["draft_n_accepted"] for reply in batched)
    drafted = sum(reply["timings"]["draft_n"] for reply in batched)
    assert 0 < accepted < drafted


def test_chat_logprobs_match_the_text_with_and_without_streaming(server):
    body = {"messages": REPEAT_REQUEST, "max_completion_tokens": 10, "logprobs": True, "top_logprobs": 2}
    choice = server.post_json(CHAT, **body)["choices"][0]
    entries = choice["logprobs"]["content"]
    streamed = [chunk["choices"][0]["logprobs"] for chunk in server.stream_chunks(CHAT, **body)[1:]]
    assert [entry for logprobs in streamed for entry in logprobs["content"]] == entries
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == choice["message"]["content"]
    for entry in entries:
        best, second = entry.pop("top_logprobs")
        assert best == entry
        assert second["logprob"] <= entry["logprob"] < 0


def test_completion_logprobs_are_taken_before_logit_bias(server):
    logprobs = server.post_json(prompt=COUNTING, max_tokens=2, logprobs=1, logit_bias={"260": 100})["choices"][0][
        "logprobs"
    ]
    assert (logprobs["tokens"], logprobs["text_offset"]) == ([" the", " the"], [0, 4])
    assert list(logprobs["top_logprobs"][0]) == [" one", " the"]
    assert logprobs["token_logprobs"][0] < -3


def test_a_partial_utf8_token_is_escaped_in_logprobs(server):
    choice = server.post_json(prompt="鬱 鬱 鬱 鬱 鬱", max_tokens=4, logprobs=0)["choices"][0]
    assert any(token.startswith("bytes:\\x") for token in choice["logprobs"]["tokens"])
    assert "鬱" in choice["text"]


def test_line_separators_in_a_reply_do_not_split_an_event(server):
    response = server.post(prompt="a\u2028" * 12, max_tokens=8, stream=True)
    # Unlike an SSE parser, str.splitlines also splits at U+2028.
    lines = [line for line in response.text.splitlines() if line not in ("", ": keep-alive", "data: [DONE]")]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert "\u2028" in "".join(chunk["choices"][0]["text"] for chunk in chunks)


def test_equivalent_requests_get_the_same_reply(server):
    def reply(path, **body):
        return server.post_json(path, max_tokens=3, **body)["choices"]

    assert reply("/v1/completions", prompt=[260, 260]) == reply("/v1/completions", prompt=[" the the"])
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    extras = {"stop": None, "n": 1, "tools": [], "presence_penalty": 0.0, "top_k": -1, "user": "u", "novel": {}}
    assert reply(CHAT, messages=parts, **extras) == reply(CHAT, messages=HELLO)


def test_a_huge_max_tokens_is_accepted(server):
    assert server.post_json(CHAT, messages=HELLO, max_tokens=10**30)["choices"][0]["finish_reason"] == "stop"
