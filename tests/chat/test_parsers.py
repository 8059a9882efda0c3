"""Thinking and tool calls, from text and from tokens."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freetoken.chat.reasoning import THINKING
from freetoken.chat.reply_structure import Outline
from freetoken.chat.tool_calls import Calling
from freetoken.chat.tool_formats import FORMATS
from freetoken.message import DetokenizeMsg, Tool
from freetoken.protocol.blocks import Blocks
from freetoken.tokenizer.detokenize import DetokenizeManager, Reply
from freetoken.tokenizer.output_parser import Splitter, joined
from tests.support.templates import with_template

BY_NAME = {type(each).__name__: each for each in FORMATS}
THINK = THINKING["think"]
PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/Text"}, {"type": "null"}]},
}
TOOLS = (Tool("f", parameters=json.dumps({"properties": PROPERTIES, "$defs": {"Text": {"type": "string"}}})), Tool("g"))
F, G = ("f", {"s": 'a "}" 世\n</', "n": 1}), ("g", {})
F_JSON = json.dumps(F[1], ensure_ascii=False)
XML = "<tool_call>\n<function=f>\n{}</function>\n</tool_call>".format
TWO_CALLS = {
    "Hermes": f'<tool_call>\n{{"name": "f", "arguments": {F_JSON}}}\n</tool_call>'
    + '\n<tool_call>{"name":"g"}</tool_call>',
    "QwenXml": XML(f"<parameter=s>\n{F[1]['s']}\n</parameter>\n<parameter=n>\n1\n</parameter>\n")
    + "\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    "Llama": f'{{"name": "f", "parameters": {F_JSON}}}; {{"type": "function", "name": "g", "parameters": {{}}}}',
    "MistralList": f'[TOOL_CALLS] [{{"name": "f", "arguments": {F_JSON}}}, '
    + '{"name": "g", "arguments": {}, "id": "a"}]',
    "MistralArgs": f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{F_JSON}[TOOL_CALLS]g[ARGS]{{}}",
}
each_format = pytest.mark.parametrize("name", BY_NAME)


def split(pieces, name=None, thinking=None, stop=(), **options):
    splitter, parts = Splitter(stop, thinking, name and Calling(BY_NAME[name], TOOLS, **options)), []
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        parts += [] if splitter.ended else splitter.feed(piece, last, armed=True)
    return joined(parts)


def blocks(parts):
    return [(b.name, json.loads(b.text)) if b.kind == "call" else (b.kind, b.text) for b in Blocks.of(parts)]


def read(text, *args, **options):
    whole = blocks(split([text], *args, **options))
    assert blocks(split(text, *args, **options)) == whole
    return whole


def test_every_format_is_tested():
    assert TWO_CALLS.keys() == BY_NAME.keys()


@each_format
@pytest.mark.parametrize("enforced", [False, True])
def test_parallel_calls_are_read(name, enforced):
    assert read(TWO_CALLS[name], name, enforced=enforced) == [F, G]
    assert read(TWO_CALLS[name], name, enforced=enforced, parallel=False) == [F]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("Hermes", 'Well.\n<tool_call>{"name": "g"}</tool_call>\nDone. ', [("text", "Well."), G, ("text", "Done. ")]),
        ("Hermes", '<tool_call>{"arguments": {"n": 1}, "name": "f"}', [("f", {"n": 1})]),
        ("Hermes", r'<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call>', [("f", {"n": 1})]),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"s": "</tool_call>\n"}}', [("f", {"s": "</tool_call>\n"})]),
        ("Hermes", '<tool_call>no<tool_call>{"name": "g"}</tool_call>', [("text", "<tool_call>no"), G]),
        ("QwenXml", XML("<parameter=s>\n12\n\n</parameter>"), [("f", {"s": "12\n"})]),
        ("QwenXml", XML("<parameter=b>\nTrue\n</parameter><parameter=n>x</parameter>"), [("f", {"b": True, "n": "x"})]),
        ("QwenXml", XML("<parameter=maybe>\n12\n</parameter>"), [("f", {"maybe": "12"})]),
        (
            "QwenXml",
            XML("<parameter=maybe>None</parameter><parameter=x>[1]</parameter>"),
            [("f", {"maybe": None, "x": [1]})],
        ),
    ],
)
def test_what_models_really_write_is_understood(name, text, expected):
    assert read(text, name) == expected


@pytest.mark.parametrize("enforced", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Hermes", 'So: \n<tool_call>\n{"name": "f", "arguments": {"n": 1,}}\n</tool_call>\n'),
        ("Hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {}}}</tool_call>'),
        ("Hermes", "a < b, <tool_"),
        ("QwenXml", XML("<parameter=s>\nnever closed")),
        ("Llama", ' {"name": "Ada", "age": 36}'),
        ("Llama", 'Like this: {"name": "g", "parameters": {}}'),
        ("MistralList", '[TOOL_CALLS]{"name": "g"}'),
        ("MistralArgs", "[TOOL_CALLS]g{}"),
    ],
)
def test_a_call_that_does_not_parse_is_text(name, text, enforced):
    assert "".join(each for _, each in read(text, name, enforced=enforced)) == text


@each_format
def test_a_call_that_is_cut_short_is_text(name):
    for end in range(1, TWO_CALLS[name].index("世") + 8):
        assert read(TWO_CALLS[name][:end], name) == [("text", TWO_CALLS[name][:end])]


@each_format
def test_arguments_stream_when_a_grammar_vouches_for_them_or_they_are_long(name):
    def sent_early(text, **options):
        splitter = Splitter(calling=Calling(BY_NAME[name], TOOLS, **options))
        return joined(part for char in text[: text.index("世")] for part in splitter.feed(char, False, True))

    assert sent_early(TWO_CALLS[name]) == []
    for parts in (
        sent_early(TWO_CALLS[name], enforced=True),
        sent_early(TWO_CALLS[name].replace("世", "x" * 300 + "世")),
    ):
        assert [part.kind for part in parts] == ["call", "arguments"]
        assert parts[1].text.startswith(r'{"s": "a \"}\" ')


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\nHm.\n\nSo.\n</think>\n\n  Yes.", False, [("reasoning", "Hm.\n\nSo."), ("text", "  Yes.")]),
        ("Hm.</think>Yes </think>", True, [("reasoning", "Hm."), ("text", "Yes </think>")]),
        ("<think>Hm.</think>Yes.", True, [("reasoning", "Hm."), ("text", "Yes.")]),
        ("\n<think>\n\n</think>\n\nYes.", False, [("text", "Yes.")]),
        ("<think>Hm </thi", False, [("reasoning", "Hm </thi")]),
        (" No <think>", False, [("text", " No <think>")]),
        ("<thi", False, [("text", "<thi")]),
    ],
)
def test_thinking_is_told_from_the_answer(text, opened, expected):
    assert read(text, thinking=THINK._replace(opened=opened)) == expected


def test_stop_strings_and_calls_count_only_in_the_answer():
    thought = 'STOP <tool_call>{"name": "g"}</tool_call>'
    expected = [("reasoning", thought), ("text", "Yes ")]
    assert read(f"<think>{thought}</think>Yes STOP no", "Hermes", THINK, stop=["STOP"]) == expected


FRAGMENTS = st.sampled_from(
    [
        *("<think>", "</think>", "\n", " ", "Hm", "🙂", "<", "{", "}", '"', "\\", ",", ":", "[", "]", "x" * 270, "END"),
        *TWO_CALLS.values(),
        *(text[:cut] for text in TWO_CALLS.values() for cut in (12, 45)),
        *(text[45:] for text in TWO_CALLS.values()),
    ]
)


@pytest.fixture(scope="module", params=[None, "added", "special"])
def marked(request, byte_level):
    tokenizer = with_template(byte_level, None, request.param)
    return tokenizer, DetokenizeManager(tokenizer)


def reply(manager, steps, outline, stop=()):
    manager.open(0, Reply(manager.vocabulary, stop=stop, outline=outline))
    msgs = [DetokenizeMsg(0, ids, False) for ids in steps] + [DetokenizeMsg(0, [0], True, "stop")]
    outs = [out for msg in msgs if (out := manager.advance(msg))]
    usage = outs[-1].usage
    parts = joined(part for out in outs for part in out.parts)
    return parts, outs[-1].finish_reason, usage.completion_tokens, usage.reasoning_tokens


@settings(max_examples=300)
@given(
    st.lists(FRAGMENTS, max_size=8),
    st.sampled_from(FORMATS),
    st.lists(st.booleans(), min_size=3, max_size=3),
    st.data(),
)
def test_reasoning_content_calls_and_counts_do_not_depend_on_the_steps(marked, fragments, format, flags, data):
    (tokenizer, manager), (opened, parallel, enforced) = marked, flags
    outline = Outline(THINK._replace(opened=opened), Calling(format, TOOLS, parallel, enforced=enforced))
    ids = tokenizer.encode("".join(fragments))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(ids)), max_size=6)))
    steps = [ids[start:end] for start, end in zip([0, *cuts], [*cuts, len(ids)], strict=True)]
    assert reply(manager, steps, outline, ["END"]) == reply(manager, [[token] for token in ids], outline, ["END"])


@each_format
def test_the_end_marker_is_found_anywhere_in_a_step_and_counted(marked, name):
    tokenizer, manager = marked
    thought, answer = tokenizer.encode("<think>Hm, 🙂.</think>"), tokenizer.encode("\n\n" + TWO_CALLS[name])
    ids = thought + answer
    for cut in range(len(thought) + 3):
        parts, reason, total, reasoning = reply(
            manager, [ids[:cut], ids[cut:]], Outline(THINK, Calling(BY_NAME[name], TOOLS))
        )
        assert blocks(parts) == [("reasoning", "Hm, 🙂."), F, G]
        assert (reason, total, reasoning) == ("tool_calls", len(ids) + 1, len(thought))


@settings(max_examples=1000)
@given(
    st.lists(FRAGMENTS | st.text(max_size=3), max_size=10).map("".join), st.sampled_from(list(BY_NAME)), st.booleans()
)
def test_no_text_crashes_a_parser_or_is_lost_or_reads_otherwise_in_pieces(text, name, enforced):
    found = read(text, name, enforced=enforced)
    if all(kind == "text" for kind, _ in found):
        assert "".join(each for _, each in found) == text
