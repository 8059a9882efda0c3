"""A Llama with random weights. They cost the same to multiply as real ones, and need no download."""

from pathlib import Path

import torch
from tokenizers.pre_tokenizers import ByteLevel

from benchmark.gpu.size import DEVICE, DTYPE, BenchmarkSize

EOS_TOKEN = "<|endoftext|>"


def write_checkpoint(folder: Path, size: BenchmarkSize) -> dict[str, int]:
    # transformers' models are slow to import, and most stages do not need them.
    from transformers import AutoModelForCausalLM, GPT2Tokenizer, LlamaConfig

    # The 256 bytes, EOS, and filler words. "Ġ" is a space in a byte-level vocabulary.
    tokens = [*sorted(ByteLevel.alphabet()), EOS_TOKEN]
    tokens += [f"Ġw{token_id}" for token_id in range(len(tokens), size.vocab_size)]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(folder)

    config = LlamaConfig.from_dict(
        {
            "num_hidden_layers": size.num_layers,
            "num_attention_heads": size.num_heads,
            "num_key_value_heads": size.num_kv_heads,
            "hidden_size": size.hidden_size,
            "intermediate_size": size.intermediate_size,
            "vocab_size": size.vocab_size,
            "max_position_embeddings": 8192,
            "eos_token_id": vocab[EOS_TOKEN],
        }
    )
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    model.save_pretrained(folder, max_shard_size="2GB")
    return {"parameters": model.num_parameters()}
