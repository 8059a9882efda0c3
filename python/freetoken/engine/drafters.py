"""Choosing the drafters at start, loading a draft model, and timing it and the target."""

import logging
import math
import time
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from freetoken.engine.model_runner import Runner, Span
from freetoken.errors import NotNative, StartupError
from freetoken.kernels.interface import Kernels
from freetoken.kv_cache.page_pool import PagePool, pages_for
from freetoken.models.loading import ModelSource
from freetoken.scheduler.scheduler import Limits
from freetoken.settings import EngineSettings
from freetoken.speculative.cost_model import Pace, StepCost
from freetoken.speculative.draft_cache import OwnCache, TargetsCache
from freetoken.speculative.drafter import Drafter
from freetoken.speculative.lookup import ReplyLookup, RequestLookup
from freetoken.speculative.model_drafter import ModelDrafter
from freetoken.speculative.prediction import PredictionDrafter
from freetoken.speculative.speculator import Speculator

log = logging.getLogger(__name__)

# The first step is a cold one, which matters least to the largest. A GPU takes far more rows before they cost much.
_TIMED_ROWS, _TIMED_GPU_ROWS = (16, 8, 4, 1), (256, 128, 64, 16, 1)
_RETIMING_S = 1.0  # within this, steps are timed twice; longer ones are steady enough


@dataclass(frozen=True)
class Drafters:
    lookup: bool
    length: int | None
    model: ModelSource | None = None
    is_copy: bool = False  # of the target

    def __str__(self) -> str:
        names = ["lookup"] * self.lookup + ["self" if self.is_copy else "model"] * bool(self.model)
        return " + ".join(names) + (f", {self.length} tokens a step" if self.length else "")


def choose_drafters(
    settings: EngineSettings, target: ModelSource, kernels: Kernels, free_bytes: int
) -> Drafters | None:
    name = settings.drafter
    if name != "none" and not kernels.batch_invariant:
        log.warning(
            "On the %s back end a reply's last bits depend on its batch, so drafts can change it. Drafts are %s.",
            kernels.name,
            "off; naming a --drafter turns them on" if name == "auto" else "on, as asked",
        )
    if name == "none" or (name == "auto" and not kernels.batch_invariant):
        return None
    lookup, length = name in ("auto", "lookup"), settings.draft_tokens
    if settings.draft_model:
        try:
            return Drafters(
                lookup, length, ModelSource(settings.draft_model, bits=8, max_model_len=settings.max_model_len)
            )
        except NotNative as reason:
            raise StartupError(f"--draft-model cannot draft, as only transformers can run it: {reason}") from None
    copy = ModelSource(settings.model, settings.dtype, bits=4, max_model_len=settings.max_model_len)
    if name == "self" or (name == "auto" and target.bits != 4 and copy.weight_bytes < free_bytes):
        return Drafters(lookup, length, copy, is_copy=True)
    if name == "auto" and target.bits != 4:
        log.warning(
            "Self-drafting is off: its %.1f GB do not fit beside the KV cache. --drafter self shrinks the cache.",
            copy.weight_bytes / 1e9,
        )
    return Drafters(lookup, length)


def build_speculator(
    drafters: Drafters, target: ModelSource, runner: Runner, pool: PagePool, limits: Limits
) -> Speculator:
    runners = [runner, *([_load(drafters.model, drafters.is_copy, runner, limits)] if drafters.model else [])]
    timings, pace = _time_steps(runners, limits), Pace(time.perf_counter)
    # Attention is priced at first by the target's rates: of reading memory at one row, and of arithmetic at many.
    rows, weights = max(timings[0]), target.config.matmul_weights
    per_byte, per_product = timings[0][1] / weights / target.bytes_per_weight, timings[0][rows] / rows / weights

    def cost(source: ModelSource, by_rows: dict[int, float]) -> StepCost:
        products = source.config.cached_values * source.config.heads / source.config.kv_heads
        return StepCost(by_rows, source.token_bytes * per_byte, products * per_product, pace, anchor=source is target)

    model = None
    if drafters.model:
        model = ModelDrafter(
            _Resized(runners[1], target.config.vocab_size),
            runner.decoder.kernels,
            TargetsCache(pool) if drafters.is_copy else OwnCache(PagePool(limits.pages)),
            cost(drafters.model, timings[1]),
            limits.rows,
            runners[1].decoder.context,
            sharpness=3.0 if drafters.is_copy else 1.0,
        )
    lookups: list[Drafter] = [RequestLookup(), ReplyLookup()] if drafters.lookup else []
    return Speculator([PredictionDrafter(), *lookups], cost(target, timings[0]), model, drafters.length)


def _load(source: ModelSource, is_copy: bool, target: Runner, limits: Limits) -> Runner:
    kernels, context = target.decoder.kernels, min(limits.context, source.config.context)
    if is_copy:
        return Runner(
            source.load(kernels, context, "Making a copy to draft", target.decoder), target.cache, limits.rows
        )
    decoder = source.load(kernels, context, "Loading the draft model")
    return Runner(decoder, decoder.new_cache(limits.pages), limits.rows)


@dataclass(frozen=True)
class _Resized:
    """A model as if its vocabulary were padded to `size`, as the target's is."""

    runner: Runner
    size: int

    def __call__(self, spans: list[Span]) -> list[Tensor]:
        own = self.runner.decoder.config.vocab_size
        if own == self.size:
            return self.runner(spans)
        spans = [span._replace(tokens=[token if token < own else 0 for token in span.tokens]) for span in spans]
        return [F.pad(logits, (0, self.size - own), value=-math.inf) for logits in self.runner(spans)]


def _time_steps(runners: list[Runner], limits: Limits) -> list[dict[int, float]]:
    """In pages that nobody holds yet. Models take turns, as they will in use, so that none has the caches to itself."""
    most = min(limits.rows, *(runner.decoder.context for runner in runners))
    timings: list[dict[int, float]] = [{} for _ in runners]
    counts = _TIMED_GPU_ROWS if runners[0].decoder.kernels.asynchronous else _TIMED_ROWS
    deadline = time.perf_counter() + _RETIMING_S
    for rows in [min(rows, most) for rows in counts] * 2:
        if rows in timings[0] and time.perf_counter() > deadline:
            continue
        for runner, seconds in zip(runners, timings, strict=True):
            tokens = [row % runner.decoder.config.vocab_size for row in range(rows)]  # each meets its own experts
            start = time.perf_counter()
            runner([Span(tokens, 0, list(range(pages_for(rows))), rows)])[0][0, 0].item()
            seconds[rows] = min(time.perf_counter() - start, seconds.get(rows, math.inf))
    return timings
