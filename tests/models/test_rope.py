"""The RoPE scaling methods: they match transformers, and none depends on the size of the KV cache."""

import pytest
import torch

from freetoken.models.rope import build_cos_sin_cache, read_rope
from tests.support.engine import real_engine
from tests.support.models import FAMILIES, assert_matches_transformers, edit_json, save_tiny_model
from tests.support.requests import request, run

ORIGINAL_LEN = 64  # the tiny models' max_position_embeddings is 256
ORIGINAL = {"original_max_position_embeddings": ORIGINAL_LEN}
SHORT_PROMPT = list(range(3, 33))  # with its reply, it stays within ORIGINAL_LEN
LONG_PROMPT = list(range(3, 103))

YARN = ORIGINAL | {"rope_type": "yarn", "factor": 4.0}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 4, 5, 9]}
LONGROPE = ORIGINAL | FACTORS | {"rope_type": "longrope"}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": ORIGINAL | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": YARN,
    "yarn tuned": YARN | {"beta_fast": 4, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5},
    "yarn with attention_factor": YARN | {"attention_factor": 1.5},
    "yarn with unused keys": YARN | FACTORS | {"finetuned": True},
    "longrope": LONGROPE,
}


def save_with_rope(folder, scaling, **overrides):
    return save_tiny_model(folder, rope_parameters={"rope_theta": 500.0} | scaling, **overrides)


@pytest.mark.parametrize("name", SCALINGS)
def test_scaling_matches_transformers(tmp_path, kernels, name):
    assert_matches_transformers(save_with_rope(tmp_path, SCALINGS[name]), kernels, LONG_PROMPT)


def test_a_top_level_original_length_overrides_the_one_in_rope_parameters(tmp_path, cpu):
    folder = save_with_rope(tmp_path, YARN)
    edit_json(folder / "config.json", original_max_position_embeddings=16)
    assert_matches_transformers(folder, cpu)


def test_scaling_by_layer_type_matches_transformers(tmp_path, cpu):
    rope_parameters = {
        "full_attention": YARN | {"rope_theta": 500.0, "truncate": False},
        "sliding_attention": SCALINGS["linear"] | {"rope_theta": 50.0},
    }
    folder = save_tiny_model(tmp_path, family="gemma3_text", rope_parameters=rope_parameters, **FAMILIES["gemma3_text"])
    assert_matches_transformers(folder, cpu)


@pytest.mark.parametrize(
    ("max_model_len", "prompt"),
    [(ORIGINAL_LEN, SHORT_PROMPT), (2 * ORIGINAL_LEN, LONG_PROMPT), (None, LONG_PROMPT)],
    ids=["short factors", "long factors", "long factors by default"],
)
def test_max_model_len_chooses_the_longrope_factors(tmp_path, cpu, max_model_len, prompt):
    folder = save_with_rope(tmp_path, LONGROPE, family="phi3", **ORIGINAL)
    assert_matches_transformers(folder, cpu, prompt, max_model_len=max_model_len)


@pytest.mark.parametrize("name", SCALINGS)
def test_a_context_cut_by_a_small_kv_cache_changes_no_bit(tmp_path, cpu, name):
    folder = save_with_rope(tmp_path, SCALINGS[name])
    msg = request(0, SHORT_PROMPT, max_tokens=10, logprobs=5)
    small = real_engine(folder, cpu, kv_cache_tokens=48)
    large = real_engine(folder, cpu)
    assert small.scheduler.config.max_model_len < ORIGINAL_LEN < large.scheduler.config.max_model_len
    assert run(small, msg) == run(large, msg)


def test_a_position_has_the_same_bits_in_a_table_of_any_length():
    rope = read_rope({"rope_type": "default", "rope_theta": 1e4}, max_position_embeddings=5000)
    short = build_cos_sin_cache(rope, head_dim=10, num_positions=301)
    long = build_cos_sin_cache(rope, head_dim=10, num_positions=5000)
    assert torch.equal(short[:301], long[:301])
