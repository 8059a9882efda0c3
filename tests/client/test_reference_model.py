import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from freetoken.client import reference_model
from freetoken.client.reference_model import ReferenceModel
from freetoken.errors import StartupError
from tests.support.models import edit_json, save_tiny_model
from tests.support.prequantized import SCHEMES, save_base_model, save_both_ways, save_checkpoint

CPU = torch.device("cpu")
TOKEN_IDS = [3 + 7 * i % 50 for i in range(70)]
TEXT = {
    "vocab_size": 131,
    "hidden_size": 72,  # its square root, Gemma's embedding scale, is not a bfloat16
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 130,
    "initializer_range": 0.15,
}
WINDOW = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
GEMMA4 = {"vocab_size_per_layer_input": 131, "hidden_size_per_layer_input": 8, "global_head_dim": 32}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
PIXTRAL = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
WRAPPERS = {
    "gemma4": {"text_config": TEXT | WINDOW | GEMMA4},
    "qwen3_5": {"text_config": TEXT | QWEN3_5, "vision_config": QWEN_VISION},
    "qwen3_vl": {"text_config": TEXT, "vision_config": QWEN_VISION},
    "mistral3": {"text_config": TEXT | {"model_type": "ministral3"}, "vision_config": PIXTRAL},
}


@pytest.fixture(autouse=True)
def tiny_matrices_are_large(monkeypatch):
    monkeypatch.setattr(reference_model, "_LARGE_WEIGHT_ELEMENTS", 2048)


def assert_matches_a_float32_copy(folder, auto_class, **kwargs):
    reference = ReferenceModel(folder, CPU, 256)
    logprobs = torch.from_numpy(reference.logprobs(TOKEN_IDS, 60))

    float32_copy = auto_class.from_pretrained(folder, dtype=torch.float32, **kwargs)
    with torch.no_grad():
        expected = float32_copy(torch.tensor([TOKEN_IDS]), use_cache=False).logits[0, -61:-1].log_softmax(-1)
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    assert {weight.dtype for weight in reference._model.parameters() if weight.numel() >= 2048} == {torch.bfloat16}


def assert_computes_alike(*folders):
    ours, expected = (ReferenceModel(folder, CPU, 256).logprobs(TOKEN_IDS, 60) for folder in folders)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_wrapped_model_computes_in_float32_from_16_bit_weights(tmp_path, model_type):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **WRAPPERS[model_type]))
    for name, weight in model.named_parameters():
        if not name.endswith("A_log"):  # Qwen3.5 is published with that in float32
            weight.data = weight.data.bfloat16()
    model.save_pretrained(tmp_path)
    assert_matches_a_float32_copy(tmp_path, AutoModelForImageTextToText)


def test_mxfp4_experts_are_dequantized(tmp_path):
    save_tiny_model(tmp_path, family="gpt_oss", **TEXT | WINDOW | {"hidden_size": 64, "num_local_experts": 4})
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        num_experts, num_inputs, num_outputs = tensors.pop(name).shape
        shape = (num_experts, num_outputs, num_inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})

    config = AutoConfig.from_pretrained(tmp_path)
    config.quantization_config["dequantize"] = True
    assert_matches_a_float32_copy(tmp_path, AutoModelForCausalLM, config=config)


@pytest.mark.parametrize("name", ["GPTQ, reordered", "FP8 by block", "compressed-tensors FP8 and NVFP4"])
def test_a_quantized_checkpoint_computes_as_its_float32_equal(tmp_path, name):
    quantized, dequantized, _ = save_both_ways(save_base_model(tmp_path / "base"), tmp_path, SCHEMES[name])
    assert_computes_alike(quantized, dequantized)


def test_a_quantized_model_in_a_wrapper_computes_as_its_float32_equal(tmp_path):
    config = AutoConfig.for_model("mistral3", **WRAPPERS["mistral3"], tie_word_embeddings=False)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    assert_computes_alike(*save_both_ways(tmp_path / "base", tmp_path, SCHEMES["FP8 by tensor"])[:2])


def test_gpt_oss_gets_its_quantized_experts_transposed(tmp_path):
    base = save_tiny_model(tmp_path / "base", family="gpt_oss", **TEXT | WINDOW | {"num_local_experts": 4})
    config, tensors = json.loads((base / "config.json").read_text()), load_file(base / "model.safetensors")
    stacks = [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    codes = {name: (64 * tensors[name]).to(torch.float8_e4m3fn) for name in stacks}
    scales = {f"{name}_weight_scale": torch.tensor(1 / 64) for name in stacks}
    quantized_config = config | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
    assert_computes_alike(
        save_checkpoint(tmp_path / "quantized", quantized_config, tensors | codes | scales),
        save_checkpoint(tmp_path / "plain", config, tensors | {name: codes[name].float() / 64 for name in stacks}),
    )


def test_dequantized_weights_that_do_not_fit_in_memory_are_rounded(tmp_path, monkeypatch, capsys):
    quantized, _, _ = save_both_ways(save_base_model(tmp_path / "base"), tmp_path, SCHEMES["AWQ"])
    monkeypatch.setattr(reference_model, "available_host_memory", lambda: 2_000_000)
    weights = ReferenceModel(quantized, CPU, 256)._model.parameters()
    assert {weight.dtype for weight in weights if weight.numel() >= 2048} == {torch.bfloat16}
    assert "rounded to bfloat16" in capsys.readouterr().err


def test_a_missing_tensor_is_refused_and_not_filled_with_random_numbers(tmp_path):
    save_tiny_model(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=4)
    with pytest.raises(StartupError, match=r"has no tensor model\.layers\.3\."):
        ReferenceModel(tmp_path, CPU, 256)
