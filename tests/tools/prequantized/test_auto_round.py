"""Checkpoints that AutoRound exported, against what its layers compute."""

import json

import pytest
import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoRoundConfig

from tests.support.dequantized import assert_weights_equal

# The export format, whether it is symmetric, the packing format that this gives, and ours.
CASES = [
    ("auto_round", True, "auto_round:auto_gptq", "GPTQ"),
    ("auto_round", False, "auto_round:auto_awq", "AWQ"),
    ("auto_round:gptqmodel", False, "auto_round:gptqmodel", "GPTQ"),
    ("auto_gptq", True, None, "GPTQ"),
    ("auto_awq", True, None, "AWQ"),
]


@pytest.mark.parametrize(("export_format", "sym", "packing_format", "format_name"), CASES)
def test_a_dense_model(dense, tmp_path, export_format, sym, packing_format, format_name):
    layer_config = {"k_proj": {"bits": 8}} if format_name == "GPTQ" else None
    settings = {"bits": 4, "group_size": 64, "sym": sym, "iters": 0, "disable_opt_rtn": True}
    quantizer = AutoRound(str(dense), layer_config=layer_config, disable_model_free=True, **settings)
    quantizer.quantize_and_save(str(tmp_path), format=export_format)
    (config_path,) = tmp_path.rglob("config.json")
    assert json.loads(config_path.read_text())["quantization_config"].get("packing_format") == packing_format

    loading = {"dtype": torch.float16, "quantization_config": AutoRoundConfig(backend="torch")}
    model = AutoModelForCausalLM.from_pretrained(config_path.parent, **loading)
    weights = {
        f"{name}.weight": module(torch.eye(64 * len(module.scales), dtype=torch.float16)).T
        for name, module in model.named_modules()
        if hasattr(module, "qweight")
    }
    assert_weights_equal(config_path.parent, weights, {format_name})
