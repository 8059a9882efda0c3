"""Undoes what llama.cpp's converter does to a layer's tensors: it fuses some, and reorders the rows of others.

Each function edits one layer, whose tensors have the file's names without `blk.N.`. A tensor of the wrong shape is
left as it is, for the decoder to report.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from freetoken.kernels.lazy_matrix import LazyMatrix, Rows
from freetoken.kernels.quantized import Quantized
from freetoken.models.readers.stored import StoredTensor

Layer: TypeAlias = dict[str, StoredTensor]
Layout: TypeAlias = Callable[[Layer, dict[str, Any]], None]  # is also given the model's config


class _Transposed(NamedTuple):
    """The order that takes rows from `[batches, outer, inner, run]` to `[batches, inner, outer, run]`."""

    num_batches: int
    num_outer: int
    num_inner: int
    run: int = 1
    num_skipped: int = 0  # rows that come before those, and stay in place

    @property
    def length(self) -> int:
        return self.num_skipped + self.num_batches * self.num_outer * self.num_inner * self.run

    def indices(self) -> Tensor:
        moved = torch.arange(self.num_skipped, self.length).view(-1, self.num_outer, self.num_inner, self.run)
        return torch.cat([torch.arange(self.num_skipped), moved.transpose(1, 2).flatten()])


def split_qkv(layer: Layer, config: dict[str, Any]) -> None:
    if "attn_output.weight" not in layer:  # a DeltaNet has a tensor of the same name, which stays whole
        return
    has_output_gate = "linear_num_value_heads" in config
    q_size = layer["attn_output.weight"].shape[-1] * (2 if has_output_gate else 1)
    for suffix in ("weight", "bias"):
        if fused := layer.get(f"attn_qkv.{suffix}"):
            kv_size = (fused.shape[0] - q_size) // 2
            sizes = {f"attn_q.{suffix}": q_size, f"attn_k.{suffix}": kv_size, f"attn_v.{suffix}": kv_size}
            _split(layer, f"attn_qkv.{suffix}", sizes)


def split_gate_up(layer: Layer, config: dict[str, Any]) -> None:
    size = config["intermediate_size"]
    _split(layer, "ffn_up.weight", {"ffn_gate.weight": size, "ffn_up.weight": size})


def unpair_rope_rows(layer: Layer, config: dict[str, Any]) -> None:
    """The file has the two elements that RoPE rotates together side by side, and transformers half a head apart."""
    for name, num_heads in ("attn_q", config["num_attention_heads"]), ("attn_k", config["num_key_value_heads"]):
        order = _Transposed(num_heads, config["head_dim"] // 2, 2)
        _reorder(layer, f"{name}.weight", order)
        _reorder(layer, f"{name}.bias", order)


def restore_delta_net(layer: Layer, config: dict[str, Any]) -> None:
    """The file lists the first value head of every key head, then every second one. transformers goes by key head."""
    num_key_heads, num_value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    qk_size = 2 * num_key_heads * config["linear_key_head_dim"]
    head_order = _Transposed(1, num_value_heads // num_key_heads, num_key_heads)
    value_order = head_order._replace(run=config["linear_value_head_dim"])
    qkv_order = value_order._replace(num_skipped=qk_size)

    _split(layer, "attn_qkv_gate.weight", {"attn_qkv.weight": qkv_order.length, "attn_gate.weight": value_order.length})
    _split(layer, "ssm_beta_alpha.weight", {"ssm_beta.weight": num_value_heads, "ssm_alpha.weight": num_value_heads})
    if num_value_heads > num_key_heads:
        for name in ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"):
            _reorder(layer, name, head_order)
        _reorder(layer, "attn_qkv.weight", qkv_order)
        _reorder(layer, "ssm_conv1d.weight", qkv_order)
        _reorder(layer, "attn_gate.weight", value_order)
        if (out := layer.get("ssm_out.weight")) and out.shape[-1] == value_order.length:
            layer["ssm_out.weight"] = _with_matrix(out, out.shape, _reorder_inputs(out.open(), value_order.indices()))
    if rates := layer.get("ssm_a"):  # -exp(A_log), whose logarithm would not give the same bits back
        layer["ssm_a"] = _computed(rates, rates.shape, lambda: -rates.read())
    if conv := layer.get("ssm_conv1d.weight"):
        layer["ssm_conv1d.weight"] = conv._replace(shape=(*conv.shape[:-1], 1, conv.shape[-1]))
    if gate := layer.get("ffn_gate_inp_shexp.weight"):
        layer["ffn_gate_inp_shexp.weight"] = gate._replace(shape=(len(gate.open()), gate.shape[-1]))


def interleave_expert_biases(layer: Layer, config: dict[str, Any]) -> None:
    gate, up = layer.get("ffn_gate_exps.bias"), layer.get("ffn_up_exps.bias")
    if gate and up and gate.shape == up.shape:
        del layer["ffn_gate_exps.bias"], layer["ffn_up_exps.bias"]
        shape = (*gate.shape[:-1], 2 * gate.shape[-1])
        layer["ffn_gate_up_exps.bias"] = _computed(gate, shape, lambda: torch.stack([gate.read(), up.read()], dim=-1))


def split_experts(layer: Layer, config: dict[str, Any]) -> None:
    """Into the names of the oldest Mixtral files, which have a tensor for each expert: `ffn_up.3.weight`."""
    for stacked_name, names in {
        "ffn_gate_up_exps.weight": ("ffn_gate", "ffn_up"),
        "ffn_gate_exps.weight": ("ffn_gate",),
        "ffn_up_exps.weight": ("ffn_up",),
        "ffn_down_exps.weight": ("ffn_down",),
    }.items():
        stacked = layer.get(stacked_name)
        if stacked and len(stacked.shape) == 3:
            num_experts, num_outputs, num_inputs = stacked.shape
            layer[stacked_name] = stacked._replace(shape=(num_experts * num_outputs, num_inputs))
            parts = [f"{name}.{expert}.weight" for expert in range(num_experts) for name in names]
            _split(layer, stacked_name, dict.fromkeys(parts, num_outputs // len(names)))


def with_global_scales(tensor: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """For NVFP4, whose blocks lack them. There is one for a matrix, or one for each expert in a stack."""
    matrix = tensor.open()
    rows_per_scale = len(matrix) // scales.shape[0]

    def read_rows(rows: Rows, device: torch.device) -> Quantized:
        weights = matrix.reader(rows, device)
        assert isinstance(weights, Quantized)
        of_rows = scales.read().repeat_interleave(rows_per_scale)[rows]
        return weights._replace(scales=weights.scales * of_rows.to(device)[:, None])

    return _with_matrix(tensor, tensor.shape, replace(matrix, reader=read_rows))


def _split(layer: Layer, name: str, sizes: dict[str, int]) -> None:
    if name not in layer or layer[name].shape[0] != sum(sizes.values()) or min(sizes.values()) <= 0:
        return
    if any(part in layer for part in sizes if part != name):
        return
    fused = layer.pop(name)
    start = 0
    for part, size in sizes.items():
        layer[part] = _select(fused, slice(start, start + size), size)
        start += size


def _reorder(layer: Layer, name: str, order: _Transposed) -> None:
    if name in layer and layer[name].shape[0] == order.length:
        layer[name] = _select(layer[name], order.indices(), order.length)


def _select(tensor: StoredTensor, index: Rows, length: int) -> StoredTensor:
    """Along the first dimension."""
    shape = (length, *tensor.shape[1:])
    if len(shape) == 2:
        return _with_matrix(tensor, shape, tensor.open()[index])
    return _computed(tensor, shape, lambda: tensor.read()[index])


def _reorder_inputs(matrix: LazyMatrix, order: Tensor) -> LazyMatrix:
    if matrix.format:
        return replace(matrix, input_order=order.argsort().int())

    def read_rows(rows: Rows, device: torch.device) -> Tensor:
        return matrix[rows].read_floats(device)[:, order.to(device)]

    return replace(matrix, rows=range(len(matrix)), reader=read_rows)


def _with_matrix(tensor: StoredTensor, shape: tuple[int, ...], matrix: LazyMatrix) -> StoredTensor:
    return tensor._replace(shape=shape, open=lambda: matrix)


def _computed(source: StoredTensor, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> StoredTensor:
    return StoredTensor.plain(source.open().name, shape, torch.float32, compute)
