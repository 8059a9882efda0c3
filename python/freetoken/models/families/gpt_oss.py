"""gpt-oss."""

from freetoken.kernels.interface import Activation
from freetoken.models.config import LayerConfig, ModelConfig
from freetoken.models.families import parts
from freetoken.models.families.parts import HfConfig
from freetoken.models.layers.moe import MoeConfig


def gpt_oss(hf: HfConfig) -> ModelConfig:
    experts = parts.experts(
        hf,
        "intermediate_size",
        renormalize=True,
        activation=Activation(linear=float(hf["swiglu_alpha"]), limit=float(hf["swiglu_limit"]), up_offset=1.0),
        has_bias=True,
        is_interleaved=True,
        is_transposed="always",
    )
    moe = MoeConfig(experts, router_name="router")
    layers = [
        LayerConfig(parts.attention(hf, sliding_window=window, has_sinks=True, **parts.attention_biases(hf)), moe)
        for window in parts.windows_by_layer_type(hf)
    ]
    return parts.model_config(hf, layers)
