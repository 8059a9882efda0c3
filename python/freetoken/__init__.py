"""An LLM server whose speculative decoding is fast, on by default, and never changes the answer."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from freetoken.offline.completion import Completion
    from freetoken.offline.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "Completion", "__version__"]

_HOMES = {"LLM": "freetoken.offline.llm", "Completion": "freetoken.offline.completion"}


def __getattr__(name: str) -> object:
    """These bring in torch, which most of the server's processes must do without."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
