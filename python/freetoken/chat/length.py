"""Refusing a text that is far too long without tokenizing it all, which takes 100 bytes for each character."""

from typing import TYPE_CHECKING

from freetoken.errors import RequestError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PIECE = 1 << 17  # characters
_CUT_COSTS = 64  # far more tokens than a cut can add


def too_long(tokens: int, most: int, field: str) -> RequestError:
    return RequestError(f"prompt is too long: {tokens} tokens > {most} maximum", field, "context_length_exceeded")


def check_length(tokenizer: "PreTrainedTokenizerBase", text: str, most: int, field: str) -> None:
    """Raises only if the text is sure to be too long. The count in the error is then an estimate."""
    count = 0
    for pieces, end in enumerate(range(PIECE, len(text), PIECE), start=1):
        count += len(tokenizer.encode(text[end - PIECE : end], add_special_tokens=False, verbose=False))
        if count - pieces * _CUT_COSTS > most:
            raise too_long(count * len(text) // end, most, field)
