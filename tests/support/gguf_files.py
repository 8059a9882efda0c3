"""Writes GGUF files from plain metadata, and compares tokenizers."""

import json
import random

import gguf
import numpy as np
from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel
from transformers import TokenizersBackend

from freetoken.message import DetokenizeMsg
from freetoken.tokenizer.detokenize import DetokenizeManager

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_FRAGMENTS = [
    *("the", " The", "CamelCase", "HTTPServer", "don't", " WE'LL", "'S", "_x", "naïve", "e\u0301", "Straße", "ǅ"),
    *("1", "23", "4567", " 1234567", "3.14", "٣٤", "½", "Ⅷ", "x²"),
    *(" ", "  ", "    ", " " * 19, "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\0"),
    *("!", "...", " (", ");\n", "//\n/", "<b>", "</", "=" * 9, "$"),
    *("世界", "こんにちは", "한국어", " Привет", "नमस्ते", "مرحبا", "🙂", "👩‍👩‍👧", "\ufffd"),
]


def varied_texts(count, extra_fragments=()):
    generator = random.Random(0)
    fragments = [*_FRAGMENTS, *extra_fragments]
    return ["".join(generator.choices(fragments, k=generator.randint(1, 12))) for _ in range(count)]


def load_original(folder):
    """Exactly what tokenizer.json says. `AutoTokenizer` would replace SmolLM2's pre-tokenizer with GPT-2's."""
    return TokenizersBackend(tokenizer_file=str(folder / "tokenizer.json"))


def stream(manager, token_ids):
    """The text that a client gets if the tokens arrive one at a time."""
    messages = [DetokenizeMsg(0, [token_id], False) for token_id in token_ids]
    return "".join(manager.detokenize([*messages, DetokenizeMsg(0, [], True, "length")]))


def assert_tokenizes_alike(ours, original, texts):
    assert ours.get_vocab() == original.get_vocab()
    manager = DetokenizeManager(ours)
    for text in texts:
        token_ids = original.encode(text)
        assert ours.encode(text) == token_ids, text
        assert ours.decode(token_ids) == original.decode(token_ids, clean_up_tokenization_spaces=False)
        plain_text = original.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert stream(manager, token_ids) == plain_text


def write_gguf(path, metadata=(), tensors=(), architecture="llama", **writer_options):
    """A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in dict(metadata).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in dict(tensors).items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokenizer_keys(**values):
    return {f"tokenizer.ggml.{name}": value for name, value in values.items()}


def byte_vocabulary(control=("<|im_start|>", "<|im_end|>"), user_defined=(), normal=(), **changes):
    """A token for each byte and for "ab", and then the given ones. The last control token is the EOS."""
    normal = [*sorted(ByteLevel.alphabet()), "ab", *normal]
    types = [1] * len(normal) + [4] * len(user_defined) + [3] * len(control)
    tokens = [*normal, *user_defined, *control]
    values = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": types, "merges": ["a b"]}
    return tokenizer_keys(**values | {"eos_token_id": len(tokens) - 1} | changes)


def converted_vocabulary(tokenizer, **values):
    """The tokens and merges of a transformers tokenizer, as a GGUF file lists them."""
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    types = [int(TokenType.NORMAL)] * len(tokens)
    for token_id, token in tokenizer.added_tokens_decoder.items():
        types[token_id] = int(TokenType.CONTROL if token.special else TokenType.USER_DEFINED)
    merges = [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return tokenizer_keys(**{"tokens": tokens, "token_type": types, "merges": merges} | ids | values)


def write_tiny_llama(path, metadata=(), **writer_options):
    """A random model of one layer that can chat. Its vocabulary is padded, and has a hole."""
    vocabulary = byte_vocabulary(normal=["[PAD257]"], eos_token_id=259)
    vocabulary["tokenizer.ggml.tokens"].append("[PAD260]")
    vocabulary["tokenizer.ggml.token_type"].append(int(TokenType.UNUSED))
    config = {
        "llama.block_count": 1,
        "llama.context_length": 256,
        "llama.embedding_length": 32,
        "llama.feed_forward_length": 32,
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.chat_template": CHATML,
    }
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{name}": (32, 32) for name in matrices}
    shapes |= {"blk.0.attn_norm": (32,), "blk.0.ffn_norm": (32,), "output_norm": (32,), "token_embd": (261, 32)}
    generator = np.random.default_rng(0)
    tensors = {f"{name}.weight": generator.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    return write_gguf(path, config | vocabulary | dict(metadata), tensors, **writer_options)
