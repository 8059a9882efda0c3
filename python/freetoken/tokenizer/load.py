"""A checkpoint's tokenizer."""

from typing import TYPE_CHECKING

from freetoken.errors import StartupError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(folder: str) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the kind depends on which file is missing or damaged
        raise StartupError(f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from error
    if not tokenizer.encode("a", add_special_tokens=False):  # without its files, a tokenizer may load as an empty one
        raise StartupError(f"the tokenizer in {folder} has no vocabulary: is tokenizer.json missing?")
    return tokenizer
