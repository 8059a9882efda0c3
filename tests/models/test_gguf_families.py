"""A model in a GGUF file gives the logprobs of its checkpoint, and what would not is refused."""

import logging
import math
from functools import cache

import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType

from freetoken.errors import StartupError
from freetoken.kernels.weight_formats import Q4_K, Q6_K
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.gguf.config import read_gguf_config
from freetoken.models.gguf.file import open_gguf
from freetoken.models.loading import ModelSource
from freetoken.models.readers.gguf import read_gguf
from tests.support.engine import fix_costs, oracle, real_engine
from tests.support.gguf_models import (
    LLAMA3_ROPE,
    LONG_ROPE,
    convert,
    logprob_error,
    random_blocks,
    random_k_quants,
)
from tests.support.models import FAMILIES, TINY_VOCAB, save_tiny_model
from tests.support.requests import request, run

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0, "rope.scaling.original_context_length": 16}
GEMMA4_KEYS = {
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.key_length": 24,
    "attention.key_length_swa": 12,
}
GEMMA4_ROPE = {"rope_freqs.weight": torch.tensor([1.0] * 3 + [1e30] * 9)}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}
WHOLE_BLOCKS = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "initializer_range": 0.06}


def llama3_divisors():
    num_rotations = 64 / (2 * math.pi * 1e4 ** (torch.arange(6) / 6))
    return 1 / torch.lerp(torch.tensor(1 / 8), torch.tensor(1.0), ((num_rotations - 1) / 3).clamp(0, 1))


