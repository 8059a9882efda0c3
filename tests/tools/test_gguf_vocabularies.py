"""Tokenizers from the vocabularies that come with llama.cpp, and from a file that its converter wrote."""

import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from freetoken.grammar.matcher import GrammarTokenizer, new_matcher
from freetoken.models.generation import load_generation_config
from freetoken.models.gguf.file import open_gguf
from freetoken.models.tokenizer_json import read_tokenizer_json
from freetoken.tokenizer.detokenize import DetokenizeManager
from freetoken.tokenizer.load import load_tokenizer
from tests.support.gguf_files import assert_tokenizes_alike, load_original, stream, varied_texts

SEPARATOR = "\n__ggml_vocab_test__\n"
STOP_TOKENS = {
    "gemma-4": {"<eos>", "<turn|>", "<|tool_response>"},
    "gpt-2": {"<|endoftext|>"},
    "llama-bpe": {"<|end_of_text|>", "<|eot_id|>"},
    "llama-spm": {"</s>"},
    "phi-3": {"<|endoftext|>", "<|end|>"},
    "qwen2": {"<|endoftext|>", "<|im_end|>"},
    "qwen35": {"<|endoftext|>", "<|im_end|>"},
    "refact": {"<|endoftext|>"},
    "starcoder": {"<|endoftext|>"},
}


@pytest.fixture(scope="module")
def source():
    assert "LLAMA_CPP_SOURCE" in os.environ, "set LLAMA_CPP_SOURCE to the folder of llama.cpp's source"
    return Path(os.environ["LLAMA_CPP_SOURCE"])


@pytest.mark.parametrize("name", STOP_TOKENS)
def test_it_gives_the_ids_that_llama_cpp_expects(source, name):
    path = source / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    tokenizer = load_tokenizer(str(path))
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    manager = DetokenizeManager(tokenizer)
    assert [stream(manager, token_ids) for token_ids in expected] == texts

    stop_ids = sorted(load_generation_config(path, len(tokenizer)).eos_token_ids)
    assert set(tokenizer.convert_ids_to_tokens(stop_ids)) == STOP_TOKENS[name]

    grammar_tokenizer = GrammarTokenizer(lambda: read_tokenizer_json(path), len(tokenizer), stop_ids).load()
    matcher = new_matcher(grammar_tokenizer, 'start: "Hello  wörld\\n🙂" /[0-9]/')
    forced_ids = matcher.compute_ff_tokens()
    assert forced_ids and "Hello  wörld\n🙂".encode().startswith(
        b"".join(map(manager.vocabulary.token_bytes, forced_ids))
    )


def test_merges_made_from_scores_follow_sentencepieces_rule(source):
    path = source / "models" / "ggml-vocab-llama-spm.gguf"
    metadata = open_gguf(path).metadata
    scores = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"], strict=True))

    def join_best_neighbours(text):
        pieces = list(f" {text}".replace(" ", "▁"))
        while pairs := [(-scores[a + b], index) for index, (a, b) in enumerate(pairwise(pieces)) if a + b in scores]:
            _, index = min(pairs)
            pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
        for piece in pieces:
            yield from [piece] if piece in scores else [f"<0x{byte:02X}>" for byte in piece.encode()]

    tokenizer = load_tokenizer(str(path))
    for text in varied_texts(2000):
        assert tokenizer.tokenize(text) == list(join_best_neighbours(text)), text


def test_a_converted_tokenizer_equals_the_original(source, smol, byte_level, tmp_path):
    path = tmp_path / "smol.gguf"
    subprocess.run(
        [sys.executable, source / "convert_hf_to_gguf.py", smol, "--vocab-only", "--outfile", path], check=True
    )
    tokenizer = load_tokenizer(str(path))
    assert_tokenizes_alike(tokenizer, load_original(smol), varied_texts(2000, ["<|im_start|>", "<|im_end|>", "<|im_"]))
    assert tokenizer.chat_template == byte_level.chat_template
