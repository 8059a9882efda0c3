"""Fixtures: a tokenizer of each kind."""

import pytest
from huggingface_hub import hf_hub_download
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer, GPT2Tokenizer, LlamaTokenizer, PreTrainedTokenizerFast


def single_byte_tokenizer():
    """A token for each byte, and then the EOS."""
    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    return GPT2Tokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])


@pytest.fixture(scope="session")
def byte_level(smol):
    return AutoTokenizer.from_pretrained(smol)


@pytest.fixture(scope="session")
def sentencepiece():
    path = hf_hub_download("google-t5/t5-small", "tokenizer.json")
    return PreTrainedTokenizerFast(tokenizer_file=path, eos_token="</s>")


@pytest.fixture(scope="session")
def byte_fallback():
    """Llama 2's kind, with few pieces, so that most characters are spelled in bytes."""
    merges = [("▁", "a"), ("▁", "▁"), ("a", "b"), ("▁a", "b"), ("▁", "世")]
    byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    merged_pieces = [left + right for left, right in merges]
    pieces = ["<unk>", "<s>", "</s>", *byte_pieces, *"▁abcé世\ufffd", *merged_pieces]
    return LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges)


@pytest.fixture(scope="session", params=["byte_level", "sentencepiece", "byte_fallback"])
def tokenizer(request):
    return request.getfixturevalue(request.param)
