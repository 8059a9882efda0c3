"""Sampling controls through real processes serving SmolLM2-135M."""

import json
import re
from collections import defaultdict

import pydantic
import pytest

CHAT = "/v1/chat/completions"
COUNTING = " one two three four" * 5
ASK = [{"role": "user", "content": "Describe a cat."}]


def test_each_choice_has_its_own_seed_and_the_prompt_counts_once(server):
    body = {"prompt": "Once upon a time " * 9, "temperature": 1, "max_tokens": 8, "ignore_eos": True}
    reply = server.whole(**body, seed=5, n=3)
    texts = [choice["text"] for choice in reply["choices"]]
    assert texts == [server.whole(**body, seed=seed)["choices"][0]["text"] for seed in (5, 6, 7)]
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
    *chunks, last = server.chunks(**body, stream_options={"include_usage": True})
    texts, reasons = defaultdict(str), []
    for (choice,) in (chunk["choices"] for chunk in chunks):
        texts[choice["index"]] += choice["text"]
        reasons += [choice["index"]] * bool(choice["finish_reason"])
    whole = server.whole(**body)
    assert texts == {choice["index"]: choice["text"] for choice in whole["choices"]}
    assert (texts[0], texts[1], texts[2], sorted(reasons)) == (" one two", " one two", " a b a b", [0, 1, 2, 3])
    assert last["usage"] == whole["usage"]
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (36, 14)


def test_every_chat_choice_opens_with_its_role(server):
    with server.openai.chat.completions.stream(model="m", messages=ASK, n=2, max_tokens=60, stop=[" "]) as stream:
        assert [choice.message.role for choice in stream.get_final_completion().choices] == ["assistant"] * 2


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(server, max_tokens):
    body = {"prompt": "Hé 鬱" + COUNTING, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    reply = server.whole(**body)
    (choice,), usage = reply["choices"], reply["usage"]
    table = choice["logprobs"]
    assert choice["text"] == body["prompt"] + " one two three"[: 14 * bool(max_tokens)]
    assert "".join(chunk["choices"][0]["text"] for chunk in server.chunks(**body)) == choice["text"]
    assert (usage["completion_tokens"], len(table["tokens"])) == (max_tokens, usage["total_tokens"])
    assert table["token_logprobs"][0] is table["top_logprobs"][0] is None
    for token, offset in zip(table["tokens"], table["text_offset"], strict=True):
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


def test_a_prompts_logprobs_are_those_that_its_tokens_had_when_generated(server):
    made = server.whole(prompt=[260] * 3, max_tokens=6, logprobs=2, logit_bias={"260": 100})["choices"][0]["logprobs"]
    echoed = server.whole(prompt=[260] * 9, max_tokens=0, logprobs=2, echo=True)["choices"][0]
    assert echoed["text"] == " the" * 9
    assert echoed["logprobs"]["top_logprobs"][3:] == made["top_logprobs"]


def test_min_tokens_holds_off_eos_and_stop_strings(server):
    assert server.whole(prompt=COUNTING, min_tokens=5, logit_bias={"2": 100})["usage"]["completion_tokens"] == 6
    assert server.whole(prompt=COUNTING, min_tokens=5, stop=" one")["choices"][0]["text"] == " one two three four" * 2


@pytest.mark.parametrize(
    "control",
    [
        {"frequency_penalty": 2},
        {"presence_penalty": 2},
        {"repetition_penalty": 1.1},
        {"guidance_scale": 3},
        {"guidance_scale": 3, "negative_prompt": "The cat sat."},
    ],
    ids=str,
)
def test_a_control_changes_the_reply_and_drafts_do_not(server, control):
    body = {"prompt": "The cat sat on the mat. The dog sat on the", "max_tokens": 24, "logprobs": 1}
    reply = server.whole(**body, **control)
    assert reply["choices"] == server.whole(**body, **control, speculation=False)["choices"]
    assert reply["choices"] != server.whole(**body)["choices"]
    assert reply["timings"]["draft_n"]


def test_the_openai_client_parses_a_schema_whose_punctuation_was_drafted(server):
    class Cat(pydantic.BaseModel):
        name_of_the_cat: str = pydantic.Field(max_length=12)
        age_in_years: int = pydantic.Field(ge=0, le=30)

    reply = server.openai.chat.completions.parse(model="m", messages=ASK, response_format=Cat, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Cat)
    assert reply.timings["draft_n_accepted"] > 0


def test_json_object_mode_gives_an_object(server):
    body = {"messages": ASK, "response_format": {"type": "json_object"}, "logit_bias": {"109": 100}, "max_tokens": 99}
    assert isinstance(json.loads(server.whole(CHAT, **body)["choices"][0]["message"]["content"]), dict)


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
    for choice in server.whole(CHAT, messages=ASK, structured_outputs=outputs, temperature=2, n=3, seed=0)["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"])
        assert choice["finish_reason"] == "stop"
