"""Sharing one budget of memory between a model's cache groups, and so choosing the scheduler's limits."""

import logging
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import NamedTuple

from freetoken.errors import StartupError
from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.sequence import pages_for
from freetoken.kv_cache.window_group import window_pages_for
from freetoken.scheduler.config import SchedulerConfig
from freetoken.settings import DEFAULT_CPU_BATCHED_TOKENS, DEFAULT_GPU_BATCHED_TOKENS, MAX_DRAFT_TOKENS, EngineSettings

log = logging.getLogger(__name__)

_DEFAULT_CACHE_TOKENS = 32768
_MAX_CACHE_TOKENS = 1 << 22  # a tiny model could afford more pages than are worth keeping track of
_STATE_SLOTS_PER_REQUEST = 3  # its state, and a snapshot each of its prompt and its reply
_NUM_SPARE_STATE_SLOTS = 8  # so that even a server for one request at a time keeps a conversation's snapshots


class CacheCosts(NamedTuple):
    bytes_per_token: int  # in the layers with full attention
    window_bytes_per_token: int = 0
    sliding_window: int | None = None
    state_slot_bytes: int = 0
    has_only_windows: bool = False  # if so, `bytes_per_token` is a draft model's, or 0

    def total_bytes(self, config: SchedulerConfig) -> int:
        page_bytes = config.num_pages * self.bytes_per_token + config.num_window_pages * self.window_bytes_per_token
        return page_bytes * PAGE_SIZE + config.num_state_slots * self.state_slot_bytes


@dataclass(frozen=True)
class CacheSizer:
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

    def fit(self, free_bytes: int, costs: CacheCosts, take_all: bool = False, min_tokens: int = 0) -> SchedulerConfig:
        """`min_tokens` of context come before the room for many requests, as does any size that the user has named."""
        settings = self.settings
        max_model_len = settings.max_model_len or self.model_max_len
        if max_model_len > self.model_max_len:
            raise StartupError(f"--max-model-len {max_model_len} is more than the model's {self.model_max_len}")
        budget_bytes = free_bytes if self.fills_device or settings.kv_cache_tokens else free_bytes // 2
        min_tokens = max(min_tokens, settings.kv_cache_tokens or 0, settings.max_model_len or 0)

        def config_for(cache_tokens: int) -> SchedulerConfig:
            return self._config(cache_tokens, min(max_model_len, cache_tokens), costs, budget_bytes, min_tokens)

        cache_tokens = settings.kv_cache_tokens
        if cache_tokens is None:
            wanted_tokens = max(max_model_len, _MAX_CACHE_TOKENS if take_all else _DEFAULT_CACHE_TOKENS)
            if costs.has_only_windows:  # more tokens than the windows' pages hold would serve only a longer context
                affordable_tokens = budget_bytes // (costs.bytes_per_token + costs.window_bytes_per_token)
                wanted_tokens = min(wanted_tokens, max(affordable_tokens // PAGE_SIZE * PAGE_SIZE, max_model_len))
            page_counts = range(1, pages_for(wanted_tokens) + 1)
            num_pages = bisect_right(
                page_counts, budget_bytes, key=lambda n: costs.total_bytes(config_for(n * PAGE_SIZE))
            )
            cache_tokens = min(max(num_pages, 1) * PAGE_SIZE, wanted_tokens)
        config = config_for(cache_tokens)
        if costs.total_bytes(config) > free_bytes:
            raise self._out_of_memory(cache_tokens, costs.total_bytes(config) - free_bytes)
        if settings.max_model_len and max_model_len > cache_tokens:
            if self.on_gpu and not settings.kv_cache_tokens:
                raise self._out_of_memory(max_model_len, costs.total_bytes(config_for(max_model_len)) - free_bytes)
            raise StartupError(
                f"--max-model-len {max_model_len} does not fit in {cache_tokens} tokens: raise --kv-cache-tokens"
            )
        return config

    def _config(
        self, cache_tokens: int, max_model_len: int, costs: CacheCosts, budget_bytes: int, min_tokens: int
    ) -> SchedulerConfig:
        """Windows and states take a fixed amount for each sequence, and more for finished ones in the prefix cache.

        They get at most half of the budget, and less if `min_tokens` of full attention need that. They always have room
        for one request with guidance.
        """
        config = SchedulerConfig(
            max_model_len=max_model_len,
            num_pages=pages_for(cache_tokens),
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
        )
        share_bytes = min(budget_bytes // 2, budget_bytes - pages_for(min_tokens) * PAGE_SIZE * costs.bytes_per_token)
        if costs.sliding_window:
            min_pages = 2 * window_pages_for(costs.sliding_window, config.max_tokens_ahead)
            wanted_pages = min_pages + 2 * self.max_num_seqs * window_pages_for(costs.sliding_window, MAX_DRAFT_TOKENS)
            if costs.has_only_windows:  # they are the whole cache
                wanted_pages = config.num_pages
                share_bytes = budget_bytes - costs.total_bytes(config)
            affordable_pages = share_bytes // (costs.window_bytes_per_token * PAGE_SIZE)
            num_window_pages = min(max(min(wanted_pages, affordable_pages), min_pages), config.num_pages)
            config = replace(config, sliding_window=costs.sliding_window, num_window_pages=num_window_pages)
        if costs.state_slot_bytes:
            wanted_slots = _STATE_SLOTS_PER_REQUEST * self.max_num_seqs + _NUM_SPARE_STATE_SLOTS
            num_slots = max(min(wanted_slots, share_bytes // costs.state_slot_bytes), 2)
            # A third of the slots are kept from running requests, or a burst would evict the prefix that it shares.
            config = replace(config, num_state_slots=num_slots, max_num_seqs=min(self.max_num_seqs, 2 * num_slots // 3))
        return config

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
