"""This year's families in the layouts and spellings in which they are published, against transformers."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from freetoken.errors import NeedsTransformers, StartupError
from freetoken.kernels.interface import NO_WINDOW, SILU
from freetoken.kernels.lazy_matrix import LazyMatrix
from freetoken.kernels.quantized import Quantized
from freetoken.kernels.weight_formats import MXFP4
from freetoken.models import loading
from freetoken.models.loading import ModelSource
from freetoken.models.packer import Packer
from tests.support.engine import real_engine
from tests.support.models import TINY_VOCAB, assert_generates_as_transformers, edit_json, perturb
from tests.support.requests import request, run

PROMPT = [(7 * index) % TINY_VOCAB for index in range(150)]  # seven windows long
TOLERANCE = 2e-4
TEXT = {
    "vocab_size": TINY_VOCAB,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.12,
    "eos_token_id": None,
    "pad_token_id": None,
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
QWEN3_VL = TEXT | {
    "intermediate_size": 100,
    "rope_theta": 5000000,
    "rope_scaling": {"mrope_interleaved": True, "mrope_section": [4, 2, 2], "rope_type": "default"},
}
QWEN3_5 = TEXT | {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
    },
}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GEMMA4 = TEXT | {
    "intermediate_size": 100,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "global_head_dim": 32,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
    "pad_token_id": 1,
    "initializer_range": 0.08,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
    },
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
GEMMA4_SMALL = {
    "attention_k_eq_v": False,
    "num_global_key_value_heads": None,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": TINY_VOCAB,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
MINISTRAL3 = TEXT | {
    "model_type": "ministral3",
    "intermediate_size": 100,
    "rope_parameters": {
        "type": "yarn",
        "rope_type": "yarn",
        "rope_theta": 1000000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 32,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
GPT_OSS = TEXT | {
    "model_type": "gpt_oss",
    "intermediate_size": 64,  # equal to the hidden size, as in the real one, so a shape cannot show a transpose
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "num_local_experts": 6,
    "experts_per_token": 2,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "rope_theta": 150000,
    "rope_scaling": {"factor": 32.0, "original_max_position_embeddings": 16, "rope_type": "yarn", "truncate": False},
}


def wrapped(model_type, text_config, vision_config, **keys):
    return {"model_type": model_type, "text_config": text_config, "vision_config": vision_config} | keys


CONFIGS = {
    "qwen3_5": wrapped("qwen3_5", QWEN3_5 | {"intermediate_size": 100}, QWEN_TOWER, tie_word_embeddings=True),
    "qwen3_5_moe": wrapped("qwen3_5_moe", QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 40}, QWEN_TOWER),
    "qwen3_vl": wrapped("qwen3_vl", QWEN3_VL, QWEN_TOWER),
    "qwen3_vl_moe": wrapped("qwen3_vl_moe", QWEN3_VL | QWEN_EXPERTS, QWEN_TOWER),
    "gemma4": wrapped("gemma4", GEMMA4, TOWER | {"position_embedding_size": 4}),
    "gemma4 with experts": wrapped("gemma4", GEMMA4 | GEMMA4_EXPERTS, None),
    "gemma4 E2B": wrapped("gemma4", GEMMA4 | GEMMA4_SMALL, None),
    "ministral3": wrapped("mistral3", MINISTRAL3, TOWER),
    "gpt_oss": GPT_OSS,
}


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def as_mxfp4(model, folder):
    """Gives the model random experts that MXFP4 can hold, and stores them so."""
    packed = {}
    for name, weight in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            num_experts, num_inputs, num_outputs = weight.shape
            shape = (num_experts, num_outputs, num_inputs // 32)
            blocks = packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = packed[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if f"{k}_blocks" not in packed} | packed)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """By name: the folder, and transformers' model."""
    made = {}

    def make(name):
        folder = tmp_path_factory.mktemp("published")
        (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
        torch.manual_seed(0)
        model_class = AutoModelForCausalLM if name == "gpt_oss" else AutoModelForImageTextToText
        model = perturb(model_class.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)).eval()
        model.save_pretrained(folder, save_original_format=name == "ministral3")
        (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
        if name == "gpt_oss":
            as_mxfp4(model, folder)
        elif name == "qwen3_vl_moe":
            edit_tensors(folder, lambda ts: {k: v.mT.contiguous() if ".experts." in k else v for k, v in ts.items()})
        elif name.startswith("qwen3_5"):
            edit_tensors(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2000, 2000)})
        return folder, model

    return lambda name: made.get(name) or made.setdefault(name, make(name))


def assert_matches(folder, model, kernels):
    """MXFP4 experts are dequantized, since their kernel rounds its inputs by far more than the tolerance."""
    prepare = Packer.prepare

    def dequantizing(packer, stored, may_quantize=True):
        return prepare(packer, LazyMatrix.of(stored.dense()) if stored.format else stored, may_quantize)

    with mock.patch.object(Packer, "prepare", dequantizing):
        engine = real_engine(folder, kernels, dtype="float32", max_num_batched_tokens=37)
    (result,) = run(engine, request(0, PROMPT, max_tokens=24, logprobs=5))
    assert_generates_as_transformers(model, PROMPT, result, 24, TOLERANCE)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_published_layout_matches_transformers(published, kernels, name):
    assert_matches(*published(name), kernels)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "gpt_oss"])
def test_the_text_model_saved_alone_matches_transformers(published, tmp_path, cpu, name):
    _, model = published(name)
    model.model.language_model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=None, tie_word_embeddings=False)
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": model.lm_head.weight.data.clone()})
    assert_matches(tmp_path, model, cpu)


