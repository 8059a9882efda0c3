"""Checkpoints for tests."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_VOCAB = 131


def save_tiny_llama(folder, shard_size="1GB", **overrides):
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
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)
    return folder
