"""Pre-quantized safetensors checkpoints. tests/tools/prequantized has those that the formats' own tools write."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from freetoken.errors import StartupError
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.hf_config import read_hf_config
from freetoken.models.loading import ModelSource
from tests.support import prequantized
from tests.support.dequantized import assert_weights_equal, quantized_format_names
from tests.support.engine import oracle, real_engine
from tests.support.models import FAMILIES, TINY_VOCAB, edit_json, save_tiny_model
from tests.support.prequantized import SCHEMES, compressed_tensors, save_base_model, save_both_ways, save_checkpoint
from tests.support.requests import request, run

CPU = torch.device("cpu")
UP = "model.layers.0.mlp.up_proj"
PROMPT = [(7 * index) % TINY_VOCAB for index in range(20)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    return cache(lambda name: save_both_ways(base, tmp_path_factory.mktemp("saved"), SCHEMES[name]))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name)[0], tmp_path / "copy")


def open_checkpoint(folder):
    return Checkpoint.open(folder, read_hf_config(folder))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_checkpoint(folder, json.loads((folder / "config.json").read_text()), tensors)


@pytest.fixture
def unrounded(reference, monkeypatch):
    """The reference kernels without their rounding of activations, which could hide a small error in the weights."""
    monkeypatch.setattr("freetoken.kernels.reference.fake_quantize_activations", lambda x, weight_format: x)
    return reference


def assert_same_replies(quantized, dequantized, kernels, format_names):
    engines = [real_engine(folder, kernels, dtype="float32") for folder in (quantized, dequantized)]
    assert quantized_format_names(engines[0].executor.runner.decoder.packer.footprint) == format_names
    ours, expected = (run(engine, request(0, PROMPT, max_tokens=3, logprobs=1))[0] for engine in engines)
    assert ours.tokens == expected.tokens
    assert [each.chosen for each in ours.logprobs] == pytest.approx(
        [each.chosen for each in expected.logprobs], abs=1e-4
    )


@pytest.mark.parametrize("name", SCHEMES)
def test_the_weights_are_those_that_were_packed_whichever_rows_are_read(saved, name):
    folder, _, weights = saved(name)
    assert_weights_equal(folder, weights, SCHEMES[name].format_names)
    checkpoint = open_checkpoint(folder)
    for weight_name in (f"{UP}.weight", "model.layers.0.self_attn.q_proj.weight"):
        weight = weights[weight_name]
        for rows in (slice(125, 133), slice(3, None, 2), slice(7, 8), torch.tensor([170, 0, 9, 9])):
            assert checkpoint.matrix(weight_name, *weight.shape)[rows].dense().equal(weight[rows])


@pytest.mark.parametrize("name", SCHEMES)
def test_it_replies_as_the_same_model_saved_dequantized(saved, unrounded, name):
    quantized, dequantized, _ = saved(name)
    assert_same_replies(quantized, dequantized, unrounded, SCHEMES[name].format_names)


@pytest.mark.parametrize("name", SCHEMES)
def test_drafts_and_batching_change_no_bit(saved, cpu, name):
    folder = saved(name)[0]
    controls = {"max_tokens": 16, "logprobs": 3, "temperature": 1.0}
    requests = [request(uid, PROMPT[5 * uid :], seed=uid, **controls) for uid in range(3)]
    plain = real_engine(folder, cpu)
    expected = [run(plain, msg)[0] for msg in requests]
    drafts = oracle(requests, expected, right=0.7, length=5, vocab=TINY_VOCAB)
    engine = real_engine(folder, cpu, drafts, max_num_batched_tokens=17)
    results = run(engine, *requests)
    assert [(each.tokens, each.logprobs) for each in results] == [(each.tokens, each.logprobs) for each in expected]
    assert sum(each.accepted for each in results) > 0 and sum(each.rejected for each in results) > 0
    assert quantized_format_names(engine.executor.runner.decoder.packer.footprint) == SCHEMES[name].format_names


@pytest.mark.parametrize("family", ["phi3", "mixtral", "qwen3_5_moe_text", "gemma4_text", "gpt_oss"])
def test_families_with_layers_of_other_kinds(tmp_path, unrounded, family):
    scheme = SCHEMES["FBGEMM"]
    base = save_tiny_model(tmp_path / "base", family=family, **FAMILIES[family])
    quantized, dequantized, _ = save_both_ways(base, tmp_path, scheme)
    assert_same_replies(quantized, dequantized, unrounded, scheme.format_names)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("scheme_name", "pack"),
    [
        ("FP8 by block", lambda shape: prequantized.fp8(shape, (128, 128), key="scale_inv")),
        ("ModelOpt", lambda shape: prequantized.nvfp4(shape, is_modelopt=True)),
    ],
)
def test_experts_that_are_stacked_either_way(base, tmp_path, unrounded, scheme_name, pack, is_transposed):
    experts = "model.layers.1.mlp.experts"
    config = json.loads((base / "config.json").read_text())
    plain = {name: tensor for name, tensor in load_file(base / "model.safetensors").items() if experts not in name}
    parts, weights = {}, {}
    for name, shape in {f"{experts}.gate_up_proj": (192, 160), f"{experts}.down_proj": (160, 96)}.items():
        all_stored, all_weights = zip(*(pack(shape) for _ in range(3)), strict=True)
        weights[name] = torch.stack(all_weights)
        for key in all_stored[0]:
            stack = torch.stack([stored[key] for stored in all_stored])
            parts[name if key == "weight" else f"{name}_{key}"] = (
                stack.mT if is_transposed and stack.dim() == 3 else stack
            )
    quantized_config = config | {"quantization_config": SCHEMES[scheme_name].config}
    quantized = save_checkpoint(tmp_path / "quantized", quantized_config, plain | parts)
    format_names = {"FP8" if scheme_name == "FP8 by block" else "NVFP4"}
    assert_weights_equal(quantized, weights, format_names)
    assert_same_replies(
        quantized, save_checkpoint(tmp_path / "plain", config, plain | weights), unrounded, format_names
    )


@pytest.mark.parametrize(
    ("name", "bits_per_weight"), [("AWQ", 4.1875), ("GPTQ, symmetric", 4.125), ("FP8 by tensor", 8.0625)]
)
def test_a_format_keeps_its_size(saved, name, bits_per_weight):
    assert open_checkpoint(saved(name)[0]).matrix(f"{UP}.weight", 288, 160).bits_per_weight == bits_per_weight


@pytest.mark.parametrize(
    ("name", "stored_type", "storage"),
    [("AutoRound", "GPTQ at 3 bits", "GPTQ"), ("groups of 16", "W4A16 in groups of 16", "torch.float32")],
)
def test_what_no_kernel_runs_is_widened_and_logged(saved, reference, caplog, name, stored_type, storage):
    decoder = ModelSource(saved(name)[0]).load(reference, 16)
    assert f"No kernel runs {stored_type} as it is stored" in caplog.text
    assert storage in map(str, decoder.packer.footprint.formats)


@pytest.mark.parametrize(
    ("name", "file_name", "config"),
    [
        ("GPTQ, reordered", "quantize_config.json", {"bits": 4, "group_size": 64, "sym": False, "desc_act": True}),
        ("AWQ", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
        ("ModelOpt", "hf_quant_config.json", {"quantization": SCHEMES["ModelOpt"].config}),
    ],
)
def test_a_config_in_a_file_of_its_own(saved, copied, name, file_name, config):
    folder = copied(name)
    edit_json(folder / "config.json", drop=["quantization_config"])
    (folder / file_name).write_text(json.dumps(config))
    if file_name == "quantize_config.json":
        (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    assert_weights_equal(folder, saved(name)[2], SCHEMES[name].format_names)


W4A16 = compressed_tensors("pack-quantized", {"num_bits": 4, "group_size": 128})
ROTATION = {"config_groups": {"R4": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method 'bitsandbytes' is not supported"),
        ({"quant_method": "gptq", "bits": "four"}, r"bad value.*\$\.bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin layout"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "marlin layout"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotated"),
        ({"quant_method": "gptq", "adapter": {"name": "lora"}}, "adapter"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv layout"),
        ({"quant_method": "awq", "bits": 8}, "AWQ at 8 bits"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "'mx_fp'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "GPTQModel's FP8"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ is not supported"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ is not"),
        (W4A16 | {"format": "marlin-24"}, "'marlin-24' is not supported"),
        (W4A16 | {"format": "dense"}, "'dense' is not supported"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (W4A16 | {"transform_config": ROTATION}, "'R4', which rotates activations"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(base, tmp_path, config, cause):
    edit_json(shutil.copyfile(base / "config.json", tmp_path / "config.json"), quantization_config=config)
    with pytest.raises(StartupError, match=cause) as refusal:
        ModelSource(tmp_path)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
        ({"model_type": "olmoe", "architectures": None}, "cannot run pre-quantized, as its model_type is 'olmoe'"),
        ({"quantization_config": None}, "is stored as float8_e4m3fn, but the checkpoint has no quantization_config"),
        ({"intermediate_size": 256}, r"gate_proj.weight has shape \[288, 160\]"),
    ],
)
def test_a_model_that_does_not_fit_its_quantization_is_refused(copied, changes, cause):
    folder = copied("FP8 by block")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        _ = ModelSource(folder).footprint


def test_quantized_weights_that_are_not_in_safetensors_files_are_refused(copied):
    folder = copied("AWQ")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"pre-quantized.*safetensors"):
        real_engine(folder)


@pytest.mark.parametrize(
    ("name", "key", "change", "cause"),
    [
        ("FP8 by block", "weight_scale_inv", None, "has no tensor"),
        ("FP8 by block", "weight_scale_inv", lambda scales: scales.T, r"has shape \[2, 3\], but .* implies \[3, 2\]"),
        ("FP8 by block", "weight", lambda codes: codes.to(torch.float8_e5m2), "is stored as float8_e5m2"),
        ("FP8 by block", "weight", lambda codes: codes.flatten(), "2 or 3 dimensions"),
        ("AWQ", "qzeros", None, "has no tensor"),
        ("AWQ", "scales", lambda scales: scales[:1], r"has shape \[1, 288\], but .* implies \[2, 288\]"),
        ("GPTQ, symmetric", "qzeros", lambda words: words + 0x11111111, "does not fit the config's `sym`"),
        ("GPTQ, symmetric", "qzeros", lambda words: words[:, :-1], "36 columns"),
        ("GPTQ, reordered", "g_idx", None, "has no tensor"),
        ("GPTQ, reordered", "g_idx", lambda groups: groups[1:], r"implies \[160\]"),
        ("GPTQ, reordered", "g_idx", lambda groups: groups.clamp(max=1), "unequal sizes"),
        ("W4A16 and W8A16", "weight_zero_point", None, "has no tensor"),
        ("W4A16 and W8A16", "weight_g_idx", None, "has no tensor"),
        ("W4A16 and W8A16", "weight_packed", lambda words: words[:, 1:], r"implies \[288, 20\] or \[288, 40\]"),
        ("compressed-tensors FP8 and NVFP4", "weight_global_scale", None, "has no tensor"),
        ("ModelOpt", "weight_scale_2", None, "has no tensor"),
        ("ModelOpt", "pre_quant_scale", lambda _: torch.ones(160), "may change what"),
        ("AWQ", "lora_A.weight", lambda _: torch.ones(4, 160), "may change what"),
    ],
)
def test_a_missing_wrong_or_unknown_tensor_is_named_before_any_weight_is_packed(copied, name, key, change, cause):
    def edit(tensors):
        stored = tensors.pop(f"{UP}.{key}", None)
        if change:
            tensors[f"{UP}.{key}"] = change(stored)

    folder = copied(name)
    edit_tensors(folder, edit)
    with pytest.raises(StartupError, match=cause) as refusal:
        _ = ModelSource(folder).footprint
    assert f"{UP}.{key}" in str(refusal.value)


@pytest.mark.parametrize(("name", "key"), [("FP8 by block", "weight"), ("AWQ", "scales"), ("ModelOpt", "weight_scale")])
def test_a_nan_is_refused(copied, reference, name, key):
    folder = copied(name)
    edit_tensors(folder, lambda tensors: tensors[f"{UP}.{key}"][1, 1].fill_(torch.nan))
    with pytest.raises(StartupError, match=f"{UP}.weight holds a NaN"):
        real_engine(folder, reference)


def test_a_header_is_parsed_once_and_tensors_need_not_be_aligned(tmp_path):
    path = save_tiny_model(tmp_path) / "model.safetensors"
    expected = load_file(path)["model.norm.weight"].clone()
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    checkpoint = open_checkpoint(tmp_path)
    path.write_bytes(bytes(8 + size + 1) + data[8 + size :])
    assert checkpoint.read("model.norm.weight", *expected.shape).equal(expected)
