"""Reading the prompt files that `freetoken bench` and `freetoken verify` take."""

import json
from pathlib import Path
from typing import NamedTuple

from freetoken.errors import StartupError
from freetoken.runtime.files import read_text

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")


class Prompt(NamedTuple):
    text: str
    task: str


def read_prompts(path: Path) -> list[Prompt]:
    """Read one prompt from each line that is not blank.

    In JSON Lines, a line is a string, or an object with `prompt` or Spec-Bench's `turns`. A prompt's task is its
    `category`, or else the file's name.
    """
    is_json_lines = path.suffix.lower() in _JSON_LINES_SUFFIXES
    prompts = []
    # splitlines() would also break at characters that a prompt may contain, such as U+2028.
    for line_number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        if is_json_lines:
            prompts.append(_parse_json_line(line, f"{path}, line {line_number}", default_task=path.stem))
        else:
            prompts.append(Prompt(line, task=path.stem))
    if not prompts:
        raise StartupError(f"{path} has no prompts")
    return prompts


def _parse_json_line(line: str, location: str, default_task: str) -> Prompt:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise StartupError(f"{location} is not one JSON value: {error}") from error
    match record:
        case str(text) if text:
            return Prompt(text, default_task)
        case {"prompt": str(text)} | {"turns": [str(text), *_]} if text:
            return Prompt(text, str(record.get("category") or default_task))
    raise StartupError(f'{location} has no prompt: give a string, {{"prompt": "..."}} or {{"turns": ["..."]}}')
