"""The formats in which models set their reasoning apart from their answer.

To add one, write `<name>.py` in this folder, whose `FORMAT` is a `base.ReasoningFormat`, and add `<name>` to
`ReasoningName` in `freetoken/settings.py`.
"""

from importlib import import_module
from typing import get_args

from freetoken.chat.reasoning_formats.base import ReasoningFormat
from freetoken.settings import ReasoningName

_ALIASES = {"qwen3": "think", "deepseek_r1": "think", "openai_gptoss": "gpt_oss"}  # vLLM's names

# By the value of --reasoning-parser, in the order in which "auto" tries them.
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    name: import_module(f"{__name__}.{_ALIASES.get(name, name)}").FORMAT
    for name in get_args(ReasoningName)
    if name not in ("auto", "none")
}
