"""From settings to a working scheduler, making the choices that the user left open."""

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
from freetoken.models.runner import Runner
from freetoken.sampling.grammar import Grammars
from freetoken.sampling.sampler import SamplingSetup
from freetoken.sampling.synthid import Watermark
from freetoken.scheduler.drafting import build_speculator
from freetoken.scheduler.memory import plan_memory
from freetoken.scheduler.scheduler import Scheduler
from freetoken.settings import EngineSettings

_BITS = {None: None, "int8": 8, "int4": 4}


def build_scheduler(settings: EngineSettings, kernels: Kernels | None = None) -> tuple[Scheduler, ReadyMsg]:
    try:
        return _build(settings, kernels)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU ran out of memory while starting: lower --gpu-memory-utilization from "
            f"{settings.gpu_memory_utilization}, or stop other programs on the card"
        ) from error


def _build(settings: EngineSettings, kernels: Kernels | None) -> tuple[Scheduler, ReadyMsg]:
    target = ModelSource(settings.model, settings.dtype, _BITS[settings.quantization])
    config, threads = target.config, settings.threads or default_threads()
    watermark = Watermark.load(Path(settings.watermark)) if settings.watermark else None
    kernels = kernels or select_kernels(settings.device, threads, target.shape, own=settings.kernels == "auto")

    limits, drafters = plan_memory(settings, target, kernels)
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
        Grammars(Matchers(tokenizer_file, config.vocab_size, eos)),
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
