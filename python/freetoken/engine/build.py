"""From settings to a working scheduler, making the choices that the user left open."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from freetoken.engine.drafters import build_speculator
from freetoken.engine.memory import plan_fallback, plan_memory
from freetoken.engine.model_runner import Runner
from freetoken.errors import NotNative, StartupError
from freetoken.grammar.matchers import Matchers
from freetoken.grammar.state import Grammars
from freetoken.kernels.interface import Kernels
from freetoken.kernels.select import select_kernels
from freetoken.kv_cache import PAGE_SIZE
from freetoken.message import ReadyMsg
from freetoken.models.generation import Generation, load_generation
from freetoken.models.loading import ModelSource
from freetoken.runtime.host import default_threads
from freetoken.sampling.sampler import SamplingSetup
from freetoken.sampling.synthid import Watermark
from freetoken.scheduler.scheduler import Scheduler
from freetoken.settings import EngineSettings

log = logging.getLogger(__name__)

_BITS = {None: None, "int8": 8, "int4": 4}
_Sampling = Callable[[Kernels, Generation], SamplingSetup]


def build_scheduler(settings: EngineSettings, kernels: Kernels | None = None) -> tuple[Scheduler, ReadyMsg]:
    try:
        return _build(settings, kernels)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU ran out of memory while starting: lower --gpu-memory-utilization from "
            f"{settings.gpu_memory_utilization}, or stop other programs on the card"
        ) from error


def _build(settings: EngineSettings, kernels: Kernels | None) -> tuple[Scheduler, ReadyMsg]:
    folder, threads = Path(settings.model), settings.threads or default_threads()
    watermark = Watermark.load(Path(settings.watermark)) if settings.watermark else None

    def sampling(kernels: Kernels, generation: Generation) -> SamplingSetup:
        vocab_size, eos, _ = generation
        grammars = Grammars(Matchers(folder / "tokenizer.json", vocab_size, sorted(eos)))
        return SamplingSetup(kernels, eos, grammars, watermark.processor(vocab_size, kernels) if watermark else None)

    try:
        target = ModelSource(folder, settings.dtype, _BITS[settings.quantization], max_model_len=settings.max_model_len)
    except NotNative as reason:
        scheduler, generation, how = _on_transformers(settings, threads, sampling, str(reason))
    else:
        kernels = kernels or select_kernels(settings.device, threads, target.shape, own=settings.kernels == "auto")
        scheduler, generation, how = _on_kernels(settings, threads, sampling, target, kernels)

    limits, tokenizer_file = scheduler.limits, folder / "tokenizer.json"
    return scheduler, ReadyMsg(
        limits.context,
        generation.vocab_size,
        f"{how}, context {limits.context}, KV cache {limits.pages * PAGE_SIZE} tokens, "
        f"{limits.requests} requests and {limits.rows} tokens a step{', watermarked' if watermark else ''}",
        max_guided_len=limits.guided,
        tokenizer_file=str(tokenizer_file) if generation.eos_token_ids and tokenizer_file.exists() else None,
        eos_token_ids=sorted(generation.eos_token_ids),
        defaults=generation.sampling,
    )


def _on_kernels(
    settings: EngineSettings, threads: int, sampling: _Sampling, target: ModelSource, kernels: Kernels
) -> tuple[Scheduler, Generation, str]:
    generation = load_generation(target.folder, target.config.vocab_size)
    limits, drafters = plan_memory(settings, target, kernels)
    decoder = target.load(kernels, limits.context)
    runner = Runner(decoder, decoder.new_cache(limits.pages), limits.rows)
    scheduler = Scheduler(runner, sampling(kernels, generation), limits)
    if drafters:
        scheduler.speculator = build_speculator(drafters, target, runner, scheduler.pool, limits)
    how = f"{settings.quantization or target.dtype_name}, {kernels.name} kernels on {kernels.device}"
    return scheduler, generation, f"{how}, {threads} threads, drafter {drafters or 'none'}"


def _on_transformers(
    settings: EngineSettings, threads: int, sampling: _Sampling, reason: str
) -> tuple[Scheduler, Generation, str]:
    from freetoken.engine.transformers_runner import Fallback

    if settings.quantization:
        raise StartupError(f"--quantization is not for this model, as only transformers can run it: {reason}")
    folder, kernels = Path(settings.model), select_kernels(settings.device, threads, None, settings.kernels == "auto")
    model = Fallback(folder, settings.dtype, kernels.device, settings.trust_remote_code)
    log.warning("transformers runs this model, because %s. It does not speculate or cache prefixes.", reason)
    generation = load_generation(folder, model.vocab_size)
    limits = plan_fallback(settings, model.context, model.token_bytes, kernels.device)
    scheduler = Scheduler(model, sampling(kernels, generation), limits, model.new_pool(limits.pages))
    return (
        scheduler,
        generation,
        f"{model.dtype_name}, transformers on {kernels.device}, {threads} threads, drafter none",
    )
