"""Checkpoints that llm-compressor wrote, against compressed-tensors' own decompression."""

import pytest
import torch
from compressed_tensors.compressors import decompress_module
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import QuIPModifier, SpinQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from freetoken.errors import StartupError
from freetoken.models.loading import ModelSource
from tests.support.dequantized import assert_weights_equal

IGNORE = ["lm_head", "re:.*mlp.gate$"]


def integers(num_bits, targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": {"num_bits": num_bits, "type": "int", **weights}}


MIXED = {
    "a": integers(4, ["re:.*q_proj"], group_size=128, strategy="group"),
    "b": integers(8, ["re:.*k_proj"], group_size=64, strategy="group", symmetric=False),
    "c": preset_name_to_scheme("FP8_DYNAMIC", ["re:.*o_proj"]),
    "d": preset_name_to_scheme("NVFP4A16", ["re:.*down_proj"]),
}
CASES = {
    "FP8": ({"scheme": "FP8"}, {"FP8"}),
    "FP8_DYNAMIC": ({"scheme": "FP8_DYNAMIC"}, {"FP8"}),
    "FP8_BLOCK": ({"scheme": "FP8_BLOCK"}, {"FP8"}),
    "MXFP8": ({"scheme": "MXFP8"}, {"FP8"}),
    "W4A16": ({"scheme": "W4A16"}, {"W4A16"}),
    "W4A16_ASYM": ({"scheme": "W4A16_ASYM"}, {"W4A16"}),
    "W8A16": ({"scheme": "W8A16"}, {"W8A16"}),
    "W8A8": ({"scheme": "W8A8"}, {"W8A16"}),
    "NVFP4": ({"scheme": "NVFP4"}, {"NVFP4"}),
    "NVFP4A16": ({"scheme": "NVFP4A16"}, {"NVFP4"}),
    "MXFP4": ({"scheme": "MXFP4"}, {"MXFP4"}),
    "3 bits": ({"config_groups": {"a": integers(3, group_size=64, strategy="group", symmetric=False)}}, {"W4A16"}),
    "6 bits": ({"config_groups": {"a": integers(6, strategy="channel")}}, {"W8A16"}),
    "by tensor": ({"config_groups": {"a": integers(4, strategy="tensor", symmetric=False)}}, {"W4A16"}),
    "groups of 16": ({"config_groups": {"a": integers(4, group_size=16, strategy="group")}}, set()),
    "mixed": ({"config_groups": MIXED}, {"W4A16", "W8A16", "FP8", "NVFP4"}),
    "KV scales": ({"scheme": "FP8", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}, {"FP8"}),
}


def quantize(source, folder, recipe, calibration_ids):
    """Saves the checkpoint, and returns the weights that its compressed modules stand for."""
    model = AutoModelForCausalLM.from_pretrained(source)
    rows = {"input_ids": calibration_ids.tolist(), "attention_mask": torch.ones_like(calibration_ids).tolist()}
    tokenizer = AutoTokenizer.from_pretrained(source)
    dataset = Dataset.from_dict(rows)
    oneshot(model, processor=tokenizer, recipe=recipe, dataset=dataset, num_calibration_samples=len(dataset))
    model.save_pretrained(folder, save_compressed=True)
    weights = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and hasattr(module, "weight_scale"):
            assert not hasattr(module, "weight") or module.weight.itemsize == 1
            decompress_module(module)
            weights[f"{name}.weight"] = module.weight.detach()
    return weights


@pytest.mark.parametrize("name", CASES)
def test_a_dense_model(dense, tmp_path, calibration_ids, name):
    settings, format_names = CASES[name]
    recipe = QuantizationModifier(ignore=IGNORE, **settings)
    assert_weights_equal(tmp_path, quantize(dense, tmp_path, recipe, calibration_ids), format_names)


@pytest.mark.parametrize("name", ["FP8_BLOCK", "W4A16_ASYM", "NVFP4A16"])
def test_experts(moe, tmp_path, calibration_ids, name):
    settings, format_names = CASES[name]
    weights = quantize(moe, tmp_path, QuantizationModifier(ignore=IGNORE, **settings), calibration_ids)
    assert "model.layers.0.mlp.experts.2.down_proj.weight" in weights
    assert_weights_equal(tmp_path, weights, format_names)


def test_rotations_that_are_fused_into_the_weights_are_served(dense, tmp_path, calibration_ids):
    recipe = [SpinQuantModifier(rotations=["R1", "R2"]), QuantizationModifier(ignore=IGNORE, scheme="W4A16")]
    assert_weights_equal(tmp_path, quantize(dense, tmp_path, recipe, calibration_ids), {"W4A16"})


def test_rotations_of_activations_are_refused(dense, tmp_path, calibration_ids):
    recipe = [QuIPModifier(transform_block_size=64), QuantizationModifier(ignore=IGNORE, scheme="W4A16")]
    quantize(dense, tmp_path, recipe, calibration_ids)
    with pytest.raises(StartupError, match="rotates activations"):
        ModelSource(tmp_path)
