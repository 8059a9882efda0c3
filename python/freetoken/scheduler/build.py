"""From settings to a working scheduler, making the choices that the user left open."""

import logging
import os
import time
from pathlib import Path

import psutil
import torch

from freetoken.errors import StartupError
from freetoken.kernels.interface import PAGE_SIZE, Kernels
from freetoken.kernels.select import select_kernels
from freetoken.matchers import Matchers
from freetoken.message import ReadyMsg
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config import ModelConfig, load_config
from freetoken.models.decoder import Decoder
from freetoken.models.runner import Runner, Span
from freetoken.sampling.grammar import Grammars
from freetoken.sampling.sampler import SamplingSetup
from freetoken.sampling.synthid import Watermark
from freetoken.scheduler.pages import pages_for
from freetoken.scheduler.scheduler import Limits, Scheduler
from freetoken.settings import EngineSettings
from freetoken.speculative.lookup import LookupDrafter
from freetoken.speculative.planner import StepCost, interpolated_cost
from freetoken.speculative.speculator import Speculator

log = logging.getLogger(__name__)

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_DEFAULT_KV_TOKENS = 32768


def build_scheduler(settings: EngineSettings, kernels: Kernels | None = None) -> tuple[Scheduler, ReadyMsg]:
    folder = Path(settings.model)
    config = load_config(folder)
    watermark = Watermark.load(Path(settings.watermark)) if settings.watermark else None
    threads = settings.threads or default_threads()
    kernels = kernels or select_kernels(settings.device, threads)
    dtype_name = settings.dtype if settings.dtype != "auto" else config.dtype if config.dtype in _DTYPES else "float32"
    dtype = _DTYPES[dtype_name]

    with Checkpoint(folder) as checkpoint:
        free = _free_memory(kernels.device) - checkpoint.parameters * dtype.itemsize
        limits = _choose_limits(settings, config, dtype, free)
        decoder = Decoder(config, checkpoint, kernels, dtype, limits.context)
    runner = Runner(decoder, limits.pages, limits.context, limits.rows)

    speculator, drafts = None, "none"
    if _wants_drafts(settings, kernels):
        speculator = Speculator(LookupDrafter(), _measure_steps(runner, limits), settings.draft_tokens)
        drafts = f"lookup, {settings.draft_tokens} tokens a step" if settings.draft_tokens else "lookup"
    summary = (
        f"{dtype_name}, {kernels.name} kernels on {kernels.device}, {threads} threads, drafter {drafts}, "
        f"context {limits.context}, KV cache {limits.pages * PAGE_SIZE} tokens, "
        f"{limits.requests} requests and {limits.rows} tokens a step{', watermarked' if watermark else ''}"
    )
    tokenizer_file, eos = folder / "tokenizer.json", sorted(config.eos_token_ids)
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
    return Scheduler(runner, sampling, limits, speculator), ready


def default_threads() -> int:
    """One for each physical core that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def _choose_limits(settings: EngineSettings, config: ModelConfig, dtype: torch.dtype, free_bytes: int) -> Limits:
    context = settings.max_model_len or config.context
    if context > config.context:
        raise StartupError(f"--max-model-len {context} is more than the model's {config.context}")
    token_bytes = 2 * config.layers * config.kv_heads * config.head_dim * dtype.itemsize
    affordable = free_bytes // token_bytes
    tokens = settings.kv_cache_tokens or max(min(max(context, _DEFAULT_KV_TOKENS), affordable // 2), PAGE_SIZE)
    if tokens > affordable:
        short = (tokens * token_bytes - free_bytes) / 1e9
        raise StartupError(f"not enough memory for the weights and a KV cache of {tokens} tokens: {short:.1f} GB short")
    if context > tokens:
        if settings.max_model_len:
            raise StartupError(f"--max-model-len {context} does not fit in {tokens} tokens: raise --kv-cache-tokens")
        log.warning("The context is cut from %d to the %d tokens that the KV cache holds.", context, tokens)
        context = tokens
    rows = settings.max_num_batched_tokens
    return Limits(context, pages_for(tokens), min(settings.max_num_seqs, rows), rows)


def _wants_drafts(settings: EngineSettings, kernels: Kernels) -> bool:
    if settings.drafter == "none" or kernels.row_invariant:
        return settings.drafter != "none"
    log.warning(
        "On the %s back end a reply's last bits depend on its batch, so drafts can change it. Drafts are %s.",
        kernels.name,
        "off; --drafter lookup turns them on" if settings.drafter == "auto" else "on, as asked",
    )
    return settings.drafter != "auto"


def _measure_steps(runner: Runner, limits: Limits) -> StepCost:
    """Time steps of a few sizes, in pages that nobody holds yet."""
    measured: dict[int, float] = {}
    for rows in [min(rows, limits.rows, limits.context) for rows in (1, 4, 8, 16)] * 2:
        start = time.perf_counter()
        runner([Span([0] * rows, 0, list(range(pages_for(rows))), rows)])[0][0, 0].item()
        measured[rows] = min(time.perf_counter() - start, measured.get(rows, float("inf")))
    return interpolated_cost(measured)
