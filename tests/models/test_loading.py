"""What start-up does with a checkpoint that is damaged, unsupported or too large."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from freetoken.errors import NeedsTransformers, StartupError
from freetoken.models.generation import load_generation_config
from freetoken.models.loading import ModelSource
from tests.support.engine import real_engine
from tests.support.models import TINY_VOCAB, edit_json


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_eos_ids_come_from_both_config_files(folder):
    edit_json(folder / "config.json", eos_token_id=0)
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9, 10**6])
    assert load_generation_config(folder, TINY_VOCAB).eos_token_ids == {0, 7, 9}


@pytest.mark.parametrize(
    ("checkpoint_dtype", "requested", "expected"),
    [("float16", "auto", "float16"), (None, "auto", "float32"), ("float16", "bfloat16", "bfloat16")],
)
def test_the_dtype_defaults_to_that_of_the_checkpoint(folder, checkpoint_dtype, requested, expected):
    edit_json(folder / "config.json", dtype=checkpoint_dtype)
    assert ModelSource(folder, requested).dtype_name == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": None}, "has no tensor"),
        ({"model_type": "unheard_of"}, "cannot load the model .*unheard_of"),
        ({"attention_bias": True}, "no tensor .*q_proj.bias"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"num_key_value_heads": 0}, "num_key_value_heads must be a positive integer"),
        ({"head_dim": 3}, "head_dim must be even"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"rope_parameters": {"rope_type": "longrope", "long_factor": [1], "short_factor": [1]}}, "6 numbers"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5}}, "partial_rotary"),
        ({"rope_parameters": {"rope_theta": -1.0}}, "rope_theta"),
        ({"rope_scaling": "linear"}, "rope_parameters"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"intermediate_size": 99}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 2}, "more layers"),
        ({"num_hidden_layers": 4}, "no tensor model.layers.3"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        real_engine(folder)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "gemma2"}, "its model_type is 'gemma2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "its architecture is"),
        ({"hidden_act": "relu"}, "its activation is 'relu'"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "its RoPE scaling is 'proportional'"),
        ({"model_type": "qwen2", "architectures": None, "layer_types": ["chunked_attention"] * 3}, "layers of type"),
    ],
)
def test_a_model_that_the_decoder_cannot_run_is_left_to_transformers(folder, changes, reason):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(NeedsTransformers, match=reason):
        ModelSource(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_loading_never_holds_two_copies_of_the_weights(smol):
    script = f"""
import pathlib, re
from freetoken.kernels.cpu import CpuKernels
from freetoken.models.loading import ModelSource

def peak_bytes():
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) * 1024

source = ModelSource({str(smol)!r})
weight_bytes = source.footprint.num_bytes
before = peak_bytes()
source.load(CpuKernels(1), 16)
print((peak_bytes() - before) / weight_bytes)
"""
    assert 0.9 < float(subprocess.check_output([sys.executable, "-c", script])) < 1.3


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(StartupError, match=name):
        real_engine(folder)
    path.unlink()
    with pytest.raises(StartupError, match=name):
        real_engine(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": 257}, "more than the model's 256"),
        ({"max_model_len": 200, "kv_cache_tokens": 100}, "raise --kv-cache-tokens"),
        ({"kv_cache_tokens": 10**13}, "not enough memory"),
    ],
)
def test_limits_that_cannot_be_met_are_refused(tiny, settings, cause):
    with pytest.raises(StartupError, match=cause):
        real_engine(tiny, **settings)


def test_a_small_kv_cache_shortens_the_context_with_a_warning(tiny, caplog):
    assert real_engine(tiny, kv_cache_tokens=100).scheduler.config.max_model_len == 100
    assert "context is cut from 256" in caplog.text


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_weight_that_quantizing_would_hide_is_refused_by_name(folder, quantization, value):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][57, 33] = value
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"model\.layers\.1\.mlp\.up_proj\.weight holds a NaN or an infinity"):
        real_engine(folder, quantization=quantization)
