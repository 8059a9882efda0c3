"""The formats in which models write tool calls.

To add one:

1. Write `<name>.py` in this folder, with a subclass of `base.ToolCallFormat` and a list `FORMATS` that holds an
   instance of it. `hermes.py` is a short example.
2. Add `<name>` to `ToolCallsName` in `freetoken/settings.py`.

`--tool-call-parser <name>` then selects it, and `auto` tries it on the model's chat template.
"""

from importlib import import_module
from typing import get_args

from freetoken.chat.tool_formats.base import ToolCallFormat
from freetoken.settings import ToolCallsName

_ALIASES = {"qwen3_coder": "qwen3_xml", "openai": "gpt_oss"}  # vLLM's names


def formats_for(parser_name: str) -> list[ToolCallFormat]:
    """The formats that a value of --tool-call-parser stands for, in the order in which to try them."""
    if parser_name == "auto":
        names = [name for name in get_args(ToolCallsName) if name != "auto" and name not in _ALIASES]
    else:
        names = [_ALIASES.get(parser_name, parser_name)]
    formats: list[ToolCallFormat] = []
    for name in names:
        formats += import_module(f"{__name__}.{name}").FORMATS
    return formats
