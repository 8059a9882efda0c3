"""From settings to a working scheduler, making the choices that the user left open."""

import logging
import os
from pathlib import Path

import psutil
import torch

from freetoken.errors import StartupError
from freetoken.kernels.interface import PAGE_SIZE, Kernels
from freetoken.kernels.select import select_kernels
from freetoken.matchers import Matchers
from freetoken.message import ReadyMsg
from freetoken.models.loading import ModelSource
from freetoken.models.pages import pages_for
from freetoken.models.runner import Runner
from freetoken.sampling.grammar import Grammars
from freetoken.sampling.sampler import SamplingSetup
from freetoken.sampling.synthid import Watermark
from freetoken.scheduler.drafting import build_speculator, choose_drafters
from freetoken.scheduler.scheduler import Limits, Scheduler
from freetoken.settings import EngineSettings

log = logging.getLogger(__name__)

_BITS = {None: None, "int8": 8, "int4": 4}
_DEFAULT_KV_TOKENS = 32768


def build_scheduler(settings: EngineSettings, kernels: Kernels | None = None) -> tuple[Scheduler, ReadyMsg]:
    target = ModelSource(settings.model, settings.dtype, _BITS[settings.quantization])
    config, threads = target.config, settings.threads or default_threads()
    watermark = Watermark.load(Path(settings.watermark)) if settings.watermark else None
    kernels = kernels or select_kernels(settings.device, threads)

    free = _free_memory(kernels.device) - target.weight_bytes
    limits = _choose_limits(settings, config.context, target.token_bytes, free)
    drafters = choose_drafters(settings, target, kernels, free - limits.pages * PAGE_SIZE * target.token_bytes)
    if drafters and drafters.model and (settings.draft_model or settings.drafter == "self"):  # asked for: make room
        token_bytes = target.token_bytes + (0 if drafters.is_copy else drafters.model.token_bytes)
        limits = _choose_limits(settings, config.context, token_bytes, free - drafters.model.weight_bytes)
    if limits.context < config.context and not settings.max_model_len:
        log.warning("The context is cut from %d to the KV cache's %d tokens.", config.context, limits.context)
    decoder = target.load(kernels, limits.context)
    runner = Runner(decoder, decoder.new_cache(limits.pages), limits.rows)

    summary = (
        f"{settings.quantization or target.dtype_name}, {kernels.name} kernels on {kernels.device}, {threads} threads, "
        f"drafter {drafters or 'none'}, context {limits.context}, KV cache {limits.pages * PAGE_SIZE} tokens, "
        f"{limits.requests} requests and {limits.rows} tokens a step{', watermarked' if watermark else ''}"
    )
    tokenizer_file, eos = target.folder / "tokenizer.json", sorted(config.eos_token_ids)
    sampling = SamplingSetup(
        kernels,
        config.eos_token_ids,
        Grammars(Matchers(tokenizer_file, config.vocab_size, eos), kernels.device),
        watermark.processor(config.vocab_size, kernels) if watermark else None,
    )
    ready = ReadyMsg(
        limits.context,
        config.vocab_size,
        summary,
        max_guided_len=limits.guided,
        tokenizer_file=str(tokenizer_file) if eos and tokenizer_file.exists() else None,
        eos_token_ids=eos,
        defaults=config.sampling,
    )
    scheduler = Scheduler(runner, sampling, limits)
    if drafters:
        scheduler.speculator = build_speculator(drafters, target, runner, scheduler.pool, limits)
    return scheduler, ready


def default_threads() -> int:
    """One for each physical core that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def _choose_limits(settings: EngineSettings, longest: int, token_bytes: int, free_bytes: int) -> Limits:
    context = settings.max_model_len or longest
    if context > longest:
        raise StartupError(f"--max-model-len {context} is more than the model's {longest}")
    affordable = free_bytes // token_bytes
    tokens = settings.kv_cache_tokens or max(min(max(context, _DEFAULT_KV_TOKENS), affordable // 2), PAGE_SIZE)
    if tokens > affordable:
        short = (tokens * token_bytes - free_bytes) / 1e9
        raise StartupError(f"not enough memory for the weights and a KV cache of {tokens} tokens: {short:.1f} GB short")
    if context > tokens:
        if settings.max_model_len:
            raise StartupError(f"--max-model-len {context} does not fit in {tokens} tokens: raise --kv-cache-tokens")
        context = tokens
    rows = settings.max_num_batched_tokens
    return Limits(context, pages_for(tokens), min(settings.max_num_seqs, rows), rows)
