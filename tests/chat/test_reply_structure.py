"""The grammar of a reply, walked at random: whatever it allows must parse, and as what was asked for."""

import json
import random
from functools import cache

import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Tokenizer

from freetoken.chat.reasoning import THINKING
from freetoken.chat.reply_structure import Outline
from freetoken.chat.tool_calls import Calling
from freetoken.chat.tool_formats import FORMATS
from freetoken.grammar.matchers import Matchers, new_matcher
from freetoken.grammar.trial import TrialCompiler
from freetoken.message import Constraint, DetokenizeMsg, Tool
from freetoken.protocol.blocks import Blocks
from freetoken.tokenizer.detokenize import DetokenizeManager, Reply
from tests.support.templates import TEMPLATES, with_template

THINK, EOS = THINKING["think"], 256
PARAMETERS = {
    "properties": {"unit": {"$ref": "#/$defs/Unit"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["unit"],
    "$defs": {"Unit": {"enum": ["C", "F"]}},
}
TOOLS = (Tool("get", parameters=json.dumps(PARAMETERS)), Tool("get_time"))
ANSWER = Constraint("json", json.dumps({"enum": [{"sky": "blue"}, {"sky": "grey"}]}), "response_format")
each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda each: type(each).__name__)


class Speaker:
    def __init__(self, folder, markers):
        vocab = {piece: index for index, piece in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
        self.tokenizer = with_template(GPT2Tokenizer(vocab=vocab, merges=[]), None, markers)
        self.tokenizer.save_pretrained(folder)
        self.matchers = Matchers(folder / "tokenizer.json", len(self.tokenizer), [EOS])
        added_tokens = self.tokenizer.get_added_vocab()
        self.compile = cache(TrialCompiler(folder / "tokenizer.json", len(self.tokenizer), [EOS], added_tokens).compile)
        self.random = random.Random(0)

    def matcher(self, outline):
        return new_matcher(self.matchers.load(), self.compile(outline))

    def allows(self, outline, text):
        ids = [*self.tokenizer.encode(text), EOS]
        return self.matcher(outline).validate_tokens(ids) == len(ids)

    def speak(self, outline, start=""):
        matcher, ids = self.matcher(outline), self.tokenizer.encode(start)
        assert matcher.consume_tokens(ids)
        while EOS not in ids:
            ids.append(int(self.random.choice(np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0])))
            assert matcher.consume_token(ids[-1])
        manager = DetokenizeManager(self.tokenizer)
        manager.open(0, Reply(manager.vocabulary, outline=outline))
        return Blocks.of(manager.advance(DetokenizeMsg(0, ids, True, "stop")).parts)


@pytest.fixture(scope="module", params=[None, "added", "special"])
def speaker(request, tmp_path_factory):
    return Speaker(tmp_path_factory.mktemp("tokenizer"), request.param)


def assert_fits(call):
    arguments = json.loads(call.text)
    if call.name == "get":
        assert arguments.pop("unit") in ("C", "F")
        assert arguments.pop("days", 1) in range(1, 10)
    assert (call.kind, arguments) == ("call", {})


@each_format
@pytest.mark.parametrize("parallel", [False, True])
def test_a_required_call_is_made_and_fits_its_schema(speaker, format, parallel):
    replies = [speaker.speak(Outline(None, Calling(format, TOOLS, parallel, True, True))) for _ in range(20)]
    for call in (call for reply in replies for call in reply):
        assert_fits(call)
    assert {reply[0].name for reply in replies} == {"get", "get_time"}
    assert (max(map(len, replies)) > 1) == parallel


@each_format
def test_after_thinking_comes_a_call_or_the_schema(speaker, format):
    outline = Outline(THINK._replace(opened=True), Calling(format, TOOLS, False, False, True), ANSWER)
    replies = [speaker.speak(outline, "Hm </th {\n</think>") for _ in range(30)]
    for thought, outcome in replies:
        assert (thought.kind, thought.text) == ("reasoning", "Hm </th {")
        assert json.loads(outcome.text)["sky"] if outcome.kind == "text" else assert_fits(outcome) is None
    assert {outcome.kind for _, outcome in replies} == {"text", "call"}


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint("regex", "y[e]s", ""),
        Constraint("choice", '["yes"]', ""),
        Constraint("grammar", 'root ::= "yes"', ""),
    ],
)
def test_a_grammar_starts_after_the_thinking_or_at_once_if_there_is_none(speaker, constraint):
    maybe, opened = (Outline(THINK._replace(opened=opened), None, constraint) for opened in (False, True))
    assert speaker.allows(maybe, "yes")
    assert speaker.allows(maybe, "<think>\nno?\n</think>\n\nyes")
    assert speaker.allows(opened, "</think>yes")
    for text in ("yes", "no</think>no", "a</think>b</think>yes"):
        assert not speaker.allows(opened, text)
    assert not speaker.allows(maybe, "no")


