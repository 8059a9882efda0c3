"""Random checkpoints in each pre-quantized layout, packed without the readers' code.

A packer takes a weight's shape, and returns its stored tensors by key and the float32 weight that they stand for.
"""

import json
import re
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import save_tiny_model

MAGNITUDE = 0.1  # of the largest weights


def save_base_model(folder):
    """A dense layer and a layer of experts. Most widths end in a part of a block of 128."""
    sizes = {"hidden_size": 160, "intermediate_size": 288, "moe_intermediate_size": 96, "head_dim": 32}
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "mlp_only_layers": [0]}
    return save_tiny_model(folder, family="qwen3_moe", num_hidden_layers=2, initializer_range=0.06, **sizes, **experts)


def to_words(codes, bits):
    """Int32 words along the last dimension, filled from their lowest bit."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1).astype(np.uint8)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4"))


def random_scales(shape, tile, magnitude, dtype):
    counts = [-(-size // (length or size)) for size, length in zip(shape, tile, strict=True)]
    return (magnitude * (0.5 + torch.rand(counts))).to(dtype)


def spread(values, shape, tile):
    """A tile's length of None stands for the whole dimension."""
    rows, columns = (torch.arange(size) // (length or size) for size, length in zip(shape, tile, strict=True))
    return values.float()[rows][:, columns]


def fp8(shape, tile, key="weight_scale", dtype=torch.float32, squeeze=False, others=()):
    codes = (torch.rand(shape) * 896 - 448).to(torch.float8_e4m3fn)
    scales = random_scales(shape, tile, MAGNITUDE / 448, dtype)
    stored = scales.view(torch.uint8) if dtype == torch.float8_e8m0fnu else scales
    tensors = {"weight": codes, key: stored.squeeze() if squeeze else stored}
    return tensors | {name: torch.tensor(3.0) for name in others}, codes.float() * spread(scales, shape, tile)


def _fp4(shape):
    codes = torch.randint(16, shape)
    sign, exponent, mantissa = codes >> 3, codes >> 1 & 3, codes & 1
    values = (1 - 2 * sign) * torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), values


