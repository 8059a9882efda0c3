"""The ways in which models write tool calls."""

from freetoken.tokenizer.formats.format import Format
from freetoken.tokenizer.formats.hermes import Hermes
from freetoken.tokenizer.formats.llama import Llama
from freetoken.tokenizer.formats.mistral import MistralArgs, MistralList
from freetoken.tokenizer.formats.qwen_xml import QwenXml

FORMATS: list[Format] = [Hermes(), QwenXml(), MistralArgs(), MistralList(), Llama()]
