"""Writes tiny checkpoints as GGUF files, and compares their logprobs."""

import math
import re
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from transformers import AutoModelForCausalLM

from tests.support.engine import real_engine
from tests.support.models import TINY_VOCAB
from tests.support.requests import request, run

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.25, 1.5, 1.75, 2.0, 2.25],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
}

_ARCHITECTURES = {
    "mixtral": "llama",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# The tensors that the gguf package's map of names lacks.
_LAYER_NAMES = {
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
}


class Blocks(NamedTuple):
    type: GgmlType
    data: np.ndarray  # uint8 [..., bytes_per_row]

    def dequantize(self):
        return torch.tensor(gguf.quants.dequantize(self.data, self.type))


def random_blocks(ggml_type, shape, seed=0):
    """Random bytes, apart from those that would make a weight infinite or not a number."""
    rng = np.random.default_rng(seed)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    num_blocks = math.prod(shape) // block_size
    blocks = rng.integers(256, size=(2 * num_blocks + 8, block_bytes), dtype=np.uint8)
    num_float8_scales = {GgmlType.MXFP4: 1, GgmlType.NVFP4: 4}.get(ggml_type, 0)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.quants.dequantize(blocks, ggml_type)).all(1)
    blocks = blocks[is_finite & (blocks[:, :num_float8_scales] != 0xFF).all(1)]
    return Blocks(ggml_type, blocks[:num_blocks].reshape(*shape[:-1], -1))


def random_k_quants(ggml_type, shape, seed):
    """Q4_K or Q6_K, with the size of a tiny model's weights. The gguf package cannot quantize to these."""
    blocks = random_blocks(ggml_type, shape, seed)
    halves = blocks.data.view(np.float16).reshape(math.prod(shape) // 256, -1)
    if ggml_type == GgmlType.Q4_K:
        halves[:, :2] = 3e-4, 7.5 * 3e-4
    else:
        halves[:, -1] = 6e-5
    return blocks


class GgufContents(NamedTuple):
    architecture: str
    metadata: dict  # keys lack the architecture's name, unless they start with a dot
    tensors: dict  # torch tensors or Blocks. None leaves one out, as it does a key.

    def changed(self, metadata=None, tensors=None):
        return self._replace(metadata=self.metadata | (metadata or {}), tensors=self.tensors | (tensors or {}))

    def dequantized(self):
        return self.changed(tensors={k: v.dequantize() for k, v in self.tensors.items() if isinstance(v, Blocks)})

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.metadata.items():
            if value is not None:
                name = key[1:] if key.startswith(".") else f"{self.architecture}.{key}"
                is_size = type(value) is int  # llama.cpp takes no other type for one
                value_type = gguf.GGUFValueType.UINT32 if is_size else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(name, value, value_type)
        for name, tensor in self.tensors.items():
            if isinstance(tensor, Blocks):
                writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
            elif tensor is not None and tensor.dtype == torch.bfloat16:
                writer.add_tensor(name, tensor.contiguous().view(torch.uint8).numpy(), raw_dtype=GgmlType.BF16)
            elif tensor is not None:
                writer.add_tensor(name, tensor.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def convert(folder):
    """A checkpoint's GgufContents, in float32 and without a tokenizer. The caller adds any keys for RoPE or windows.

    tests/tools checks the files of llama.cpp's own converter.
    """
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = model.config.to_dict()
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    metadata = {key: config.get(name) for key, name in _CONFIG_KEYS.items()}
    metadata["expert_count"] = config.get("num_local_experts") or config.get("num_experts")
    metadata["expert_used_count"] = config.get("num_experts_per_tok") or config.get("top_k_experts")
    metadata["rope.freq_base"] = config["rope_parameters"].get("rope_theta", 1e6)
    if "linear_value_head_dim" in config:
        metadata["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        metadata["attention.recurrent_layers"] = [each == "linear_attention" for each in config["layer_types"]]
        metadata["rope.dimension_count"] = config["head_dim"] // 4

    (arch_id,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(arch_id, config["num_hidden_layers"])
    tensors = {}
    for name, tensor in model.state_dict().items():
        in_layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        if in_layer and in_layer[2] in _LAYER_NAMES:
            new_name = f"blk.{in_layer[1]}.{_LAYER_NAMES[in_layer[2]]}"
        else:
            new_name = name_map.get_name(name, (".weight", ".bias"))
            new_name += "" if new_name.endswith((".weight", ".bias")) else ".weight"
        if name != "lm_head.weight" or not config["tie_word_embeddings"]:
            tensors |= _in_file_layout(architecture, config, new_name, tensor)
    return GgufContents(architecture, metadata, tensors)


def _in_file_layout(architecture, config, name, tensor):
    module = name.split(".")[2] if name.startswith("blk.") else name.split(".")[0]
    if architecture in ("llama", "mistral3", "smollm3") and module in ("attn_q", "attn_k"):
        num_heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        tensor = torch.stack(tensor.unflatten(0, (num_heads, 2, -1)).unbind(1), 2).flatten(0, 2)
    if architecture.startswith(("gemma3", "qwen35")) and module.endswith("norm") and module != "ssm_norm":
        tensor = tensor + 1
    if architecture.startswith("qwen35"):
        tensor = _in_delta_net_layout(config, module, tensor)
    if architecture == "gpt-oss" and module.endswith("exps"):
        tensor = tensor.mT if tensor.ndim == 3 else tensor
        if module == "ffn_gate_up_exps":
            return {name.replace("gate_up", "gate"): tensor[:, ::2], name.replace("gate_up", "up"): tensor[:, 1::2]}
    if module == "ffn_gate_up_exps" and architecture != "gemma4":
        gate, up = tensor.chunk(2, dim=1)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    return {name: tensor}


def _in_delta_net_layout(config, module, tensor):
    num_key_heads = config["linear_num_key_heads"]
    per_key_head = config["linear_num_value_heads"] // num_key_heads

    def tiled(values):
        return torch.cat(values.unflatten(0, (num_key_heads, per_key_head, -1)).unbind(1)).flatten(0, 1)

    if module in ("attn_qkv", "ssm_conv1d"):
        qk_size = 2 * num_key_heads * config["linear_key_head_dim"]
        return torch.cat([tensor[:qk_size], tiled(tensor[qk_size:])]).squeeze(1)
    if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt"):
        return tiled(tensor)
    if module == "ssm_a":
        return tiled(-tensor.exp())
    if module == "ssm_out":
        return tiled(tensor.T).T
    return tensor[0] if module == "ffn_gate_inp_shexp" else tensor


def prompt_logprobs(path, kernels, prompt_length=70, **settings):
    prompt = [(7 * index) % TINY_VOCAB for index in range(prompt_length)]
    engine = real_engine(path, kernels, **{"dtype": "float32", "kv_cache_tokens": 512} | settings)
    (result,) = run(engine, request(0, prompt, max_tokens=1, logprobs=0, prompt_logprobs=True))
    assert len(result.prompt_logprobs) == prompt_length - 1
    return torch.tensor([each.chosen for each in result.prompt_logprobs])


def logprob_error(path, other_path, kernels, **settings):
    """The mean difference between two models' logprobs."""
    logprobs, other_logprobs = (prompt_logprobs(each, kernels, **settings) for each in (path, other_path))
    return float((logprobs - other_logprobs).abs().mean())
