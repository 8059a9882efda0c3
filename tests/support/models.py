"""Checkpoints for tests."""

import copy
import json

import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_VOCAB = 131


WINDOW = {"sliding_window": 21}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
# Each with what sets it apart turned on.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "ministral": WINDOW | {"head_dim": 12, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"head_dim": 20, "tie_word_embeddings": True},
    "smollm3": WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2},
    "phi3": WINDOW | {"partial_rotary_factor": 0.5},
    "gemma3_text": WINDOW | {"head_dim": 20, "sliding_window_pattern": 2, "query_pre_attn_scalar": 30},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 72, "mlp_only_layers": [0]},
    "mixtral": EXPERTS,
}


def save_tiny_llama(folder, shard_size="1GB", dtype=torch.bfloat16, family="llama", **overrides):
    """Or another `family`. Random weights, in sizes that fill no vector, tile or panel evenly."""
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
        "bos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(shape | overrides)))
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
        elif name.endswith(".bias"):
            torch.nn.init.normal_(weight, std=0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def edit_json(path, drop=(), **changes):
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in drop} | changes))


def in_transformers(folder):
    """In float32. The same weights stored column by column are quicker for torch to multiply by a few rows."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in model.parameters():
        weight.data = weight.data.t().contiguous().t()
    return model


def assert_generates_as_transformers(model, prompt, result, tokens, tolerance):
    expected = model.generate(
        torch.tensor([prompt]), max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert result.tokens == expected.sequences[0, len(prompt) :].tolist()
    for token, ours, logits in zip(result.tokens, result.logprobs, expected.logits, strict=True):
        theirs = logits[0].log_softmax(-1)
        assert ours.chosen == pytest.approx(theirs[token].item(), abs=tolerance)
        assert [value for _, value in ours.top] == pytest.approx(theirs.topk(5).values.tolist(), abs=tolerance)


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
