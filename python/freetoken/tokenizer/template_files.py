"""Reading the chat templates that a transformers tokenizer does not find by itself."""

from pathlib import Path
from typing import TypeAlias

import msgspec

from freetoken.errors import StartupError
from freetoken.runtime.files import read_json, read_text

Template: TypeAlias = str | dict[str, str]  # Jinja source, or several by name, such as "default" and "tool_use"

# A multimodal checkpoint may keep its template with its processor. transformers' processors look in these files in this
# order, and only then in chat_template.jinja.
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _JsonFile(msgspec.Struct):
    chat_template: str | dict[str, str] | list[_NamedTemplate] | None = None


def find_processor_template(folder: Path) -> Template | None:
    for name in _PROCESSOR_FILES:
        path = folder / name
        template = _read_json_template(path) if path.is_file() else None
        if template:
            return template
    return None


def read_template_file(path: Path) -> Template:
    """Read a Jinja file, or a JSON file with a `chat_template` key, such as tokenizer_config.json."""
    text = read_text(path)
    if path.suffix.lower() != ".json" and not _is_json_template(text):
        return text
    template = _read_json_template(path)
    if not template:
        raise StartupError(f"{path} has no chat_template")
    return template


def _is_json_template(text: str) -> bool:
    """The name may not tell: a file in the hub's cache is a link to one without a suffix."""
    try:
        return "chat_template" in msgspec.json.decode(text, type=dict)
    except msgspec.DecodeError:
        return False


def _read_json_template(path: Path) -> Template | None:
    template = read_json(path, _JsonFile).chat_template
    if isinstance(template, list):
        return {entry.name: entry.template for entry in template}
    return template
