"""A message's content: a string, or parts that are all text."""

from typing import Annotated, Any

from pydantic import BeforeValidator

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else "text"
    if kind not in _TEXT_TYPES:
        raise ValueError(f"a part of type {kind!r} is not supported: only text is")
    if not isinstance(part, dict) or not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
        raise ValueError('a part must have the form {"type": "text", "text": "..."}')
    return text


def joined_text(separator: str) -> BeforeValidator:
    return BeforeValidator(
        lambda content: separator.join(map(_text_of, content)) if isinstance(content, list) else content,
        json_schema_input_type=str | list[dict[str, Any]],
    )


Content = Annotated[str, joined_text("\n")]
