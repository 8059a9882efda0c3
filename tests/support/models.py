"""Checkpoints for tests."""

import json

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_VOCAB = 131


def save_tiny_llama(folder, shard_size="1GB", dtype=torch.bfloat16, **overrides):
    """Random weights, in sizes that fill no vector, tile or panel evenly."""
    shape = {
        "vocab_size": TINY_VOCAB,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
        "eos_token_id": None,
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**shape | overrides))
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


WATERMARK = {"ngram_len": 4, "keys": [654, 400, 836, 123, 340, 443, 597, 160, 57918273645]}


def save_watermark(folder, **changes):
    (folder / "watermark.json").write_text(json.dumps(WATERMARK | changes))
    return str(folder / "watermark.json")


def save_tiny_byte_llama(folder, **overrides):
    """With a tokenizer of single bytes and an EOS, which a grammar needs."""
    vocab = {piece: index for index, piece in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = GPT2Tokenizer(vocab=vocab | {"<|endoftext|>": 256}, merges=[])
    tokenizer.save_pretrained(folder)
    return save_tiny_llama(folder, vocab_size=260, eos_token_id=256, **overrides)
