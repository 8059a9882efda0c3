"""Reading the files that users hand us."""

import codecs
from pathlib import Path
from typing import TypeVar

import msgspec

from freetoken.errors import StartupError

T = TypeVar("T")


def decode_text(raw: bytes, name: object) -> str:
    """UTF-8, or UTF-16 with a byte-order mark as Windows saves it. Line ends become newlines."""
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartupError(f"cannot read {name}: byte {error.start} is not UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(path), type=shape)
    except msgspec.DecodeError as error:
        raise StartupError(f"cannot read {path}: {error}") from error
