"""Checking what `LLM` is given by the server's own rules, except that a name that means nothing is an error."""

import json
import os
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec

from freetoken.errors import RequestError
from freetoken.protocol.body import parse_body
from freetoken.protocol.openai import ChoicesAdapter
from freetoken.settings import EngineSettings

A = TypeVar("A", bound=ChoicesAdapter)

_SETTINGS = set(EngineSettings.__struct_fields__) - {"tokenizer_workers", "queue_timeout"}
_NOT_OPTIONS = {"prompt", "messages", "model", "stream", "stream_options", "speculation_trace"}


def engine_settings(given: Mapping[str, Any]) -> EngineSettings:
    _check_names(given, _SETTINGS)
    plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    try:
        settings = msgspec.convert(plain, EngineSettings)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("$.", "")) from None
    if problem := settings.problem():
        raise ValueError(": ".join(problem))
    return settings


def request_body(kind: type[A], prompt: Mapping[str, Any], options: Mapping[str, Any]) -> A:
    _check_names(options, kind.model_fields.keys() - _NOT_OPTIONS)
    try:
        raw = json.dumps(_plain({**prompt, **options}), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise RequestError("a text has a lone surrogate, which is no character") from None
    return parse_body(raw, kind)


def listed(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | bytes | Mapping):
        raise TypeError(f"{name}: expected a list, but got {items!r:.60}")
    return list(items.tolist() if hasattr(items, "tolist") else items)


def _check_names(given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            hint = "".join(f"; did you mean {match!r}?" for match in get_close_matches(name, known, 1))
            raise TypeError(f"unexpected keyword argument {name!r}{hint}")


def _plain(value: Any) -> Any:
    """In JSON's types, from any sequence and from NumPy's and torch's arrays and numbers."""
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, Collection) and not isinstance(value, bytes):
        return list(map(_plain, value))
    raise RequestError(f"a request cannot hold a value of type {type(value).__name__}")
