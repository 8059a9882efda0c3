"""Real processes serving SmolLM2-135M."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SMOL
from tests.support.server import eventually

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
COUNTING = " one two three four" * 5
ECHO = [{"role": "user", "content": 'Repeat this exactly: "The old ferry leaves the north pier at seven."'}]


def test_health_models_and_the_ready_line(server):
    assert server.http.get("/health").json() == {"status": "ok"}
    assert [model.id for model in server.openai.models.list()] == [SMOL]
    assert re.search(r"Serving .* \(bfloat16, cpu-\w+ kernels on cpu, \d+ threads, drafter lookup \+ self,", server.log)
    assert "Loading weights: 100%" in server.log


def test_the_openai_client_streams_a_chat_with_drafts_accepted_by_default(server):
    options = {"model": "anything", "messages": ECHO, "temperature": 0, "max_tokens": 40}
    first, *middle, last = server.openai.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    plain = server.openai.chat.completions.create(**options, extra_body={"speculation": False})

    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in middle) == plain.choices[0].message.content
    assert "north pier" in plain.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in middle] == [None] * (len(middle) - 1) + ["stop"]
    assert last.choices == []
    assert last.usage.completion_tokens == plain.usage.completion_tokens == last.timings["predicted_n"]
    assert last.timings["draft_n_accepted"] > 0 == plain.timings["draft_n"]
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
def test_a_completion_ends_alike_whole_and_streamed(server, body, text, reason, tokens):
    whole, chunks = server.whole(prompt=COUNTING, **body), server.chunks(prompt=COUNTING, **body)
    assert (whole["choices"][0]["text"], whole["choices"][0]["finish_reason"]) == (text, reason)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    assert chunks[-1]["choices"][0]["finish_reason"] == reason
    assert whole["usage"]["completion_tokens"] == chunks[-1]["timings"]["predicted_n"] == tokens
    assert whole["usage"]["total_tokens"] == 20 + tokens
    assert (whole["timings"]["draft_n_accepted"] > 0) == (tokens > 1)
    assert not any("usage" in chunk for chunk in chunks)


def test_timings_count_tokens_after_the_first(server):
    timings = server.whole(prompt=COUNTING)["timings"]
    assert timings["predicted_per_second"] == pytest.approx(15 / timings["predicted_ms"] * 1000)
    assert timings["prompt_per_second"] == pytest.approx(20 / timings["prompt_ms"] * 1000)
    assert (timings["draft_n"], timings["draft_n_accepted"]) == (12, 12)
    assert server.whole(prompt=COUNTING, max_tokens=1)["timings"]["predicted_per_second"] == 0


def test_usage_reports_cache_hits_within_a_salt(server):
    replies = [server.whole(prompt=COUNTING * 2, max_tokens=2, cache_salt=salt) for salt in ("red", "red", "blue")]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 32, 0]
    assert (replies[1]["timings"]["cache_n"], replies[1]["timings"]["prompt_n"]) == (32, 8)


def test_concurrent_sampled_requests_get_the_bits_of_plain_ones(server):
    sampling = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "logprobs": 3, "max_tokens": 24}
    bodies = [
        sampling | {"prompt": prompt, "seed": seed} for prompt in (COUNTING, "a = 1\nb = 2\n") for seed in (1, -2, 3)
    ]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda body: server.whole(**body), bodies))
    assert [each["choices"] for each in together] == [server.whole(**b, speculation=False)["choices"] for b in bodies]
    assert len({reply["choices"][0]["text"] for reply in together[3:]}) == 3
    assert 0 < sum(r["timings"]["draft_n_accepted"] for r in together) < sum(r["timings"]["draft_n"] for r in together)


def test_chat_logprobs_spell_the_reply_whole_and_streamed(server):
    body = {"messages": ECHO, "max_completion_tokens": 10, "logprobs": True, "top_logprobs": 2}
    choice = server.whole(CHAT, **body)["choices"][0]
    entries = choice["logprobs"]["content"]
    streamed = [chunk["choices"][0]["logprobs"] for chunk in server.chunks(CHAT, **body)[1:]]
    assert [entry for each in streamed for entry in each["content"]] == entries
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == choice["message"]["content"]
    for entry in entries:
        best, second = entry.pop("top_logprobs")
        assert best == entry
        assert second["logprob"] <= entry["logprob"] < 0


def test_completion_logprobs_are_the_models_own(server):
    table = server.whole(prompt=COUNTING, max_tokens=2, logprobs=1, logit_bias={"260": 100})["choices"][0]["logprobs"]
    assert (table["tokens"], table["text_offset"]) == ([" the", " the"], [0, 4])
    assert list(table["top_logprobs"][0]) == [" one", " the"]
    assert table["token_logprobs"][0] < -3


def test_a_token_that_is_part_of_a_character_is_escaped_in_logprobs(server):
    choice = server.whole(prompt="鬱 鬱 鬱 鬱 鬱", max_tokens=4, logprobs=0)["choices"][0]
    assert any(token.startswith("bytes:\\x") for token in choice["logprobs"]["tokens"])
    assert "鬱" in choice["text"]


def test_line_separators_in_a_reply_do_not_split_an_event(server):
    response = server.post(prompt="a\u2028" * 12, max_tokens=8, stream=True)
    chunks = [json.loads(line[6:]) for line in response.text.splitlines()[:-2] if line]
    assert "\u2028" in "".join(chunk["choices"][0]["text"] for chunk in chunks)


def test_other_spellings_of_a_request_mean_the_same(server):
    def reply(path, **body):
        return server.whole(path, max_tokens=3, **body)["choices"]

    assert reply("/v1/completions", prompt=[260, 260]) == reply("/v1/completions", prompt=[" the the"])
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    extras = {"stop": None, "n": 1, "tools": [], "presence_penalty": 0.0, "top_k": -1, "user": "u", "novel": {}}
    assert reply(CHAT, messages=parts, **extras) == reply(CHAT, messages=HELLO)


def test_a_huge_max_tokens_is_no_reason_to_refuse(server):
    assert server.whole(CHAT, messages=HELLO, max_tokens=10**30)["choices"][0]["finish_reason"] == "stop"
