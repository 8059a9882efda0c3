"""A Llama with random weights. They cost the same to multiply as real ones, and need no download."""

from pathlib import Path

import torch
from tokenizers.pre_tokenizers import ByteLevel

from benchmark.gpu.size import DEVICE, DTYPE, Size


def write_checkpoint(folder: Path, size: Size) -> dict[str, int]:
    from transformers import AutoModelForCausalLM, GPT2Tokenizer, LlamaConfig  # as in steps.py

    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    pieces += [f"Ġw{index}" for index in range(len(pieces), size.vocab)]
    GPT2Tokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[]).save_pretrained(folder)
    shape = {
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.kv_heads,
        "hidden_size": size.hidden,
        "intermediate_size": size.inner,
        "vocab_size": size.vocab,
        "max_position_embeddings": 8192,
        "eos_token_id": pieces.index("<|endoftext|>"),
    }
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(LlamaConfig.from_dict(shape), dtype=DTYPE)
    model.save_pretrained(folder, max_shard_size="2GB")
    return {"parameters": model.num_parameters()}
