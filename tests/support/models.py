"""Tiny random checkpoints, and transformers as the reference implementation."""

import copy
import json

import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Tokenizer

from tests.support.engine import real_engine
from tests.support.requests import request, run

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_VOCAB = 131
WATERMARK = {"ngram_len": 4, "keys": [654, 400, 836, 123, 340, 443, 597, 160, 57918273645]}

_WINDOW = {"sliding_window": 21}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_HYBRID = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
GEMMA4 = _WINDOW | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 12,
    "global_head_dim": 24,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "initializer_range": 0.1,
}
# What sets the E2B and E4B forms apart.
GEMMA4_SMALL = {
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": TINY_VOCAB,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
# For each model_type, config overrides that turn on the features that distinguish it.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": _WINDOW,
    "ministral": _WINDOW | {"head_dim": 12, "layer_types": ["full_attention", "sliding_attention", "full_attention"]},
    "qwen2": _WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"head_dim": 20, "tie_word_embeddings": True},
    "smollm3": _WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2},
    "phi3": _WINDOW | {"partial_rotary_factor": 0.5},
    "gemma3_text": _WINDOW | {"head_dim": 20, "sliding_window_pattern": 2, "query_pre_attn_scalar": 30},
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 72, "mlp_only_layers": [0]},
    "mixtral": _EXPERTS,
    "ministral3": {
        "head_dim": 12,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 16.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "qwen3_5_text": _HYBRID,
    # With fewer experts for a token or narrower keys, random weights are chaotic: 8 bits already change the reply.
    "qwen3_5_moe_text": _HYBRID
    | {"num_experts": 5, "num_experts_per_tok": 4, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 44}
    | {"linear_key_head_dim": 36, "initializer_range": 0.07},
    "gemma4_text": GEMMA4 | GEMMA4_SMALL,
    "gpt_oss": _WINDOW | _EXPERTS | {"head_dim": 20, "swiglu_limit": 1.5, "rope_parameters": {"rope_type": "default"}},
}
# transformers has no causal LM class for these, so they are tested inside their multimodal wrappers.
WRAPPED_FAMILIES = {"qwen3_vl_text", "qwen3_vl_moe_text"}

# No size is a multiple of a vector or tile width, so the kernels' edge cases run.
_TINY_CONFIG = {
    "vocab_size": TINY_VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    # A self-draft keeps its first and last layers in 8 bits, so with fewer than three no 4-bit layer would run.
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "eos_token_id": None,
    "bos_token_id": None,
    "pad_token_id": None,
}


def save_tiny_model(folder, shard_size="1GB", dtype=torch.bfloat16, family="llama", **overrides):
    """Saves a seeded random model of the model_type `family`, without a tokenizer, and returns its folder."""
    settings = copy.deepcopy(_TINY_CONFIG | overrides)  # the config classes modify nested dicts in place
    if "layer_types" in overrides:
        settings["num_hidden_layers"] = len(overrides["layer_types"])
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    perturb(model).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def perturb(model):
    """Norm weights, biases, sinks and scalars start as constants, which would hide a missing or misplaced one."""
    for name, weight in model.state_dict().items():
        if "norm" in name or name.endswith(("scale", "layer_scalar")):
            torch.nn.init.uniform_(weight, 0.5, 1.5)
        elif name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.3)
        elif name.endswith("sinks"):
            torch.nn.init.normal_(weight, mean=2)
        elif name.endswith("A_log"):  # so that a state remembers for tens of tokens
            torch.nn.init.uniform_(weight, -5, -1)
    return model


def save_tiny_byte_model(folder, **overrides):
    """Also saves a tokenizer with a token for each byte and an EOS token, which is what grammars need."""
    vocab = {piece: token_id for token_id, piece in enumerate(sorted(ByteLevel.alphabet()))}
    vocab["<|endoftext|>"] = 256
    GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(folder)
    return save_tiny_model(folder, vocab_size=260, eos_token_id=256, **overrides)


def save_watermark(folder, **changes):
    path = folder / "watermark.json"
    path.write_text(json.dumps(WATERMARK | changes))
    return str(path)


def edit_json(path, drop=(), **changes):
    """Removes the keys in `drop` from a JSON file, and then applies `changes`."""
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


def load_reference_model(folder):
    """Loads the reference model, in float32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # torch multiplies a few rows faster by column-major weights.
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = weight.data.t().contiguous().t()
    return model


def assert_generates_as_transformers(model, prompt, result, max_tokens, tolerance):
    """Asserts that `result` is `model`'s greedy reply, with the same chosen and top-5 logprobs.

    The reference is one forward pass without a cache, because transformers' caches act on config keys that a model's
    own code ignores, such as `sliding_window` in a Llama.
    """
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *result.tokens[:-1]]]), use_cache=False).logits
    expected_logprobs = logits[0, len(prompt) - 1 :].log_softmax(-1)  # [len(result.tokens), vocab_size]
    assert result.tokens == expected_logprobs.argmax(-1).tolist()
    for token, actual, expected in zip(result.tokens, result.logprobs, expected_logprobs, strict=True):
        assert actual.chosen == pytest.approx(expected[token].item(), abs=tolerance)
        assert [logprob for _, logprob in actual.top] == pytest.approx(expected.topk(5).values.tolist(), abs=tolerance)

    eos = model.generation_config.eos_token_id
    eos_token_ids = eos if isinstance(eos, list) else [eos]
    assert not any(token in eos_token_ids for token in result.tokens[:-1])
    if result.tokens[-1] in eos_token_ids:
        assert len(result.tokens) <= max_tokens
    else:
        assert len(result.tokens) == max_tokens


def assert_matches_transformers(folder, kernels, prompt=tuple(range(3, 60)), max_tokens=20, **settings):
    """Serves a tiny checkpoint on our decoder, in float32 and with chunked prefill, and compares the reply."""
    engine = real_engine(folder, kernels, dtype="float32", max_num_batched_tokens=25, **settings)
    (result,) = run(engine, request(0, prompt, max_tokens=max_tokens, logprobs=5))
    assert_generates_as_transformers(load_reference_model(folder), prompt, result, max_tokens, 1e-4)
