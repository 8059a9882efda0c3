"""The ways in which models write tool calls."""

from freetoken.chat.tool_formats.base import Format
from freetoken.chat.tool_formats.hermes import Hermes
from freetoken.chat.tool_formats.llama3_json import Llama
from freetoken.chat.tool_formats.mistral import MistralArgs, MistralList
from freetoken.chat.tool_formats.qwen3_xml import QwenXml

FORMATS: list[Format] = [Hermes(), QwenXml(), MistralArgs(), MistralList(), Llama()]
