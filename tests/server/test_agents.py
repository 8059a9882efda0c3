"""Reasoning and tool calls through the official clients, from a model that recites and drafts for itself."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel, TypeAdapter

from tests.support.scripted import save_reciter
from tests.support.server import Server
from tests.support.templates import HERMES_CALL, template

SCRIPTS = {
    "1": [
        *("<thi", "nk>\nTwo ", "cities.\n</th", "ink>\n\nLet me", " look.\n<tool", '_call>\n{"name": "wea'),
        *('ther", "arguments": {"city', '": "Oslo"}}\n</tool_call>', '\n<tool_call>\n{"name": "weather", "argu'),
        *('ments": {"city": "Lima', '"}}\n</tool_call>'),
    ],
    "2": ["<think>", "Compare", ".</think>", "Go to", " Lima", ". Now."],
    "3": ['<tool_call>{"name": "weather", ', '"arguments": {"city": "' + "x" * 300, '" oops}}</tool_call>'],
}
# The prompt's last character picks the script, and the second is only for a history that came through whole.
CUE = (
    "{% if script %}{{ script }}{% elif messages[-1].role != 'tool' %}1"
    "{% elif messages[-3].tool_calls[1].function.arguments.city == 'Lima' and messages[-3].content == 'Let me look.'"
    " and messages[-3].reasoning_content == 'Two cities.' and messages[-1].content == 'Sun' %}2{% endif %}"
    "{# </think> #}"
)
ASK = [{"role": "user", "content": "Oslo or Lima?"}]
SKY = {"Oslo": "Rain", "Lima": "Sun"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The sky over a city.", "parameters": SCHEMA}
DRAFTS = {"speculation": 3}
each_way = pytest.mark.parametrize("stream", [False, True])


class Verdict(BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = save_reciter(tmp_path_factory.mktemp("reciter"), SCRIPTS, template(HERMES_CALL, opening=CUE))
    with Server(folder, folder, "--drafter", "self") as server:
        yield server.wait_until_ready()
    assert "hermes tool calls, reasoning in <think>" in server.log
    assert "Traceback" not in server.log


def chat(server, stream, messages=ASK, extra=None, **fields):
    fields |= {"model": "any", "messages": messages, "extra_body": DRAFTS | (extra or {})}
    if not stream:
        return server.openai.chat.completions.create(**fields)
    with server.openai.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
        return events.get_final_completion()


@each_way
def test_a_round_trip_in_chat_completions(reciter, stream):
    tools = [{"type": "function", "function": FUNCTION}]
    first = chat(reciter, stream, tools=tools)
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two cities.", "Let me look.")
    assert first.choices[0].finish_reason == "tool_calls"
    assert (first.usage.completion_tokens, first.usage.completion_tokens_details.reasoning_tokens) == (12, 4)
    assert stream or first.timings["draft_n_accepted"] >= 6
    assert len({call.id for call in message.tool_calls}) == 2

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": SKY[json.loads(call.function.arguments)["city"]]}
        for call in message.tool_calls
    ]
    (choice,) = chat(reciter, stream, [*ASK, message.model_dump(), *results], tools=tools).choices
    assert (choice.message.content, choice.finish_reason, choice.message.tool_calls) == (
        "Go to Lima. Now.",
        "stop",
        None,
    )


@each_way
def test_a_round_trip_in_responses(reciter, stream):
    def respond(items):
        fields = {"model": "any", "input": items, "tools": [{"type": "function"} | FUNCTION], "extra_body": DRAFTS}
        if not stream:
            return reciter.openai.responses.create(**fields)
        with reciter.openai.responses.stream(**fields) as events:
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert text == events.get_final_response().output_text
            return events.get_final_response()

    first = respond(ASK)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Two cities.", "Let me look.", "completed")
    assert (first.usage.output_tokens, first.usage.output_tokens_details.reasoning_tokens) == (12, 4)
    results = [{"call_id": call.call_id, "output": SKY[json.loads(call.arguments)["city"]]} for call in calls]
    assert respond([*ASK, *first.output, *results]).output_text == "Go to Lima. Now."


def message(server, stream, messages=ASK, extra=None, **fields):
    fields |= {"model": "any", "max_tokens": 99, "messages": messages, "extra_body": DRAFTS | (extra or {})}
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


@each_way
def test_a_round_trip_in_messages(reciter, stream):
    fields = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "system": [{"type": "text", "text": "Be brief."}]}
    first = message(reciter, stream, **fields)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
    counted = reciter.anthropic.messages.count_tokens(model="any", messages=ASK, **fields).input_tokens
    assert (first.usage.input_tokens + first.usage.cache_read_input_tokens, first.usage.output_tokens) == (counted, 12)

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": SKY[call.input["city"]]} for call in calls]
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = message(reciter, stream, history, stop_sequences=[" Now"], **fields)
    assert (second.content[1].text, second.stop_reason, second.stop_sequence) == (
        "Go to Lima.",
        "stop_sequence",
        " Now",
    )


@pytest.mark.parametrize(
    ("path", "fields", "event_type"),
    [
        ("/v1/chat/completions", {"tools": [{"function": FUNCTION}]}, openai.types.chat.ChatCompletionChunk),
        ("/v1/responses", {"tools": [FUNCTION], "input": ASK}, openai.types.responses.ResponseStreamEvent),
        ("/v1/messages", {"tools": [FUNCTION]}, anthropic.types.RawMessageStreamEvent),
    ],
)
def test_every_event_fits_the_clients_own_types(reciter, path, fields, event_type):
    lines = reciter.post(path, messages=ASK, stream=True, **fields).text.splitlines()
    events = [TypeAdapter(event_type).validate_json(line[6:]) for line in lines if line.startswith("data: {")]
    assert len(events) > 3
    names = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    assert names == [event.type for event in events if hasattr(event, "type")]


@each_way
def test_without_parallel_calls_the_first_ends_the_reply(reciter, stream):
    reply = chat(reciter, stream, tools=[{"type": "function", "function": FUNCTION}], parallel_tool_calls=False)
    assert [call.function.arguments for call in reply.choices[0].message.tool_calls] == ['{"city": "Oslo"}']
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("tool_calls", 8)


@each_way
def test_a_call_that_breaks_after_it_began_to_stream_comes_back_as_text(reciter, stream):
    fields = {"tools": [{"type": "function", "function": FUNCTION}], "extra": {"chat_template_kwargs": {"script": 3}}}
    (choice,) = chat(reciter, stream, **fields).choices
    assert (choice.message.content, choice.finish_reason) == ("".join(SCRIPTS["3"]), "stop")
    assert bool(choice.message.tool_calls) == stream


def test_parse_gets_its_schema_after_the_thinking_in_every_api(reciter):
    fields = {"model": "any", "extra_body": DRAFTS | {"chat_template_kwargs": {"script": 2}}}
    reply = reciter.openai.chat.completions.parse(messages=ASK, response_format=Verdict, **fields)
    assert reply.timings["draft_n_accepted"]
    assert reply.choices[0].message.reasoning_content == "Compare."
    response = reciter.openai.responses.parse(input="Oslo or Lima?", text_format=Verdict, **fields)
    parsed = reciter.anthropic.messages.parse(messages=ASK, output_format=Verdict, max_tokens=99, **fields)
    assert parsed.content[0].thinking == "Compare."
    for verdict in (reply.choices[0].message.parsed, response.output_parsed, parsed.parsed_output):
        assert isinstance(verdict, Verdict)


def test_a_reply_that_ends_while_thinking_says_so(reciter):
    reply = chat(reciter, False, max_tokens=2)
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("Two ", "")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2
    assert reciter.openai.responses.create(model="any", input="Hi", max_output_tokens=2).status == "incomplete"
    assert reciter.whole("/v1/messages", messages=ASK, max_tokens=2)["stop_reason"] == "max_tokens"
