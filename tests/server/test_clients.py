"""SmolLM2, whose template knows nothing of tools, and requests as real clients write them."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.support.models import SMOL

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "What is the weather in Lima?"}]


class Weather(BaseModel):
    """The sky over a city."""

    city: Literal["Oslo", "Lima"]
    unit: Literal["C", "F"]


class Clock(BaseModel):
    pass


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]


def text(server, path=CHAT, **body):
    return server.whole(path, **{"messages": ASK, "max_tokens": 6} | body)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Weather"}}])
def test_a_demanded_call_is_made_streams_and_is_the_same_without_drafts(server, choice):
    fields = {"model": "any", "messages": ASK, "tools": TOOLS, "tool_choice": choice, "temperature": 0}
    fields["parallel_tool_calls"] = False
    with server.openai.chat.completions.stream(**fields, extra_body={"speculation": 2}) as stream:
        events = list(stream)
        (streamed,) = stream.get_final_completion().choices
    (call,) = streamed.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather | Clock)
    assert streamed.finish_reason == "tool_calls"
    assert [event.chunk for event in events if event.type == "chunk"][-1].timings["draft_n_accepted"]
    if choice != "required":
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in events) > 2

    (whole,) = server.openai.chat.completions.parse(**fields, extra_body={"speculation": False}).choices
    assert whole.message.tool_calls[0].function.arguments == call.function.arguments
    assert whole.message.content is None


def test_a_result_reaches_the_model_through_the_generic_prompt(server):
    tools = [{"name": "weather", "input_schema": Weather.model_json_schema()}]
    fields = {"model": "any", "max_tokens": 60, "tools": tools, "extra_body": {"temperature": 0}}
    first = server.anthropic.messages.create(messages=ASK, tool_choice={"type": "tool", "name": "weather"}, **fields)
    (call,) = first.content
    Weather.model_validate(call.input)
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "It is 731 degrees."}],
    }
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    prefill = {"role": "assistant", "content": "The tool says that the temperature is"}
    assert (
        "731"
        in server.anthropic.messages.create(messages=[*history, prefill], **fields | {"max_tokens": 8}).content[0].text
    )


def test_a_prefill_is_continued_as_a_completion_would_be(server):
    messages = [*ASK, {"role": "assistant", "content": "The weather in"}]
    ids = server.whole("/tokenize", messages=messages)["tokens"]
    assert server.whole("/detokenize", tokens=ids)["prompt"].endswith("assistant\nThe weather in")
    continued = text(server, messages=messages)
    assert continued == server.whole(prompt=ids, max_tokens=6)["choices"][0]["text"]
    assert continued.startswith(" ")


@pytest.mark.parametrize(
    "habit",
    [
        {"tools": [], "stop": [], "logit_bias": [], "tool_choice": "auto", "response_format": {}, "functions": []},
        dict.fromkeys(["tools", "tool_choice", "stop", "seed", "n", "stream_options", "reasoning_effort", "user"]),
        {"verbosity": "low", "reasoning_effort": "none", "store": True, "unheard_of": {"a": [1]}},
        {"reasoning_effort": {"odd": 1}, "modalities": ["text"]},
        {"temperature": 1, "top_p": 0, "top_k": -1, "seed": -1, "stop": "", "repeat_penalty": 1},
        {"messages": [ASK[0] | {"content": [{"type": "text", "text": ASK[0]["content"], "cache_control": {}}]}]},
        {"messages": [ASK[0] | {"tool_calls": None, "name": None}], "tools": TOOLS, "tool_choice": "none"},
    ],
)
def test_habits_and_hints_change_nothing(server, habit):
    assert text(server, **habit) == text(server)


def test_llama_servers_spellings_mean_what_they_do_there(server):
    assert text(server, repeat_penalty=9) == text(server, repetition_penalty=9) != text(server)
    reply = server.whole(prompt="1, 2, 3,", max_tokens=-1, stop=" 14")
    assert reply["usage"]["completion_tokens"] > 16
    assert len({text(server, seed=-1, temperature=2) for _ in range(3)}) > 1


def test_so_do_its_constraints(server):
    assert text(server, grammar='root ::= "yes"') == "yes"
    assert text(server, json_schema={"const": 7}) == "7"


def test_replayed_thinking_is_not_taken_for_content(server):
    def turns(assistant):
        return server.whole("/tokenize", messages=[*ASK, {"role": "assistant"} | assistant, *ASK])["tokens"]

    assert turns({"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Dry."}]}) == turns(
        {"content": "Dry."}
    )
    thought = {"summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    response = server.whole(
        "/responses", input=[*ASK, thought, {"role": "assistant", "content": "Dry."}, *ASK], max_output_tokens=1
    )
    assert response["usage"]["input_tokens"] == len(turns({"content": "Dry."}))


def test_hints_fail_no_request_in_the_other_apis(server):
    hints = {"include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}, "reasoning": {"effort": "none"}}
    response = server.whole("/responses", input=ASK, max_output_tokens=6, store=True, tools=[], **hints)
    hints = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "metadata": {"user_id": "u"}, "system": []}
    message = server.whole("/messages", messages=ASK, max_tokens=6, output_config={"effort": "max"}, **hints)
    assert (
        response["output"][0]["content"][0]["text"]
        == message["content"][0]["text"]
        == text(server, "/chat/completions")
    )


def test_a_body_needs_no_content_type_and_may_have_a_byte_order_mark(server):
    body = json.dumps({"messages": ASK, "max_tokens": 1}).encode("utf-8-sig")
    assert server.http.post("/v1/messages", content=body).json()["usage"]["output_tokens"] == 1


def test_anthropic_clients_get_errors_in_their_own_shape(server):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        server.anthropic.messages.create(model="any", max_tokens=1, messages=[{"role": "user", "content": " a" * 9000}])
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert refusal.value.body["error"]["message"].startswith("prompt is too long: ")


def test_tokenize_and_detokenize_speak_both_dialects(server):
    reply = server.whole("/tokenize", prompt="Hello world")
    assert reply == {"tokens": [19556, 905], "count": 2, "max_model_len": 8192}
    assert server.whole("/tokenize", content="Hello world")["tokens"] == reply["tokens"]
    assert server.whole("/detokenize", tokens=[19556, 905, 2]) == dict.fromkeys(
        ["prompt", "content"], "Hello world<|im_end|>"
    )
    assert [server.post("/tokenize").status_code, server.post("/detokenize", tokens=[10**6]).status_code] == [400, 400]


def test_a_model_is_found_by_an_id_with_a_slash_and_has_its_context(server):
    (listed,) = server.openai.models.list()
    assert server.openai.models.retrieve(SMOL) == listed
    assert server.http.get(f"/models/{SMOL}").json()["max_model_len"] == listed.max_model_len == 8192


def test_the_openapi_document_has_every_field_and_examples_that_work(server):
    assert "/openapi.json" in server.http.get("/docs").text
    document = server.http.get("/openapi.json").json()
    assert {"tools", "speculation", "top_k"} <= document["components"]["schemas"]["ChatBody"]["properties"].keys()
    posts = {path: item["post"] for path, item in document["paths"].items() if "post" in item}
    assert len(posts) == 11
    for path, operation in posts.items():
        example = operation["requestBody"]["content"]["application/json"]["example"]
        assert server.post(path, **example, stop=" ").status_code == 200
