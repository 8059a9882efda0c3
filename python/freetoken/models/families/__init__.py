"""The model families that the decoder runs. Each is a function from transformers' resolved config to a ModelConfig.

To add a family, write such a function and name it in FAMILIES. It must read only the keys that the family's modelling
code in transformers reads: a config.json often carries other families' keys, which transformers keeps and ignores.
"""

from collections.abc import Callable
from typing import NamedTuple

from freetoken.models.config import ModelConfig
from freetoken.models.families import gemma3, gemma4, gpt_oss, llama, mistral, qwen, qwen3_5
from freetoken.models.families.parts import HfConfig


class Family(NamedTuple):
    build_config: Callable[[HfConfig], ModelConfig]
    architectures: list[str]  # the classes that a config's `architectures` may name
    per_layer_keys: tuple[str, ...] = ()  # those of `per_layer_config` that it applies


# By model_type.
FAMILIES = {
    "llama": Family(llama.llama, ["LlamaForCausalLM"]),
    "smollm3": Family(llama.smollm3, ["SmolLM3ForCausalLM"]),
    "phi3": Family(llama.phi3, ["Phi3ForCausalLM"]),
    "mistral": Family(mistral.mistral, ["MistralForCausalLM"]),
    # transformers also resolves a Mistral config that has `layer_types` to this type.
    "ministral": Family(mistral.ministral, ["MinistralForCausalLM", "MistralForCausalLM"]),
    "ministral3": Family(mistral.ministral3, ["Ministral3ForCausalLM"]),
    "mixtral": Family(mistral.mixtral, ["MixtralForCausalLM"]),
    "qwen2": Family(qwen.qwen2, ["Qwen2ForCausalLM"]),
    "qwen3": Family(qwen.qwen3, ["Qwen3ForCausalLM"]),
    "qwen3_moe": Family(qwen.qwen3_moe, ["Qwen3MoeForCausalLM"]),
    "qwen3_vl_text": Family(qwen.qwen3_vl, ["Qwen3VLTextModel"]),
    "qwen3_vl_moe_text": Family(qwen.qwen3_vl_moe, ["Qwen3VLMoeTextModel"]),
    "qwen3_5_text": Family(qwen3_5.qwen3_5, ["Qwen3_5ForCausalLM"]),
    "qwen3_5_moe_text": Family(qwen3_5.qwen3_5_moe, ["Qwen3_5MoeForCausalLM"]),
    "gemma3_text": Family(gemma3.gemma3, ["Gemma3ForCausalLM"]),
    "gemma4_text": Family(gemma4.gemma4, ["Gemma4ForCausalLM"], gemma4.PER_LAYER_KEYS),
    "gpt_oss": Family(gpt_oss.gpt_oss, ["GptOssForCausalLM"]),
}

# Multimodal models, of which only the language model is loaded.
MULTIMODAL_TYPES = ("gemma3", "gemma4", "mistral3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
