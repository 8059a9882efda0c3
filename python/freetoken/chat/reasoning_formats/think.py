"""Qwen3, DeepSeek-R1, SmolLM3 and many others."""

from freetoken.chat.reasoning_formats.base import ReasoningFormat

FORMAT = ReasoningFormat("<think>", "</think>")
