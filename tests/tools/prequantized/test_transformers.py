"""transformers' own FP8 and MXFP4 code, and its quantization configs."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoRoundConfig, AwqConfig, FbgemmFp8Config, FineGrainedFP8Config, GPTQConfig, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from freetoken.models.readers.prequantized import METHODS, read_quantization
from tests.support.dequantized import assert_weights_equal
from tests.support.models import edit_json, save_tiny_model

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    "settings", [{"weight_block_size": (128, 128)}, {"weight_block_size": None}, {"scale_fmt": "ue8m0"}], ids=str
)
def test_fp8(tmp_path, settings):
    save_tiny_model(tmp_path, family="qwen3_moe", num_experts=2, num_experts_per_tok=2, **SIZES)
    config = FineGrainedFP8Config(**settings)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    weights = {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= Fp8Quantize(quantizer).convert({name: tensors[name]})
        scales = tensors[f"{name}_scale_inv"]
        weights[name] = Fp8Dequantize(quantizer)._dequantize_one(tensors[name], scales, torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config=config.to_dict())
    assert_weights_equal(tmp_path, weights, {"FP8"})


def test_mxfp4(tmp_path):
    """Its quantizer needs a GPU, so the codes are random."""
    save_tiny_model(tmp_path, family="gpt_oss", intermediate_size=96, num_local_experts=4, **SIZES)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    weights = {}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        num_experts, num_inputs, num_outputs = tensors.pop(name).shape
        shape = (num_experts, num_outputs, num_inputs // 32)
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(100, 140, shape, dtype=torch.uint8)
        weights[name] = convert_moe_packed_tensors(blocks, scales).mT
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_weights_equal(tmp_path, weights, {"MXFP4"})


@pytest.mark.parametrize("config_class", [AutoRoundConfig, AwqConfig, FbgemmFp8Config, GPTQConfig, Mxfp4Config])
def test_a_config_as_transformers_saves_it(tmp_path, config_class):
    config = json.loads(json.dumps((GPTQConfig(bits=4) if config_class is GPTQConfig else config_class()).to_dict()))
    assert type(read_quantization(tmp_path, {"quantization_config": config})) is METHODS[config["quant_method"]]
