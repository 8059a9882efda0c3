"""The memory plan: sharing a device's memory between the weights, a draft model and the KV cache."""

import logging
from dataclasses import dataclass, replace

import torch

from freetoken.engine.drafters import DrafterConfig, choose_drafters
from freetoken.errors import StartupError
from freetoken.kernels.interface import Kernels
from freetoken.kernels.reference import ReferenceKernels
from freetoken.kernels.step import RequestTable
from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.sequence import pages_for
from freetoken.models.config import ModelConfig
from freetoken.models.hf_config import HfConfigs
from freetoken.models.loading import ModelSource
from freetoken.runtime.host import available_host_memory
from freetoken.scheduler.config import SchedulerConfig
from freetoken.settings import DEFAULT_CPU_BATCHED_TOKENS, DEFAULT_GPU_BATCHED_TOKENS, MAX_DRAFT_TOKENS, EngineSettings

log = logging.getLogger(__name__)

_DEFAULT_CACHE_TOKENS = 32768
_MAX_CACHE_TOKENS = 1 << 22  # a tiny model could afford more pages than are worth keeping track of
_GPU_SCRATCH_BYTES = 512 << 20  # CUDA graphs, partial sums, and weights on their way in
_FLOAT32_BYTES = 4


def plan_memory(
    settings: EngineSettings, hf_configs: HfConfigs, target: ModelSource, kernels: Kernels
) -> tuple[SchedulerConfig, DrafterConfig | None]:
    """The context comes first: `--drafter auto` makes a copy of the target only if it fits beside that.

    On a GPU the KV cache then takes all the rest.
    """
    on_gpu = kernels.device.type == "cuda"
    # The torch back end allocates temporaries whose size is not known ahead, so it cannot fill the GPU.
    fills_device = on_gpu and not isinstance(kernels, ReferenceKernels)
    sizer = _CacheSizer(settings, target.config.max_model_len, on_gpu, fills_device)
    free_bytes = _free_memory(kernels.device, settings.gpu_memory_utilization) - target.weight_bytes
    if on_gpu:
        free_bytes -= _activation_bytes(target.config, sizer.max_num_batched_tokens)
        max_model_len = settings.max_model_len or target.config.max_model_len
        free_bytes -= RequestTable.num_bytes(sizer.max_num_seqs, max_model_len, target.config.vocab_size)
    bytes_per_token = target.kv_bytes_per_token

    base_cache_bytes = sizer.fit(free_bytes, bytes_per_token).num_pages * PAGE_SIZE * bytes_per_token
    drafter_config = choose_drafters(settings, hf_configs, target, kernels, free_bytes - base_cache_bytes)
    was_asked_for = bool(settings.draft_model) or settings.drafter == "self"
    # On a CPU the cache takes at most half the free memory, and a copy that `auto` chose fits in the other half.
    if drafter_config and drafter_config.model and (on_gpu or was_asked_for):
        free_bytes -= drafter_config.model.weight_bytes
        if not drafter_config.is_self_draft:
            bytes_per_token += drafter_config.model.kv_bytes_per_token

    config = sizer.fit(free_bytes, bytes_per_token, take_all=fills_device)
    sizer.warn_if_context_was_cut(config)
    return replace(config, num_lookahead_tokens=MAX_DRAFT_TOKENS if drafter_config else 0), drafter_config


def plan_memory_for_transformers(
    settings: EngineSettings, model_max_len: int, bytes_per_token: int, device: torch.device
) -> SchedulerConfig:
    """For a model that transformers has loaded already. Its pages only ration tokens, and hold nothing to share."""
    sizer = _CacheSizer(settings, model_max_len, on_gpu=device.type == "cuda", fills_device=False)
    config = sizer.fit(_free_memory(device, settings.gpu_memory_utilization), bytes_per_token)
    sizer.warn_if_context_was_cut(config)
    return replace(config, enable_prefix_caching=False)


def _free_memory(device: torch.device, gpu_memory_utilization: float) -> int:
    if device.type != "cuda":
        return available_host_memory()
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return int(min(gpu_memory_utilization * total_bytes, free_bytes - _GPU_SCRATCH_BYTES))


def _activation_bytes(config: ModelConfig, num_rows: int) -> int:
    """Two of everything: activations for the target and a draft model, and logits with a copy to sample from."""
    width = 3 * config.hidden_size + 3 * config.intermediate_size + 4 * config.num_heads * config.head_dim
    width += config.moe.top_k * (3 * config.moe.intermediate_size + config.hidden_size)
    return 2 * _FLOAT32_BYTES * num_rows * (width + config.vocab_size) + _GPU_SCRATCH_BYTES


@dataclass(frozen=True)
class _CacheSizer:
    settings: EngineSettings
    model_max_len: int  # from the model's config
    on_gpu: bool
    fills_device: bool  # the memory is ours alone, and everything else that needs it has been counted

    @property
    def max_num_batched_tokens(self) -> int:
        return self.settings.max_num_batched_tokens or (
            DEFAULT_GPU_BATCHED_TOKENS if self.on_gpu else DEFAULT_CPU_BATCHED_TOKENS
        )

    @property
    def max_num_seqs(self) -> int:
        return min(self.settings.max_num_seqs, self.max_num_batched_tokens)

    def fit(self, free_bytes: int, bytes_per_token: int, take_all: bool = False) -> SchedulerConfig:
        settings = self.settings
        max_model_len = settings.max_model_len or self.model_max_len
        if max_model_len > self.model_max_len:
            raise StartupError(f"--max-model-len {max_model_len} is more than the model's {self.model_max_len}")

        affordable_tokens = free_bytes // bytes_per_token // PAGE_SIZE * PAGE_SIZE
        cache_tokens = settings.kv_cache_tokens
        if cache_tokens is None:
            wanted_tokens = max(max_model_len, _MAX_CACHE_TOKENS if take_all else _DEFAULT_CACHE_TOKENS)
            allowed_tokens = affordable_tokens if self.fills_device else affordable_tokens // 2
            cache_tokens = max(min(wanted_tokens, allowed_tokens), PAGE_SIZE)
        if cache_tokens > affordable_tokens:
            raise self._out_of_memory(cache_tokens, cache_tokens * bytes_per_token - free_bytes)
        if settings.max_model_len and max_model_len > cache_tokens:
            if self.on_gpu and not settings.kv_cache_tokens:
                raise self._out_of_memory(max_model_len, max_model_len * bytes_per_token - free_bytes)
            raise StartupError(
                f"--max-model-len {max_model_len} does not fit in {cache_tokens} tokens: raise --kv-cache-tokens"
            )
        return SchedulerConfig(
            max_model_len=min(max_model_len, cache_tokens),
            num_pages=pages_for(cache_tokens),
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
        )

    def warn_if_context_was_cut(self, config: SchedulerConfig) -> None:
        if config.max_model_len < self.model_max_len and not self.settings.max_model_len:
            log.warning(
                "The context is cut from %d to the KV cache's %d tokens.", self.model_max_len, config.max_model_len
            )

    def _out_of_memory(self, cache_tokens: int, missing_bytes: int) -> StartupError:
        message = (
            f"not enough memory for the weights and a KV cache of {cache_tokens} tokens: "
            f"{missing_bytes / 1e9:.1f} GB short"
        )
        if self.on_gpu:
            message += (
                f" with --gpu-memory-utilization {self.settings.gpu_memory_utilization}. "
                "Raise that, stop other programs on the GPU, ask for fewer tokens, or use --quantization"
            )
        return StartupError(message)
