"""Each family, on a tiny random checkpoint that transformers wrote."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from freetoken.models import families
from freetoken.models.config_json import load_config
from tests.support.engine import fix_costs, oracle, real_engine, request, run
from tests.support.models import FAMILIES, TINY_VOCAB, assert_generates_as_transformers, edit_json, save_tiny_llama

PROMPT = list(range(3, 60))
TRAINED = {"original_max_position_embeddings": 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 4, 5, 9]}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": TRAINED | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": TRAINED | {"factor": 4.0},
    "yarn tuned": TRAINED | {"factor": 4.0, "beta_fast": 4, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5},
}
VARIANTS = {
    **{family: settings | {"family": family} for family, settings in FAMILIES.items()},
    **{name: {"rope_parameters": {"rope_type": name.split()[0], "rope_theta": 500.0} | ROPES[name]} for name in ROPES},
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "sharded": {"shard_size": "40KB"},
    "wide heads": {"head_dim": 20, "num_key_value_heads": 6},
    "normalized experts": FAMILIES["qwen3_moe"] | {"family": "qwen3_moe", "norm_topk_prob": True, "shard_size": "40KB"},
}


def assert_matches_transformers(folder, kernels, prompt=PROMPT, tokens=20, **settings):
    engine = real_engine(folder, kernels, dtype="float32", max_num_batched_tokens=25, **settings)
    (result,) = run(engine, request(0, prompt, max_tokens=tokens, logprobs=5))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_generates_as_transformers(model, prompt, result, tokens, 1e-4)


def test_every_family_is_tested():
    assert FAMILIES.keys() == families.FAMILIES.keys()


@pytest.mark.parametrize("name", VARIANTS)
def test_it_matches_transformers(tmp_path, kernels, name):
    assert_matches_transformers(save_tiny_llama(tmp_path, **VARIANTS[name]), kernels)


@pytest.mark.parametrize(("context", "prompt"), [(64, PROMPT[:30]), (256, PROMPT * 2)])
def test_longrope_takes_its_factors_from_the_context_served(tmp_path, cpu, context, prompt):
    folder = save_tiny_llama(tmp_path, family="phi3", rope_parameters=LONGROPE, **TRAINED)
    assert_matches_transformers(folder, cpu, prompt, max_model_len=context)


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("qwen2", {"rope_theta": 500, "rope_scaling": TRAINED | {"type": "yarn", "factor": 4.0}}),
        ("smollm3", {"rope_theta": 500}),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1, 2, 3], "long_factor": [4, 5, 6]}}),
        ("qwen3_moe", {"num_experts": 5, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}),
        ("gemma3_text", {"rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ],
)
def test_older_spellings_mean_what_they_do_to_transformers(tmp_path, cpu, family, older):
    folder = save_tiny_llama(tmp_path, family=family, **FAMILIES[family])
    newer = ("rope_parameters", "layer_types", "no_rope_layers", "dtype", "num_local_experts")
    own = {name: value for name, value in FAMILIES[family].items() if name not in newer}
    edit_json(folder / "config.json", drop=newer, torch_dtype="bfloat16", **own | older)
    assert_matches_transformers(folder, cpu)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_leaves_out_has_the_default_of_transformers(tmp_path, family):
    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 9, "num_attention_heads": 32}
    sizes |= {"num_hidden_layers": 30, "model_type": family}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    sparse = load_config(tmp_path)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert load_config(tmp_path) == sparse


def test_experts_load_also_when_they_are_stored_as_one_tensor(tmp_path, cpu):
    folder = save_tiny_llama(tmp_path / "apart", family="mixtral", **FAMILIES["mixtral"])
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches_transformers(tmp_path, cpu)


@pytest.mark.parametrize(("whole", "family"), [("gemma3", "gemma3_text"), ("mistral3", "mistral")])
def test_a_text_model_is_served_without_its_vision_tower(tmp_path, cpu, whole, family):
    text = AutoConfig.from_pretrained(save_tiny_llama(tmp_path / "text", family=family, **FAMILIES[family]))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes = {"text_config": text.to_dict(), "vision_config": vision, "tie_word_embeddings": text.tie_word_embeddings}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(whole, **sizes), dtype=torch.float32).eval()
    model.save_pretrained(tmp_path)
    assert any("vision_tower" in name for name in load_file(tmp_path / "model.safetensors"))
    (result,) = run(real_engine(tmp_path, cpu, dtype="float32"), request(0, PROMPT, max_tokens=9, logprobs=5))
    assert_generates_as_transformers(model, PROMPT, result, 9, 1e-4)


def test_keys_that_a_family_or_its_weights_overrule_change_nothing(tmp_path, cpu):
    msg = request(0, PROMPT, max_tokens=3, logprobs=1)
    expected = run(real_engine(save_tiny_llama(tmp_path, family="qwen2"), cpu), msg)
    edit_json(tmp_path / "config.json", attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    assert run(real_engine(tmp_path, cpu), msg) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_no_drafter_batch_chunking_or_cache_hit_changes_a_bit(tmp_path, family):
    deeper = {"num_hidden_layers": 3} | ({"layer_types": None} if family == "ministral" else {})
    folder = save_tiny_llama(tmp_path, family=family, **FAMILIES[family] | deeper)
    sampled = {"temperature": 0.9, "top_k": 6, "seed": 1, "logit_bias": {4: 4.0, 5: 4.0}}
    requests = [
        request(0, PROMPT, max_tokens=30, logprobs=3),
        request(1, [4, 5] * 9, max_tokens=60, logprobs=3, **sampled),
    ]
    expected = [run(real_engine(folder), msg)[0] for msg in requests]

    draft = str(save_tiny_llama(tmp_path / "draft", family=family, **FAMILIES[family]))
    drafters = [{"drafter": "lookup"}, {"drafter": "self"}, {"drafter": "model", "draft_model": draft}]
    engines = [fix_costs(real_engine(folder, draft_tokens=4, **each)) for each in drafters]
    tight = {"max_num_batched_tokens": 11, "kv_cache_tokens": 112, "threads": 3}
    engines.append(real_engine(folder, speculator=oracle(requests, expected, 0.7, 5, TINY_VOCAB), **tight))
    for engine in engines:
        assert run(engine, *requests) == expected
        assert 0 < engine.scheduler.totals.accepted < engine.scheduler.totals.drafted
    assert engines[-1].scheduler.totals.preemptions
    (again,) = run(engines[0], requests[0])
    assert again == expected[0]
    assert again.steps[0].cached_tokens
