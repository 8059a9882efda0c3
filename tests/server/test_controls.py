"""Sampling parameters and structured output, on a real server that runs SmolLM2-135M."""

import json
import re
from collections import defaultdict

import pydantic
import pytest

CHAT = "/v1/chat/completions"
COUNTING = " one two three four" * 5
QUESTION = [{"role": "user", "content": "Describe a cat."}]


def test_each_choice_has_its_own_seed_and_the_prompt_counts_once(server):
    body = {"prompt": "Once upon a time " * 9, "temperature": 1, "max_tokens": 8, "ignore_eos": True}
    reply = server.post_json(**body, seed=5, n=3)
    texts = [choice["text"] for choice in reply["choices"]]
    assert texts == [server.post_json(**body, seed=seed)["choices"][0]["text"] for seed in (5, 6, 7)]
    assert len(set(texts)) == 3
    assert reply["usage"] == {
        "prompt_tokens": 37,
        "completion_tokens": 24,
        "total_tokens": 61,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {
            "reasoning_tokens": 0,
            "accepted_prediction_tokens": 0,
            "rejected_prediction_tokens": 0,
        },
    }


def test_several_prompts_and_choices_stream_under_their_own_indexes(server):
    body = {"prompt": [COUNTING, [253, 278] * 8], "n": 2, "max_tokens": 4, "stop": " three"}
    *chunks, usage_chunk = server.stream_chunks(**body, stream_options={"include_usage": True})
    texts = defaultdict(str)
    finished = []
    for chunk in chunks:
        (choice,) = chunk["choices"]
        texts[choice["index"]] += choice["text"]
        if choice["finish_reason"]:
            finished.append(choice["index"])
    assert texts == {0: " one two", 1: " one two", 2: " a b a b", 3: " a b a b"}
    assert sorted(finished) == [0, 1, 2, 3]

    reply = server.post_json(**body)
    assert texts == {choice["index"]: choice["text"] for choice in reply["choices"]}
    assert usage_chunk["usage"] == reply["usage"]
    assert reply["usage"]["prompt_tokens"] == 36
    assert reply["usage"]["completion_tokens"] == 14


def test_every_streamed_chat_choice_starts_with_its_role(server):
    with server.openai.chat.completions.stream(model="m", messages=QUESTION, n=2, max_tokens=60, stop=[" "]) as stream:
        assert [choice.message.role for choice in stream.get_final_completion().choices] == ["assistant"] * 2


@pytest.mark.parametrize(("max_tokens", "continuation"), [(0, ""), (3, " one two three")])
def test_echo_scores_the_prompt(server, max_tokens, continuation):
    body = {"prompt": "Hé 鬱" + COUNTING, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    reply = server.post_json(**body)
    (choice,) = reply["choices"]
    usage = reply["usage"]
    logprobs = choice["logprobs"]
    assert choice["text"] == body["prompt"] + continuation
    assert "".join(chunk["choices"][0]["text"] for chunk in server.stream_chunks(**body)) == choice["text"]
    assert (usage["completion_tokens"], len(logprobs["tokens"])) == (max_tokens, usage["total_tokens"])
    assert logprobs["token_logprobs"][0] is None
    assert logprobs["top_logprobs"][0] is None
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


def test_prompt_logprobs_equal_the_logprobs_of_the_same_tokens_when_generated(server):
    (generated,) = server.post_json(prompt=[260] * 3, max_tokens=6, logprobs=2, logit_bias={"260": 100})["choices"]
    (echoed,) = server.post_json(prompt=[260] * 9, max_tokens=0, logprobs=2, echo=True)["choices"]
    assert echoed["text"] == " the" * 9
    assert echoed["logprobs"]["top_logprobs"][3:] == generated["logprobs"]["top_logprobs"]


def test_min_tokens_suppresses_eos_and_stop_strings(server):
    assert server.post_json(prompt=COUNTING, min_tokens=5, logit_bias={"2": 100})["usage"]["completion_tokens"] == 6
    assert (
        server.post_json(prompt=COUNTING, min_tokens=5, stop=" one")["choices"][0]["text"] == " one two three four" * 2
    )


@pytest.mark.parametrize(
    "params",
    [
        {"frequency_penalty": 2},
        {"presence_penalty": 2},
        {"repetition_penalty": 1.1},
        {"guidance_scale": 3},
        {"guidance_scale": 3, "negative_prompt": "The cat sat."},
    ],
    ids=str,
)
def test_sampling_params_change_the_reply_and_drafts_do_not(server, params):
    body = {"prompt": "The cat sat on the mat. The dog sat on the", "max_tokens": 24, "logprobs": 1}
    reply = server.post_json(**body, **params)
    assert reply["choices"] == server.post_json(**body, **params, speculation=False)["choices"]
    assert reply["choices"] != server.post_json(**body)["choices"]
    assert reply["timings"]["draft_n"]


def test_the_openai_client_parses_a_schema_whose_punctuation_was_drafted(server):
    class Cat(pydantic.BaseModel):
        name_of_the_cat: str = pydantic.Field(max_length=12)
        age_in_years: int = pydantic.Field(ge=0, le=30)

    reply = server.openai.chat.completions.parse(model="m", messages=QUESTION, response_format=Cat, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Cat)
    assert reply.timings["draft_n_accepted"] > 0


def test_json_object_mode_gives_an_object(server):
    body = {
        "messages": QUESTION,
        "response_format": {"type": "json_object"},
        "logit_bias": {"109": 100},
        "max_tokens": 99,
    }
    assert isinstance(json.loads(server.post_json(CHAT, **body)["choices"][0]["message"]["content"]), dict)


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r"\d{3}-[A-C]{2}"}, r"\d{3}-[A-C]{2}"),
        ({"choice": ['say "no"', "oui 🙂"]}, 'say "no"|oui 🙂'),
        ({"grammar": 'start: "go " WAY\nWAY: "up" | "down"'}, "go (up|down)"),
        ({"grammar": 'root ::= "go " way\nway ::= "up" | "down"'}, "go (up|down)"),
        ({"choice": ["a<|im_end|>b"]}, r"a<\|im_end\|>b"),
        ({"json": {"const": {"t": "<reponame>"}}}, '{"t": "<reponame>"}'),
        ({"json": {"const": [1, 2], "x-guidance": {"whitespace_flexible": False}}}, r"\[1,2\]"),
        ({"json": {"enum": [1, [2, 3]]}}, r"1|\[2, 3\]"),
    ],
    ids=str,
)
def test_structured_outputs_hold_for_every_choice(server, outputs, pattern):
    reply = server.post_json(CHAT, messages=QUESTION, structured_outputs=outputs, temperature=2, n=3, seed=0)
    assert len(reply["choices"]) == 3
    for choice in reply["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"])
        assert choice["finish_reason"] == "stop"
