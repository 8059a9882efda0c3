"""Checkpoints that GPTQModel wrote, against the weights that it loads from them."""

import pytest
import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear

from freetoken.models.checkpoint import Checkpoint
from freetoken.models.hf_config import read_hf_config
from tests.support.dequantized import assert_weights_equal
from tests.support.models import edit_json

CASES = {
    "v1, symmetric": {"bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    "v1, reordered": {"bits": 4, "group_size": 32, "sym": False, "desc_act": True},
    "v2, 8 bits by channel": {"bits": 8, "group_size": -1, "sym": False, "desc_act": False, "format": "gptq_v2"},
    "v1, mixed": {
        "bits": 3,
        "group_size": 64,
        "sym": False,
        "desc_act": False,
        "dynamic": {".*k_proj": {"bits": 8, "group_size": 32}, ".*v_proj": {"bits": 2}, "-:.*o_proj": {}},
    },
}


@pytest.mark.parametrize("name", CASES)
def test_a_dense_model(dense, tmp_path, calibration_ids, monkeypatch, name):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # it needs two, and takes half the cores by default
    monkeypatch.chdir(tmp_path)  # where it writes logs
    config = QuantizeConfig(
        device="cpu", offload_to_disk=False, pack_impl="original", act_group_aware=False, **CASES[name]
    )
    model = GPTQModel.load(str(dense), config)
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration_ids.tolist()]
    model.quantize(rows, backend=BACKEND.TORCH)
    model.save(str(tmp_path))

    loaded = GPTQModel.load(str(tmp_path), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    weights = {
        f"{module_name}.weight": module.dequantize_weight().T
        for module_name, module in loaded.named_modules()
        if isinstance(module, TorchLinear)
    }
    assert_weights_equal(tmp_path, weights, {"GPTQ"})
    checkpoint = Checkpoint.open(tmp_path, read_hf_config(tmp_path))
    matrix = checkpoint.matrix("model.layers.0.self_attn.q_proj.weight", 256, 256)
    assert (matrix.input_order is not None) == CASES[name]["desc_act"]
    edit_json(tmp_path / "config.json", quantization_config=None)  # which leaves quantize_config.json
    assert_weights_equal(tmp_path, weights, {"GPTQ"})
