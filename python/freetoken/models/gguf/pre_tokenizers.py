"""The byte-level BPE tokenizers that we know, by the name in `tokenizer.ggml.pre`.

A GGUF file holds the tokens and merges, but only a name for the rules that cut a text into words before merging.
Other rules would give valid tokens that the model was not trained on, so a name that is missing here is refused.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each in turn cuts the pieces that the one before it left
    nfc: bool = False  # whether text is normalized first, where the file does not say
    ignore_merges: bool = False  # whether a word that is in the vocabulary is taken whole, as tiktoken does
    add_bos: bool = False  # whether a text starts with the BOS, where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ONE_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _cl100k(number: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, and its descendants'."""
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_WORD_PREFIX}[{letters}]+", number, punctuation, _WHITESPACE])


def _o200k(number: str, word_suffix: str = "") -> str:
    """GPT-4o's pattern, and its descendants': a capital after a small letter starts a new word."""
    words = [f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{word_suffix}", f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*{word_suffix}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITESPACE])


_LLAMA3 = PreTokenizer((_cl100k(_THREE_DIGITS),), ignore_merges=True, add_bos=True)
_QWEN2 = PreTokenizer((_cl100k(_ONE_DIGIT),), nfc=True)
_STARCODER = PreTokenizer((_ONE_DIGIT, _GPT2))
_TEKKEN = PreTokenizer((_o200k(_ONE_DIGIT),), ignore_merges=True, add_bos=True)

PRE_TOKENIZERS = {
    "dbrx": PreTokenizer((_cl100k(_THREE_DIGITS),)),  # Phi-4
    "deepseek-r1-qwen": _QWEN2,
    "gpt-2": PreTokenizer((_GPT2,)),
    "gpt-4o": PreTokenizer((_o200k(_THREE_DIGITS, f"{_CONTRACTION}?"),), ignore_merges=True),  # gpt-oss, Phi-4-mini
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "pixtral": _TEKKEN,
    "qwen2": _QWEN2,
    # llama.cpp's expected ids for this vocabulary keep combining marks, so it gets NFC only from a file that says so.
    "qwen35": PreTokenizer((_cl100k(_ONE_DIGIT, letters=r"\p{L}\p{M}"),)),
    "refact": _STARCODER,
    "smaug-bpe": _LLAMA3._replace(add_bos=False),  # SmolLM3
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "tekken": _TEKKEN,
}