def test_a_strict_tool_leaves_text_free_but_not_a_call(speaker):
    outline, call = (
        Outline(THINK, Calling(FORMATS[0], TOOLS, enforced=True)),
        '<tool_call>\n{"name": "get", "arguments": %s}\n</tool_call>',
    )
    for start in ("", "<think>Hm.</think>\n\n"):
        assert speaker.allows(outline, start + "It is 1 < 2.")
        assert speaker.allows(outline, start + "Let me see.\n" + call % '{"unit": "C"}')
        assert speaker.allows(outline, start + call % '{"unit": "C"}')
        assert not speaker.allows(outline, start + "Let me see.\n" + call % '{"unit": "K"}')


def test_a_string_in_xml_is_any_text(speaker):
    tool = Tool("f", parameters=json.dumps({"properties": {"s": {"type": "string"}}, "required": ["s"]}))
    outline = Outline(None, Calling(FORMATS[1], (tool,), False, True, True))
    (call,) = speaker.speak(outline, '<tool_call>\n<function=f>\n<parameter=s>\n<b>\n"x"\n</parameter>')
    assert json.loads(call.text) == {"s": '<b>\n"x"'}


UNIT = {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}]}
DAYS = {"type": "array", "items": {"type": "integer"}}
LOOKAHEAD = {"type": "string", "pattern": "^(?!x).*$"}


@pytest.mark.parametrize("name", ["Hermes", "QwenXml"])
@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        ({"properties": {"a": UNIT}}, {"a": None}, {"a": "K"}),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": UNIT}, "required": ["a"]}}}, {"a": "C"}, {}),
        ({"properties": {"a": DAYS, "b": {"$ref": "#/properties/a"}}}, {"b": [1]}, {"b": ["x"]}),
        ({"type": "object", "properties": {"a": {"$ref": "#"}, "b": DAYS}}, {"a": {"b": [1]}}, {"a": {"b": 1}}),
        ({"properties": {"a": DAYS}, "additionalProperties": True, "required": ["a"]}, {"a": [], "z": "x"}, {"z": "x"}),
        (
            {"properties": {"pattern": LOOKAHEAD, "n": {"type": "number", "maximum": 1.7e308}}},
            {"pattern": "x"},
            {"n": "x"},
        ),
        ({"properties": {"a": DAYS}, "required": None}, {"a": [1]}, {"b": 1}),
    ],
)
def test_schemas_as_libraries_write_them_are_enforced_as_far_as_they_can_be(speaker, name, parameters, good, bad):
    format = next(each for each in FORMATS if type(each).__name__ == name)
    outline = Outline(None, Calling(format, (Tool("f", parameters=json.dumps(parameters)),), False, True, True))

    def written(arguments):
        messages = [{"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
        text = speaker.tokenizer.apply_chat_template(messages, chat_template=TEMPLATES[name], tokenize=False)
        return text[text.index("<tool_call>") :].removesuffix("<|im_end|>")

    assert json.loads(speaker.speak(outline, written(good))[0].text) == good
    assert not speaker.allows(outline, written(bad))