# By name: the model_type, its settings, and the metadata and tensors that `convert` does not write.
MODELS = {
    "llama": ("llama", FAMILIES["llama"], {}, {}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE}, {}, {"rope_freqs.weight": llama3_divisors()}),
    "mixtral": ("mixtral", FAMILIES["mixtral"], {}, {}),
    "ministral3": (
        "ministral3",
        {"head_dim": 12, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}},
        YARN_KEYS | {"attention.temperature_scale": 0.3, "rope.scaling.yarn_log_multiplier": 0.5},
        {},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}, {}, {}),
    "phi3": (
        "phi3",
        {
            "sliding_window": 21,
            "original_max_position_embeddings": 64,
            "rope_parameters": LONG_ROPE | {"attention_factor": 1.25},
        },
        {"rope.scaling.original_context_length": 64, "rope.scaling.attn_factor": 1.25},
        {f"rope_factors_{each}.weight": torch.tensor(LONG_ROPE[f"{each}_factor"]) for each in ("short", "long")},
    ),
    "qwen2": ("qwen2", {}, {}, {}),
    "qwen3": ("qwen3", FAMILIES["qwen3"], {}, {}),
    "qwen3_moe": ("qwen3_moe", FAMILIES["qwen3_moe"] | {"mlp_only_layers": [], "norm_topk_prob": True}, {}, {}),
    "qwen3_5": (
        "qwen3_5_text",
        FAMILIES["qwen3_5_text"],
        {"block_count": 5, "nextn_predict_layers": 1},
        {"blk.4.nextn.enorm.weight": torch.ones(72), "blk.4.attn_norm.weight": torch.ones(72)},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        FAMILIES["qwen3_5_moe_text"]
        | WHOLE_BLOCKS
        | {"layer_types": ["linear_attention", "full_attention"], "num_experts_per_tok": 2}
        | {"linear_num_value_heads": 8, "linear_value_head_dim": 32, "moe_intermediate_size": 256},
        {},
        {},
    ),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 7, "head_dim": 20, "query_pre_attn_scalar": 20, "sliding_window": 21}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        {},
    ),
    "gemma4 E2B": (
        "gemma4_text",
        FAMILIES["gemma4_text"],
        GEMMA4_KEYS | {"feed_forward_length": [100, 100, 200, 200]},
        GEMMA4_ROPE | {"blk.2.attn_k.weight": torch.ones(24, 72)},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        FAMILIES["gemma4_text"]
        | GEMMA4_EXPERTS
        | {"num_kv_shared_layers": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        GEMMA4_KEYS | {"attention.head_count_kv": [2, 1] * 2},
        GEMMA4_ROPE,
    ),
    "gpt_oss": (
        "gpt_oss",
        FAMILIES["gpt_oss"] | {"swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": False}},
        YARN_KEYS | {"expert_feed_forward_length": 100},
        {},
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name: the checkpoint's folder, and its GgufContents."""

    @cache
    def make(name):
        family, settings, metadata, tensors = MODELS[name]
        folder = save_tiny_model(tmp_path_factory.mktemp("original"), dtype=torch.float32, family=family, **settings)
        return folder, convert(folder).changed(metadata, tensors)

    return make


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_logprobs_of_its_checkpoint(models, path, cpu, name):
    folder, contents = models(name)
    tolerance = 1e-5 if name == "llama 3" else 0  # the divisors of its frequencies are rounded
    assert logprob_error(contents.write(path), folder, cpu) <= tolerance


def fused(contents, name, *parts):
    tensors = dict(contents.tensors)
    for first in [key for key in tensors if f".{parts[0]}." in key]:
        keys = [first.replace(parts[0], part) for part in parts]
        tensors[first.replace(parts[0], name)] = torch.cat([tensors.pop(key) for key in keys])
    assert tensors.keys() != contents.tensors.keys()
    return contents._replace(tensors=tensors)


def with_a_tensor_for_each_expert(contents):
    tensors = dict(contents.tensors)
    for name in [key for key in tensors if "_exps." in key]:
        tensors |= {name.replace("_exps", f".{index}"): expert for index, expert in enumerate(tensors.pop(name))}
    assert "blk.0.ffn_up.4.weight" in tensors
    return contents._replace(tensors=tensors)


@pytest.mark.parametrize(
    ("name", "rearrange"),
    [
        ("llama", lambda each: fused(each, "attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("mixtral", with_a_tensor_for_each_expert),
        ("qwen3_5", lambda each: fused(each, "attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("qwen3_5", lambda each: fused(each, "attn_qkv_gate", "attn_qkv", "attn_gate")),
        ("qwen3_5", lambda each: fused(each, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")),
    ],
)
def test_other_arrangements_of_the_tensors_change_nothing(models, path, cpu, name, rearrange):
    folder, contents = models(name)
    assert logprob_error(rearrange(contents).write(path), folder, cpu) == 0


@pytest.fixture(scope="module")
def mixed(models, tmp_path_factory):
    """A model with experts in a mix of types like Q4_K_M, and its weights as floats. Even gate and up differ once."""
    _, contents = models("qwen3_5_moe")
    tensors = {}
    for seed, (name, tensor) in enumerate(contents.tensors.items()):
        if tensor.ndim > 1 and tensor.shape[-1] % 256 == 0 and "ffn_gate_inp" not in name:
            is_wide = (
                any(part in name for part in ("attn_v", "ffn_down", "blk.0.ffn_up_exps")) or name == "output.weight"
            )
            tensors[name] = random_k_quants(GgmlType.Q6_K if is_wide else GgmlType.Q4_K, tensor.shape, seed)
    contents = contents.changed(tensors=tensors)
    folder = tmp_path_factory.mktemp("mixed")
    return contents.write(folder / "mixed.gguf"), contents.dequantized().write(folder / "floats.gguf")


def test_a_quantized_model_gives_the_logprobs_of_its_weights(mixed, kernels):
    quantized, floats = map(read_gguf, mixed)
    assert quantized["model.layers.0.linear_attn.out_proj.weight"].open().input_order is not None
    assert all(quantized[name].read().equal(floats[name].read()) for name in floats)
    assert logprob_error(*mixed, kernels) < 0.1  # quantized weights are multiplied by 8-bit activations


def test_speculation_never_changes_a_quantized_models_answer(mixed, cpu):
    path, _ = mixed
    sampling = [{}, {"temperature": 1.0, "seed": 1}, {"temperature": 0.7, "top_p": 0.9, "seed": 2}]
    requests = [
        request(uid, list(range(uid, 9 + 7 * uid)), max_tokens=16, logprobs=3, ignore_eos=True, **each)
        for uid, each in enumerate(sampling)
    ]
    plain = real_engine(path, cpu)
    expected = [run(plain, msg)[0] for msg in requests]
    assert not any(result.accepted or result.rejected for result in expected)

    drafts = oracle(requests, expected, right=0.7, length=5, vocab=TINY_VOCAB)
    engine = real_engine(path, cpu, drafts, max_num_batched_tokens=19)
    results = run(engine, *requests)
    assert results == expected
    assert sum(result.accepted for result in results) and sum(result.rejected for result in results)
    assert engine.executor.runner.decoder.packer.footprint.formats[:2] == [Q4_K, Q6_K]

    results = run(fix_costs(real_engine(path, cpu, drafter="self", draft_tokens=3)), *requests)
    assert results == expected
    assert sum(result.accepted for result in results)


def test_nvfp4_is_multiplied_by_its_global_scales(models, path):
    _, contents = models("qwen3_5_moe")
    experts, head = random_blocks(GgmlType.NVFP4, (5, 256, 256)), random_blocks(GgmlType.NVFP4, (TINY_VOCAB, 256))
    scales = 0.5 ** torch.arange(1.0, 6.0)
    tensors = {"blk.1.ffn_up_exps.weight": experts, "blk.1.ffn_up_exps.scale": scales}
    tensors |= {"output.weight": head, "output.scale": scales[2:3], "output.input_scale": torch.ones(1)}
    checkpoint = Checkpoint.open(contents.changed(tensors=tensors).write(path), {})
    assert checkpoint.read("model.layers.1.mlp.experts.3.up_proj.weight", 256, 256).equal(experts.dequantize()[3] / 16)
    assert checkpoint.read("lm_head.weight", TINY_VOCAB, 256).equal(head.dequantize() / 8)


def test_the_log_gives_the_cost_of_a_widened_type(models, path, reference, caplog):
    _, contents = models("qwen3_5_moe")
    contents = contents.changed(tensors={"blk.1.ffn_down_exps.weight": random_blocks(GgmlType.Q2_K, (5, 256, 256))})
    with caplog.at_level(logging.WARNING):
        ModelSource(contents.write(path)).load(reference, 16)
    assert "No kernel runs Q2_K" in caplog.text and "widened to 1 MB" in caplog.text


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("llama", torch.float32, "float32"),
        ("llama", torch.float16, "float16"),
        ("llama", torch.bfloat16, "bfloat16"),
        ("gemma3", torch.float16, "bfloat16"),
    ],
)
def test_the_dtype_follows_the_matrices_which_keep_their_own(models, path, name, stored, expected):
    _, contents = models(name)
    matrices = {key: each.to(stored) for key, each in contents.tensors.items() if each.ndim == 2}
    source = ModelSource(contents.changed(tensors=matrices).write(path))
    assert source.dtype_name == expected
    assert source.footprint.formats == [stored]


def test_gemma3_at_27b_has_its_own_attention_scale(models, path):
    _, contents = models("gemma3")
    config = read_gguf_config(open_gguf(contents.changed({"block_count": 62}).write(path)))
    assert (config["query_pre_attn_scalar"], config["head_dim"]) == (72 // 6, 20)


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "message"),
    [
        ("llama", {".general.architecture": "mamba"}, {}, "has the architecture 'mamba'"),
        ("llama", {"embedding_length": None}, {}, "has no llama.embedding_length"),
        ("llama", {"attention.head_count": 0}, {}, "llama.attention.head_count has a bad value"),
        ("llama", {"attention.head_count": "six"}, {}, "llama.attention.head_count has a bad value"),
        ("llama", {"attention.layer_norm_rms_epsilon": math.nan}, {}, "rms_epsilon has a bad value"),
        ("llama", {"attention.head_count_kv": [2, 2, 1]}, {}, "varies between layers"),
        ("llama", {"attention.head_count_kv": 3}, {}, r"k_proj.weight has shape \[24, 72\]"),
        ("llama", {"attention.head_count_kv": 4}, {}, "model.gguf has a bad value: num_key_value_heads"),
        ("llama", {"attention.value_length": 8}, {}, "keys and values of different sizes"),
        ("llama", {"attention.causal": False}, {}, "does not generate text"),
        ("llama", {"block_count": 2}, {}, "more layers than the 2"),
        ("llama", {"block_count": 10**9}, {}, "claims 1000000000 layers"),
        ("llama", {"rope.dimension_count": 6}, {}, "RoPE on 6 of a head's 12"),
        ("llama", {"rope.scaling.type": "spiral"}, {}, "RoPE scaling 'spiral'"),
        ("llama", {".prism.hadamard.version": 1}, {}, "Hadamard"),
        ("llama", {}, {"token_embd.weight": None}, "no matrix token_embd.weight"),
        ("llama", {}, {"blk.1.ffn_up.weight": None}, "no tensor model.layers.1.mlp.up_proj.weight"),
        ("llama", {}, {"rope_freqs.weight": torch.ones(5)}, "rope_freqs.weight of 6 float32"),
        ("llama", {}, {"rope_freqs.weight": torch.zeros(6)}, "not positive"),
        ("llama", {}, {"blk.0.ffn_sub_norm.weight": torch.ones(100)}, "no place for blk.0.ffn_sub_norm.weight"),
        ("llama", {}, {"blk.0.attn_q_norm.weight": torch.ones(12)}, "no place for blk.0.attn_q_norm.weight"),
        ("llama", {}, {"blk.0.ffn_up.scale": torch.ones(1)}, "no place for blk.0.ffn_up.scale"),
        ("llama", {}, {"blk.0.attn_qkv.weight": torch.ones(120, 72)}, "no place for blk.0.attn_qkv.weight"),
        ("llama 3", YARN_KEYS, {}, "both yarn RoPE scaling and a divisor"),
        ("qwen2", {}, {"output.bias": torch.ones(TINY_VOCAB)}, "no place for output.bias"),
        ("mixtral", {"expert_count": 4}, {"blk.0.ffn_gate_inp.weight": torch.ones(4, 72)}, "gate.weight has shape"),
        ("mixtral", {"expert_gating_func": 2}, {}, "does not use softmax"),
        ("gemma3", {"final_logit_softcapping": 30.0}, {}, "because it sets final_logit_softcapping"),
        ("gemma4 E2B", {}, {"rope_freqs.weight": torch.full((12,), 2.0)}, "not proportional RoPE"),
        ("qwen3_5", {"attention.recurrent_layers": [True]}, {}, "lacks an entry for some layers"),
        ("qwen3_5", {"ssm.time_step_rank": 2**30, "ssm.inner_size": 2**30}, {}, "has shape"),
    ],
)
def test_what_would_run_wrongly_is_refused_before_loading(models, path, name, metadata, tensors, message):
    _, contents = models(name)
    contents.changed(metadata, tensors).write(path)
    with pytest.raises(StartupError, match=message) as refusal:
        _ = ModelSource(path).footprint
    assert "\n" not in str(refusal.value)