def mxfp4(shape, key="weight_packed"):
    pairs, values = _fp4(shape)
    exponents = torch.randint(119, 123, (shape[0], shape[1] // 32))
    scales = spread(2.0 ** (exponents - 127), shape, (1, 32))
    return {key: pairs, "weight_scale": exponents.to(torch.uint8)}, values * scales


def nvfp4(shape, is_modelopt):
    pairs, values = _fp4(shape)
    scales = random_scales(shape, (1, 16), 200, torch.float8_e4m3fn)
    factor = (0.5 + torch.rand(())) * MAGNITUDE / 1200
    if is_modelopt:
        tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.tensor(3.0)}
        return tensors, values * (spread(scales, shape, (1, 16)) * factor)
    divisor = 1 / factor[None]
    tensors = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": divisor}
    return tensors | {"input_global_scale": torch.ones(1)}, values * (spread(scales, shape, (1, 16)) / divisor)


def _integers(shape, bits, group_size, is_symmetric, is_reordered, dtype):
    codes = torch.randint(1 << bits, shape)
    scales = random_scales(shape, (1, group_size), MAGNITUDE / (1 << (bits - 1)), dtype)
    zeros = torch.full(scales.shape, 1 << (bits - 1)) if is_symmetric else torch.randint(1 << bits, scales.shape)
    groups = (torch.randperm(shape[1]) if is_reordered else torch.arange(shape[1])) // (group_size or shape[1])
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales.float()[:, groups]


def awq(shape, group_size=128):
    codes, scales, zeros, _, weight = _integers(shape, 4, group_size, False, False, torch.float16)

    def interleaved(values):
        return to_words(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, weight


def gptq(shape, bits, group_size, version=1, is_symmetric=False, is_reordered=False):
    codes, scales, zeros, groups, weight = _integers(shape, bits, group_size, is_symmetric, is_reordered, torch.float16)
    zero_words = to_words(zeros.T, bits)
    if version == 1 and bits == 3:
        zero_words = to_words((zeros.T - 1) % 8, bits)
    elif version == 1:
        zero_words -= to_words(torch.ones_like(zeros.T), bits)
    return {"qweight": to_words(codes, bits).T, "qzeros": zero_words, "scales": scales.T, "g_idx": groups}, weight


def packed_integers(shape, bits, group_size, is_symmetric=True, is_reordered=False):
    codes, scales, zeros, groups, weight = _integers(
        shape, bits, group_size, is_symmetric, is_reordered, torch.bfloat16
    )
    tensors = {"weight_packed": to_words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    if not is_symmetric:
        tensors["weight_zero_point"] = to_words(zeros.T, bits).T
    return tensors | ({"weight_g_idx": groups} if is_reordered else {}), weight


def signed_bytes(shape):
    codes, scales, zeros, _, weight = _integers(shape, 8, None, False, False, torch.float32)
    tensors = {"weight": (codes - 128).char(), "weight_scale": scales, "weight_zero_point": (zeros - 128).char()}
    return tensors, weight


class Scheme(NamedTuple):
    config: dict
    pack: object  # or one for attention and one for the rest
    format_names: set


def compressed_tensors(format_name, *all_weights):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": weights} for i, weights in enumerate(all_weights)}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}


def _ints(bits, group_size, **others):
    strategy = "group" if group_size else "channel"
    return {"type": "int", "num_bits": bits, "strategy": strategy, "group_size": group_size, **others}


def _floats(bits, strategy, **others):
    return {"type": "float", "num_bits": bits, "strategy": strategy, **others}


def _gptq(bits, group_size, sym, **others):
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, **others}


SCHEMES = {
    "FP8 by block": Scheme(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        partial(fp8, tile=(128, 128), key="weight_scale_inv"),
        {"FP8"},
    ),
    "FP8 by tensor": Scheme(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        partial(
            fp8,
            tile=(None, None),
            key="weight_scale_inv",
            dtype=torch.bfloat16,
            squeeze=True,
            others=["activation_scale"],
        ),
        {"FP8"},
    ),
    "FBGEMM": Scheme({"quant_method": "fbgemm_fp8"}, partial(fp8, tile=(1, None), others=["input_scale_ub"]), {"FP8"}),
    "AWQ": Scheme({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}, awq, {"AWQ"}),
    "GPTQ, symmetric": Scheme(_gptq(4, 128, True), partial(gptq, bits=4, group_size=128, is_symmetric=True), {"GPTQ"}),
    "GPTQ, reordered": Scheme(
        _gptq(4, 64, False, desc_act=True), partial(gptq, bits=4, group_size=64, is_reordered=True), {"GPTQ"}
    ),
    "GPTQ v2 by channel": Scheme(
        _gptq(8, -1, False, checkpoint_format="gptq_v2"), partial(gptq, bits=8, group_size=None, version=2), {"GPTQ"}
    ),
    "GPTQ at 3 and 2 bits": Scheme(
        _gptq(2, 96, True, dynamic={".*attn.*": {"bits": 3, "sym": False}}),
        (partial(gptq, bits=3, group_size=96), partial(gptq, bits=2, group_size=96, is_symmetric=True)),
        {"GPTQ"},
    ),
    "AutoRound": Scheme(
        {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 3, "group_size": 64}
        | {"sym": True, "extra_config": {".*attn.*": {"bits": 8, "group_size": 32}, "lm_head": {"bits": 16}}},
        (
            partial(gptq, bits=8, group_size=32, is_symmetric=True),
            partial(gptq, bits=3, group_size=64, is_symmetric=True),
        ),
        {"GPTQ"},
    ),
    "W4A16 and W8A16": Scheme(
        compressed_tensors("pack-quantized", _ints(8, None), _ints(4, 32, symmetric=False, actorder="group")),
        (
            partial(packed_integers, bits=8, group_size=None),
            partial(packed_integers, bits=4, group_size=32, is_symmetric=False, is_reordered=True),
        ),
        {"W4A16", "W8A16"},
    ),
    "W8A8": Scheme(compressed_tensors("int-quantized", _ints(8, None, symmetric=False)), signed_bytes, {"W8A16"}),
    "groups of 16": Scheme(
        compressed_tensors("pack-quantized", _ints(4, 32), _ints(4, 16, actorder="group")),
        (
            partial(packed_integers, bits=4, group_size=16, is_reordered=True),
            partial(packed_integers, bits=4, group_size=32),
        ),
        {"W4A16"},
    ),
    "compressed-tensors FP8 and NVFP4": Scheme(
        compressed_tensors("mixed-precision", _floats(8, "channel"), _floats(4, "tensor_group", group_size=16)),
        (partial(fp8, tile=(1, None), dtype=torch.bfloat16), partial(nvfp4, is_modelopt=False)),
        {"FP8", "NVFP4"},
    ),
    "compressed-tensors MXFP8 and MXFP4": Scheme(
        compressed_tensors("mixed-precision", _floats(8, "group", group_size=32), _floats(4, "group", group_size=32)),
        (partial(fp8, tile=(1, 32), dtype=torch.float8_e8m0fnu), mxfp4),
        {"FP8", "MXFP4"},
    ),
    "ModelOpt": Scheme(
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
        | {"quantized_layers": {"attention": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "W4A16_NVFP4"}}},
        (partial(fp8, tile=(None, None), squeeze=True, others=["k_scale"]), partial(nvfp4, is_modelopt=True)),
        {"FP8", "NVFP4"},
    ),
}


def save_checkpoint(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_both_ways(base, folder, scheme):
    """Returns the folders of the quantized checkpoint and of its float32 equal, and the weights that were quantized.

    The embeddings, the router and one of three projections that would be fused stay as they are.
    """
    torch.manual_seed(0)
    config = json.loads((base / "config.json").read_text())
    tensors = load_file(base / "model.safetensors")
    pack_attention, pack_others = scheme.pack if isinstance(scheme.pack, tuple) else (scheme.pack, scheme.pack)
    parts, weights = {}, {}
    for name in sorted(tensors):
        is_linear = re.search(r"(proj\w*|w[123]|lm_head)\.weight$", name) and tensors[name].dim() == 2
        if is_linear and "1.self_attn.k_proj" not in name:
            shape = tuple(tensors[name].shape)
            if name == "lm_head.weight" and "qweight" in pack_others((32, 32))[0]:
                continue  # GPTQ and AWQ pack whole words of outputs, and the vocabulary is odd
            stored, weights[name] = (pack_attention if "attn" in name else pack_others)(shape)
            parts |= {name.removesuffix("weight") + key: tensor for key, tensor in stored.items()}
    plain = {name: tensor for name, tensor in tensors.items() if name not in weights}
    quantized = save_checkpoint(folder / "quantized", config | {"quantization_config": scheme.config}, plain | parts)
    return quantized, save_checkpoint(folder / "dequantized", config, plain | weights), weights
