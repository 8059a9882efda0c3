"""The grammar of a reply, walked at random: whatever it allows must parse, and as what was asked for."""

import json
import random

import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Tokenizer

from freetoken.matchers import Matchers, new_matcher
from freetoken.message import Constraint, DetokenizeMsg, Tool
from freetoken.server.blocks import Blocks
from freetoken.tokenizer.calls import Calling
from freetoken.tokenizer.constraint import ConstraintChecker
from freetoken.tokenizer.detokenize import DetokenizeManager, Reply
from freetoken.tokenizer.formats import FORMATS
from freetoken.tokenizer.outline import Outline
from freetoken.tokenizer.reasoning import THINKING
from tests.support.templates import with_template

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
        self.checker = ConstraintChecker(self.matchers, self.tokenizer.get_added_vocab())
        self.random = random.Random(0)

    def matcher(self, outline):
        return new_matcher(self.matchers.load(), self.checker.grammar_for(outline))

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