def changed(config, **changes):
    """The config, with each change made wherever a field has its name. A change is a function of the old value."""
    if isinstance(config, tuple) and type(config) is tuple:
        return tuple(changed(part, **changes) for part in config)
    if not hasattr(config, "__dataclass_fields__"):
        return config
    fields = {name: changed(value, **changes) for name, value in vars(config).items()}
    return replace(config, **{name: changes.get(name, lambda old: old)(value) for name, value in fields.items()})


@pytest.mark.parametrize(
    ("name", "field", "change"),
    [
        ("qwen3_5", "norm_weight_offset", lambda old: 0),
        ("qwen3_5", "qk_norm", lambda old: False),
        ("qwen3_5_moe", "shared_expert", lambda old: None),
        ("qwen3_5_moe", "renormalize", lambda old: False),
        ("gemma4", "v_norm", lambda old: False),
        ("gemma4", "logit_softcap", lambda old: None),
        ("gemma4", "sliding_window", lambda old: old if old == NO_WINDOW else old + 1),
        ("gemma4 E2B", "later_blocks", lambda old: old[1:]),
        ("gemma4 with experts", "feed_forward", lambda old: old.mlp),
        ("ministral3", "query_scaling", lambda old: None),
        ("gpt_oss", "has_sinks", lambda old: False),
        ("gpt_oss", "has_bias", lambda old: False),
        ("gpt_oss", "is_interleaved", lambda old: False),
        ("gpt_oss", "activation", lambda old: old._replace(limit=SILU.limit)),
    ],
)
def test_leaving_out_a_part_is_noticed(published, cpu, monkeypatch, name, field, change):
    load_config = loading.load_config
    monkeypatch.setattr(loading, "load_config", lambda *args: changed(load_config(*args), **{field: change}))
    folder, model = published(name)
    with pytest.raises(AssertionError):
        assert_matches(folder, model, cpu)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_kind_of_tensor_is_read_and_matters(published, tmp_path, cpu, name):
    """Gates, scalars and scales too: changing any one of them moves a logprob by far more than the tolerance."""
    folder, _ = published(name)
    tensors = load_file(folder / "model.safetensors")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())

    def logprobs(edited):
        save_file(tensors | edited, tmp_path / "model.safetensors")
        scoring = request(0, PROMPT[:60], max_tokens=0, logprobs=0, prompt_logprobs=True)
        (result,) = run(real_engine(tmp_path, cpu, dtype="float32"), scoring)
        return torch.tensor([each.chosen for each in result.prompt_logprobs])

    torch.manual_seed(0)
    expected = logprobs({})
    is_text = [key for key in tensors if "layers." in key and "vision" not in key and "visual" not in key]
    first_of_each_kind = {key.split("layers.")[1].partition(".")[2]: key for key in sorted(is_text, reverse=True)}
    for key in first_of_each_kind.values():
        noise = torch.randint(2, tensors[key].shape) if tensors[key].numel() > 1 else 1
        edited = (tensors[key] + noise).to(tensors[key].dtype)
        assert (logprobs({key: edited}) - expected).abs().max() > 10 * TOLERANCE, key


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "gemma4 E2B", "gpt_oss"])
def test_the_memory_plan_counts_the_weights_that_are_loaded_and_no_others(published, reference, monkeypatch, name):
    source = ModelSource(published(name)[0], "float32")
    packed = []
    pack = reference.pack

    def counting(*parts, input_orders=None):
        matrix = pack(*parts, input_orders=input_orders)
        weights = matrix.weights
        is_quantized = isinstance(weights, Quantized)
        packed.append(weights.codes.numel() // 2 + weights.scales.nbytes if is_quantized else weights.nbytes)
        return matrix

    monkeypatch.setattr(reference, "pack", counting)
    target = source.load(reference, 16)
    assert source.footprint.num_bytes == sum(packed)
    packed.clear()
    source.self_draft().load(reference, 16, target=target)
    assert len(source.self_draft().footprint.matrices) == len(packed)


def test_mxfp4_stays_packed_and_a_nan_in_it_is_refused(published, tmp_path, cpu):
    folder, _ = published("gpt_oss")
    source = ModelSource(folder)
    assert source.dtype_name == "bfloat16"
    assert MXFP4 in source.footprint.formats
    assert MXFP4 not in source.self_draft().footprint.formats  # it shares those experts
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.experts.down_proj_scales"][0, 0, 0] = 255
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.experts\.down_proj holds a NaN"):
        real_engine(tmp_path, cpu)


@pytest.mark.parametrize(
    ("name", "changes", "error", "cause"),
    [
        ("qwen3_5", {"linear_conv_kernel_dim": 5}, NeedsTransformers, "convolution"),
        ("qwen3_5", {"linear_num_key_heads": 3}, StartupError, "must divide"),
        ("gemma4", {"use_bidirectional_attention": "all"}, NeedsTransformers, "is_causal"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, NeedsTransformers, "intermediate_size in"),
        ("gemma4", {"num_kv_shared_layers": 3}, StartupError, "shar"),
        ("gemma4 E2B", {"vocab_size_per_layer_input": 9}, NeedsTransformers, "per-layer embedding"),
        ("gemma4 with experts", {"top_k_experts": None}, StartupError, "top_k_experts"),
    ],
)
def test_a_part_that_is_not_implemented_is_never_guessed(tmp_path, name, changes, error, cause):
    config = CONFIGS[name] | {"text_config": CONFIGS[name]["text_config"] | changes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(error, match=cause):
        ModelSource(tmp_path)
