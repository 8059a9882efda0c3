"""Sharing out a device's memory between the weights, a drafter and the KV cache."""

import logging
from dataclasses import dataclass

import torch

from freetoken.engine.drafters import Drafters, choose_drafters
from freetoken.errors import StartupError
from freetoken.kernels.interface import Kernels
from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.page_pool import pages_for
from freetoken.models.config import ModelConfig
from freetoken.models.loading import ModelSource
from freetoken.runtime.host import host_memory
from freetoken.scheduler.scheduler import Limits
from freetoken.settings import CPU_ROWS, GPU_ROWS, EngineSettings

log = logging.getLogger(__name__)

_USUAL_TOKENS = 32768
_MOST_TOKENS = 1 << 22  # a tiny model could afford more pages than are worth keeping track of
_GPU_SCRATCH = 512 << 20  # graphs, partial sums, and weights on their way in


def plan_memory(settings: EngineSettings, target: ModelSource, kernels: Kernels) -> tuple[Limits, Drafters | None]:
    """A copy that nobody asked for gets only what the context leaves. On a GPU, the cache then takes all the rest."""
    on_gpu = kernels.device.type == "cuda"
    fills = on_gpu and kernels.batch_invariant  # the torch back end needs room whose size is not known ahead
    rows = _rows(settings, on_gpu)
    free = _free_memory(kernels.device, settings.gpu_memory_utilization) - target.weight_bytes
    free -= _working_bytes(target.config, rows) if on_gpu else 0
    sizing = _Sizing(settings, target.config.context, rows, on_gpu, fills)

    limits = sizing.limits(free, target.token_bytes)
    drafters = choose_drafters(settings, target, kernels, free - limits.pages * PAGE_SIZE * target.token_bytes)
    token_bytes = target.token_bytes
    if drafters and drafters.model and (on_gpu or settings.draft_model or settings.drafter == "self"):
        free -= drafters.model.weight_bytes
        token_bytes += 0 if drafters.is_copy else drafters.model.token_bytes
    limits = sizing.limits(free, token_bytes, take_all=fills)
    return sizing.announce(limits), drafters


def plan_fallback(settings: EngineSettings, context: int, token_bytes: int, device: torch.device) -> Limits:
    """For a model that transformers has loaded already."""
    on_gpu = device.type == "cuda"
    sizing = _Sizing(settings, context, _rows(settings, on_gpu), on_gpu, fills=False)
    return sizing.announce(sizing.limits(_free_memory(device, settings.gpu_memory_utilization), token_bytes))


def _rows(settings: EngineSettings, on_gpu: bool) -> int:
    return settings.max_num_batched_tokens or (GPU_ROWS if on_gpu else CPU_ROWS)


def _free_memory(device: torch.device, utilization: float) -> int:
    if device.type != "cuda":
        return host_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return int(min(utilization * total, free - _GPU_SCRATCH))


def _working_bytes(config: ModelConfig, rows: int) -> int:
    """Activations for the model and a drafter, and logits with a copy to sample from, all in float32."""
    activations = 3 * config.hidden_size + 3 * config.intermediate_size + 4 * config.heads * config.head_dim
    activations += config.experts.chosen * (3 * config.experts.size + config.hidden_size)
    return 2 * 4 * rows * (activations + config.vocab_size) + _GPU_SCRATCH


@dataclass(frozen=True)
class _Sizing:
    settings: EngineSettings
    longest: int
    rows: int
    on_gpu: bool
    fills: bool  # the memory is ours alone, and all else that needs it has been counted

    def limits(self, free_bytes: int, token_bytes: int, take_all: bool = False) -> Limits:
        settings = self.settings
        context = settings.max_model_len or self.longest
        if context > self.longest:
            raise StartupError(f"--max-model-len {context} is more than the model's {self.longest}")
        affordable = free_bytes // token_bytes // PAGE_SIZE * PAGE_SIZE
        wanted = max(context, _MOST_TOKENS if take_all else _USUAL_TOKENS)
        allowed = affordable if self.fills else affordable // 2
        tokens = settings.kv_cache_tokens or max(min(wanted, allowed), PAGE_SIZE)
        if tokens > affordable:
            raise self._shortage(tokens, tokens * token_bytes - free_bytes)
        if settings.max_model_len and context > tokens:
            if self.on_gpu and not settings.kv_cache_tokens:
                raise self._shortage(context, context * token_bytes - free_bytes)
            raise StartupError(f"--max-model-len {context} does not fit in {tokens} tokens: raise --kv-cache-tokens")
        return Limits(min(context, tokens), pages_for(tokens), min(settings.max_num_seqs, self.rows), self.rows)

    def announce(self, limits: Limits) -> Limits:
        if limits.context < self.longest and not self.settings.max_model_len:
            log.warning("The context is cut from %d to the KV cache's %d tokens.", self.longest, limits.context)
        return limits

    def _shortage(self, tokens: int, missing: int) -> StartupError:
        message = f"not enough memory for the weights and a KV cache of {tokens} tokens: {missing / 1e9:.1f} GB short"
        if self.on_gpu:
            message += (
                f" with --gpu-memory-utilization {self.settings.gpu_memory_utilization}. "
                "Raise that, stop other programs on the card, ask for fewer tokens, or use --quantization"
            )
        return StartupError(message)
