"""Reasoning and tool calls through the official clients, from a scripted model with self-drafting."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel, TypeAdapter

from tests.support.scripted import save_scripted_model
from tests.support.server import Server, sse_events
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
# The prompt's last character selects the script. The template writes "2" only if the history reached it intact.
SELECT_SCRIPT = (
    "{% if script %}{{ script }}{% elif messages[-1].role != 'tool' %}1"
    "{% elif messages[-3].tool_calls[1].function.arguments.city == 'Lima' and messages[-3].content == 'Let me look.'"
    " and messages[-3].reasoning_content == 'Two cities.' and messages[-1].content == 'Sun' %}2{% endif %}"
    "{# </think> #}"
)
QUESTION = [{"role": "user", "content": "Oslo or Lima?"}]
WEATHER = {"Oslo": "Rain", "Lima": "Sun"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The sky over a city.", "parameters": SCHEMA}
SPECULATION = {"speculation": 3}
with_and_without_streaming = pytest.mark.parametrize("stream", [False, True])


class Answer(BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.fixture(scope="module")
def scripted_server(tmp_path_factory):
    folder = save_scripted_model(
        tmp_path_factory.mktemp("scripted_server"), SCRIPTS, template(HERMES_CALL, opening=SELECT_SCRIPT)
    )
    with Server(folder, folder, "--drafter", "self") as server:
        yield server.wait_until_ready()
    assert "hermes tool calls, reasoning in <think>" in server.log
    assert "Traceback" not in server.log


def create_chat(server, stream, messages=QUESTION, extra=None, **fields):
    fields |= {"model": "any", "messages": messages, "extra_body": SPECULATION | (extra or {})}
    if not stream:
        return server.openai.chat.completions.create(**fields)
    with server.openai.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
        return events.get_final_completion()


@with_and_without_streaming
def test_tool_call_round_trip_in_chat_completions(scripted_server, stream):
    tools = [{"type": "function", "function": FUNCTION}]
    first = create_chat(scripted_server, stream, tools=tools)
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two cities.", "Let me look.")
    assert first.choices[0].finish_reason == "tool_calls"
    assert (first.usage.completion_tokens, first.usage.completion_tokens_details.reasoning_tokens) == (12, 4)
    if not stream:  # the client drops a stream's timings
        assert first.timings["draft_n_accepted"] >= 6
    assert len({call.id for call in message.tool_calls}) == 2

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": WEATHER[json.loads(call.function.arguments)["city"]]}
        for call in message.tool_calls
    ]
    (choice,) = create_chat(scripted_server, stream, [*QUESTION, message.model_dump(), *results], tools=tools).choices
    assert (choice.message.content, choice.finish_reason, choice.message.tool_calls) == (
        "Go to Lima. Now.",
        "stop",
        None,
    )


@with_and_without_streaming
def test_tool_call_round_trip_in_responses(scripted_server, stream):
    def respond(items):
        fields = {"model": "any", "input": items, "tools": [{"type": "function"} | FUNCTION], "extra_body": SPECULATION}
        if not stream:
            return scripted_server.openai.responses.create(**fields)
        with scripted_server.openai.responses.stream(**fields) as events:
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert text == events.get_final_response().output_text
            return events.get_final_response()

    first = respond(QUESTION)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == ("Two cities.", "Let me look.", "completed")
    assert (first.usage.output_tokens, first.usage.output_tokens_details.reasoning_tokens) == (12, 4)
    results = [{"call_id": call.call_id, "output": WEATHER[json.loads(call.arguments)["city"]]} for call in calls]
    assert respond([*QUESTION, *first.output, *results]).output_text == "Go to Lima. Now."


def create_message(server, stream, messages=QUESTION, extra=None, **fields):
    fields |= {"model": "any", "max_tokens": 99, "messages": messages, "extra_body": SPECULATION | (extra or {})}
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


@with_and_without_streaming
def test_tool_call_round_trip_in_messages(scripted_server, stream):
    fields = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "system": [{"type": "text", "text": "Be brief."}]}
    first = create_message(scripted_server, stream, **fields)
    reasoning, text, *calls = first.content
    assert (reasoning.thinking, text.text, first.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
    counted = scripted_server.anthropic.messages.count_tokens(model="any", messages=QUESTION, **fields).input_tokens
    assert (first.usage.input_tokens + first.usage.cache_read_input_tokens, first.usage.output_tokens) == (counted, 12)

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER[call.input["city"]]} for call in calls
    ]
    history = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = create_message(scripted_server, stream, history, stop_sequences=[" Now"], **fields)
    assert (second.content[1].text, second.stop_reason, second.stop_sequence) == (
        "Go to Lima.",
        "stop_sequence",
        " Now",
    )


@pytest.mark.parametrize(
    ("path", "fields", "event_type"),
    [
        ("/v1/chat/completions", {"tools": [{"function": FUNCTION}]}, openai.types.chat.ChatCompletionChunk),
        ("/v1/responses", {"tools": [FUNCTION], "input": QUESTION}, openai.types.responses.ResponseStreamEvent),
        ("/v1/messages", {"tools": [FUNCTION]}, anthropic.types.RawMessageStreamEvent),
    ],
)
def test_stream_events_validate_against_the_sdk_types(scripted_server, path, fields, event_type):
    events = sse_events(scripted_server.post(path, messages=QUESTION, stream=True, **fields))
    assert len(events) > 3
    adapter = TypeAdapter(event_type)
    for event in events:
        if event.data != "[DONE]":
            parsed = adapter.validate_json(event.data)
            assert event.event == getattr(parsed, "type", "message")  # "message" is the name of an unnamed event


@with_and_without_streaming
def test_without_parallel_tool_calls_the_first_call_ends_the_reply(scripted_server, stream):
    reply = create_chat(
        scripted_server, stream, tools=[{"type": "function", "function": FUNCTION}], parallel_tool_calls=False
    )
    assert [call.function.arguments for call in reply.choices[0].message.tool_calls] == ['{"city": "Oslo"}']
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("tool_calls", 8)


@with_and_without_streaming
def test_a_call_that_fails_to_parse_mid_stream_is_returned_as_text(scripted_server, stream):
    fields = {"tools": [{"type": "function", "function": FUNCTION}], "extra": {"chat_template_kwargs": {"script": 3}}}
    (choice,) = create_chat(scripted_server, stream, **fields).choices
    assert (choice.message.content, choice.finish_reason) == ("".join(SCRIPTS["3"]), "stop")
    assert bool(choice.message.tool_calls) == stream


def test_structured_output_applies_after_the_reasoning_in_every_api(scripted_server):
    fields = {"model": "any", "extra_body": SPECULATION | {"chat_template_kwargs": {"script": 2}}}
    reply = scripted_server.openai.chat.completions.parse(messages=QUESTION, response_format=Answer, **fields)
    assert reply.timings["draft_n_accepted"]
    assert reply.choices[0].message.reasoning_content == "Compare."
    response = scripted_server.openai.responses.parse(input="Oslo or Lima?", text_format=Answer, **fields)
    parsed = scripted_server.anthropic.messages.parse(messages=QUESTION, output_format=Answer, max_tokens=99, **fields)
    assert parsed.content[0].thinking == "Compare."
    for answer in (reply.choices[0].message.parsed, response.output_parsed, parsed.parsed_output):
        assert isinstance(answer, Answer)


def test_a_reply_truncated_during_reasoning_is_reported_as_truncated(scripted_server):
    reply = create_chat(scripted_server, False, max_tokens=2)
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("Two ", "")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2
    assert scripted_server.openai.responses.create(model="any", input="Hi", max_output_tokens=2).status == "incomplete"
    assert scripted_server.post_json("/v1/messages", messages=QUESTION, max_tokens=2)["stop_reason"] == "max_tokens"
