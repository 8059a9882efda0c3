"""Each family against transformers, on a tiny random checkpoint that transformers wrote."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from freetoken.errors import StartupError
from freetoken.models import families
from freetoken.models.load_config import load_config
from tests.support.engine import fix_costs, oracle, real_engine
from tests.support.models import (
    FAMILIES,
    GEMMA4,
    TINY_VOCAB,
    WRAPPED_FAMILIES,
    assert_generates_as_transformers,
    assert_matches_transformers,
    edit_json,
    load_reference_model,
    save_tiny_model,
)
from tests.support.requests import request, run

PROMPT = list(range(3, 60))
ALTERNATING_LAYERS = ["sliding_attention", "full_attention", "sliding_attention"]
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9}

# Name -> (family, overrides of that family's entry in FAMILIES).
VARIANTS = {
    "no biases": ("llama", {"attention_bias": False, "mlp_bias": False}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "sharded": ("llama", {"shard_size": "40KB"}),
    "wide heads": ("llama", {"head_dim": 20, "num_key_value_heads": 6}),
    "gelu": ("llama", {"hidden_act": "gelu_new"}),
    "mixtral with a window": ("mixtral", {"sliding_window": 9}),
    "qwen2 with an undeclared head_dim": ("qwen2", {"head_dim": 20}),
    "qwen3 with biases and a window": ("qwen3", QWEN_WINDOW | {"attention_bias": True, "max_window_layers": 1}),
    "qwen3_moe with biases and a window": ("qwen3_moe", QWEN_WINDOW | {"attention_bias": True}),
    "qwen3_moe renormalized": ("qwen3_moe", {"norm_topk_prob": True, "shard_size": "40KB"}),
    "qwen3_moe with a sparse step": ("qwen3_moe", {"decoder_sparse_step": 2}),
    "smollm3 with biases": ("smollm3", {"attention_bias": True, "mlp_bias": True}),
    "smollm3 with layer_types alone": ("smollm3", {"use_sliding_window": False, "layer_types": ALTERNATING_LAYERS}),
    "gemma3 with biases": ("gemma3_text", {"attention_bias": True}),
    "ministral3 with a window": ("ministral3", {"sliding_window": 9}),
    "qwen3_5 with biases and a short convolution": (
        "qwen3_5_text",
        {"attention_bias": True, "linear_conv_kernel_dim": 3},
    ),
    "gemma4 with biases and its own keys": (
        "gemma4_text",
        GEMMA4 | {"attention_bias": True, "num_kv_shared_layers": 0},
    ),
}

# Keys that some family in transformers reads, with values that would change the logits or break loading. Keys that act
# only together share an entry.
FOREIGN_KEYS = [
    {"sliding_window": 5},
    {"use_sliding_window": False},
    {"max_window_layers": 2},
    {"sliding_window_pattern": 2},
    {"layer_types": ALTERNATING_LAYERS, "sliding_window": 5},
    {"attention_chunk_size": 8},
    {"query_pre_attn_scalar": 1},
    {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 1.0},
    {"use_bidirectional_attention": True},
    {"no_rope_layer_interval": 2},
    {"no_rope_layers": [0, 1, 0]},
    {"rope_local_base_freq": 5},
    {"partial_rotary_factor": 0.5},
    {"hidden_act": "relu", "hidden_activation": "gelu_pytorch_tanh"},
    {"attention_bias": True, "mlp_bias": True},
    {"num_local_experts": 4, "num_experts_per_tok": 2},
    {"norm_topk_prob": False},
    {"moe_intermediate_size": 8, "decoder_sparse_step": 2, "mlp_only_layers": [0]},
]
BROKEN_IN_TRANSFORMERS = [("ministral3", "partial_rotary_factor"), ("gemma4_text", "attention_chunk_size")]


def save_family(folder, family, **overrides):
    return save_tiny_model(folder, family=family, **FAMILIES[family] | overrides)


def test_every_family_is_tested():
    assert FAMILIES.keys() | WRAPPED_FAMILIES == families.FAMILIES.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_transformers(tmp_path, kernels, family):
    assert_matches_transformers(save_family(tmp_path, family), kernels)


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_matches_transformers(tmp_path, kernels, name):
    family, overrides = VARIANTS[name]
    assert_matches_transformers(save_family(tmp_path, family, **overrides), kernels)


def foreign_key_cases():
    """Pairs each family with each entry of FOREIGN_KEYS, less the keys that its own config class declares."""
    cases = []
    for family in FAMILIES:
        config_class = CONFIG_MAPPING[family]
        own_keys = {field.name for field in dataclasses.fields(config_class)} | set(config_class.attribute_map.values())
        for entry in FOREIGN_KEYS:
            foreign_keys = {key: value for key, value in entry.items() if key not in own_keys}
            if foreign_keys:
                cases.append(pytest.param(family, foreign_keys, id="-".join([family, *foreign_keys])))
    return cases


@pytest.mark.parametrize(("family", "foreign_keys"), foreign_key_cases())
def test_foreign_keys_act_only_as_they_do_in_transformers(tmp_path, cpu, family, foreign_keys):
    folder = save_family(tmp_path, family)
    edit_json(folder / "config.json", **foreign_keys)
    if (family, *foreign_keys) in BROKEN_IN_TRANSFORMERS:
        with pytest.raises((ValueError, RuntimeError)):
            load_reference_model(folder)(torch.tensor([PROMPT]))
        with pytest.raises(StartupError, match=next(iter(foreign_keys))):
            load_config(folder)
        return
    assert_matches_transformers(folder, cpu, max_tokens=3)


@pytest.mark.parametrize(
    ("family", "old_keys"),
    [
        ("qwen2", {"rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("smollm3", {"rope_theta": 500}),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1, 2, 3], "long_factor": [4, 5, 6]}}),
        ("qwen3_moe", QWEN_WINDOW | {"num_experts": 5, "max_window_layers": 2}),
        ("gemma3_text", {"rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ],
)
def test_old_config_spellings_match_transformers(tmp_path, cpu, family, old_keys):
    folder = save_family(tmp_path, family)
    new_keys = ("rope_parameters", "layer_types", "no_rope_layers", "dtype", "num_local_experts")
    family_keys = {key: value for key, value in FAMILIES[family].items() if key not in new_keys}
    edit_json(folder / "config.json", drop=new_keys, torch_dtype="bfloat16", **family_keys | old_keys)
    assert_matches_transformers(folder, cpu)


@pytest.mark.parametrize("family", FAMILIES)
def test_omitted_keys_get_the_defaults_of_transformers(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    config = load_config(tmp_path)
    defaults = AutoConfig.for_model(family)
    assert len(config.layers) == defaults.num_hidden_layers
    assert config.attention_layers[0].num_kv_heads == defaults.to_dict()["num_key_value_heads"]
    assert config.max_model_len == defaults.max_position_embeddings
    assert config.tie_word_embeddings == defaults.tie_word_embeddings

    defaults.save_pretrained(tmp_path)  # which writes every key
    assert load_config(tmp_path) == config


def test_experts_stored_as_one_tensor_match_transformers(tmp_path, cpu):
    separate = save_family(tmp_path / "separate", "mixtral")
    AutoModelForCausalLM.from_pretrained(separate).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches_transformers(tmp_path, cpu)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("model_type", "family"), [("gemma3", "gemma3_text"), ("mistral3", "mistral")])
def test_a_multimodal_model_is_served_without_its_vision_tower(tmp_path, cpu, model_type, family, tied):
    config = AutoConfig.for_model(
        model_type,
        text_config=AutoConfig.from_pretrained(save_family(tmp_path / "text", family)).to_dict(),
        vision_config={"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
        tie_word_embeddings=tied,  # this one counts, whatever the text config says
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    model.save_pretrained(tmp_path)
    assert any("vision_tower" in name for name in load_file(tmp_path / "model.safetensors"))
    (result,) = run(real_engine(tmp_path, cpu, dtype="float32"), request(0, PROMPT, max_tokens=9, logprobs=5))
    assert_generates_as_transformers(model, PROMPT, result, 9, 1e-4)


def test_a_stored_lm_head_overrides_tie_word_embeddings(tmp_path, cpu):
    folder = save_tiny_model(tmp_path, tie_word_embeddings=False)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(folder, cpu)


@pytest.mark.parametrize("family", FAMILIES)
def test_drafters_batching_chunking_and_cache_hits_change_no_bit(tmp_path, family):
    folder = save_family(tmp_path, family)
    sampling = {"temperature": 0.9, "top_k": 6, "seed": 1, "logit_bias": {4: 4.0, 5: 4.0}}
    requests = [
        request(0, PROMPT, max_tokens=30, logprobs=3),
        request(1, [4, 5] * 9, max_tokens=60, logprobs=3, **sampling),
    ]
    expected = [run(real_engine(folder), msg)[0] for msg in requests]

    draft_model = str(save_family(tmp_path / "draft", family, initializer_range=0.14))
    drafter_settings = [{"drafter": "lookup"}, {"drafter": "self"}, {"drafter": "model", "draft_model": draft_model}]
    engines = [fix_costs(real_engine(folder, draft_tokens=4, **settings)) for settings in drafter_settings]
    drafts = oracle(requests, expected, 0.7, 5, TINY_VOCAB)
    preempting = real_engine(folder, drafts=drafts, max_num_batched_tokens=11, kv_cache_tokens=112, threads=3)
    for engine in [*engines, preempting]:
        assert run(engine, *requests) == expected
        assert 0 < engine.scheduler.totals.accepted < engine.scheduler.totals.drafted
    assert preempting.scheduler.totals.preemptions > 0

    (repeated,) = run(engines[0], requests[0])
    assert repeated == expected[0]
    assert repeated.steps[0].cached_tokens > 0
