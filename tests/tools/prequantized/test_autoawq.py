"""Layers that AutoAWQ packed, against its own dequantization. Its search for scales needs an older transformers."""

import pytest
import torch
from awq.models._config import AwqConfig
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.module import get_named_linears
from awq.utils.packing_utils import dequantize_gemm
from transformers import AutoModelForCausalLM

from tests.support.dequantized import assert_weights_equal
from tests.support.models import edit_json


@pytest.mark.parametrize("group_size", [32, 128])
def test_a_dense_model(dense, tmp_path, group_size):
    model = AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float16)
    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    vars(quantizer).update(w_bit=4, group_size=group_size, zero_point=True, version="gemm")
    quantizer._apply_quant(model.model, get_named_linears(model.model))
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=AwqConfig(q_group_size=group_size).to_transformers_dict())

    weights = {
        f"{name}.weight": dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, group_size).T
        for name, module in model.named_modules()
        if hasattr(module, "qweight")
    }
    assert_weights_equal(tmp_path, weights, {"AWQ"})
