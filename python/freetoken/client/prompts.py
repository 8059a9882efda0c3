"""A file of prompts."""

import json
from pathlib import Path
from typing import NamedTuple

from freetoken.errors import StartupError
from freetoken.runtime.files import read_text


class Prompt(NamedTuple):
    text: str
    task: str


def read_prompts(path: Path) -> list[Prompt]:
    """One on each line. In a .jsonl file each is a string, or an object with `prompt` or Spec-Bench's `turns`.

    A prompt's task is its `category`, or else the file's name.
    """
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), start=1) if line.strip()]
    if not lines:
        raise StartupError(f"{path} has no prompts")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [Prompt(line, path.stem) for _, line in lines]
    return [_from_json(line, f"{path}, line {number}", path.stem) for number, line in lines]


def _from_json(line: str, place: str, task: str) -> Prompt:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise StartupError(f"{place} is not one JSON value: {error}") from error
    match record:
        case str(prompt) | {"prompt": str(prompt)} | {"turns": [str(prompt), *_]} if prompt:
            return Prompt(prompt, str(record.get("category") or task) if isinstance(record, dict) else task)
    raise StartupError(f'{place} has no prompt: give a string, {{"prompt": "..."}} or {{"turns": ["..."]}}')
