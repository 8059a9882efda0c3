"""Checkpoints that NVIDIA's Model Optimizer exported, against its own dequantization."""

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from freetoken.errors import StartupError
from freetoken.models.loading import ModelSource
from tests.support.dequantized import assert_weights_equal
from tests.support.models import edit_json

CASES = {
    "FP8_DEFAULT_CFG": "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN_CFG": "FP8",
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": "FP8",
    "MXFP8_DEFAULT_CFG": "FP8",
    "NVFP4_DEFAULT_CFG": "NVFP4",
    "MXFP4_DEFAULT_CFG": "MXFP4",
}


def export(source, folder, config_name, calibration_ids):
    model = AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, getattr(mtq, config_name), lambda model: model(calibration_ids))
    export_hf_checkpoint(model, export_dir=folder)


def dequantize(codes, scales, global_scale):
    shape = torch.Size([len(codes), codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)])
    if global_scale is not None:
        tensor = NVFP4QTensor(shape, torch.float32, codes)
        return tensor.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})
    if codes.dtype == torch.uint8:
        return MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scales, block_sizes={-1: 32})
    if scales.dtype == torch.uint8:
        return MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scales)
    tensor = FP8QTensor(shape, torch.float32, codes)
    if scales.dim() == 4:
        return tensor.dequantize(scale=scales[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scales.reshape(-1, 1))


def dequantized_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    return {
        name: dequantize(codes, tensors[f"{name}_scale"], tensors.get(f"{name}_scale_2"))
        for name, codes in tensors.items()
        if f"{name}_scale" in tensors
    }


@pytest.mark.parametrize("config_name", CASES)
def test_a_dense_model(dense, tmp_path, calibration_ids, config_name):
    export(dense, tmp_path, config_name, calibration_ids)
    weights = dequantized_weights(tmp_path)
    assert_weights_equal(tmp_path, weights, {CASES[config_name]})
    edit_json(tmp_path / "config.json", quantization_config=None)  # which leaves hf_quant_config.json
    assert_weights_equal(tmp_path, weights, {CASES[config_name]})


@pytest.mark.parametrize("config_name", ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"])
def test_experts(moe, tmp_path, calibration_ids, config_name):
    export(moe, tmp_path, config_name, calibration_ids)
    weights = dequantized_weights(tmp_path)
    assert "model.layers.0.mlp.experts.2.down_proj.weight" in weights
    assert_weights_equal(tmp_path, weights, {CASES[config_name]})


def test_scales_for_the_inputs_are_refused(dense, tmp_path, calibration_ids):
    export(dense, tmp_path, "INT8_SMOOTHQUANT_CFG", calibration_ids)
    with pytest.raises(StartupError, match="W8A8_SQ_PER_CHANNEL is not supported"):
        ModelSource(tmp_path)
