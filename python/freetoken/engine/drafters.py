"""Choosing the drafters at start-up, loading a draft model, and profiling it and the target."""

import logging
import math
import time
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from freetoken.engine.model_runner import ModelRunner
from freetoken.errors import NeedsTransformers, StartupError
from freetoken.kernels.interface import Kernels
from freetoken.kv_cache.sequence import TokenSpan, pages_for
from freetoken.models.hf_config import HfConfigs
from freetoken.models.loading import ModelSource
from freetoken.scheduler.config import SchedulerConfig
from freetoken.settings import EngineSettings
from freetoken.speculative.cost_model import CostModel, MachineSpeed
from freetoken.speculative.draft_cache import SeparateDraftCache, SharedDraftCache
from freetoken.speculative.drafter import CheapDrafter
from freetoken.speculative.lookup import ReplyLookup, RequestLookup
from freetoken.speculative.model_drafter import ModelDrafter
from freetoken.speculative.prediction import PredictionDrafter
from freetoken.speculative.speculator import Speculator

log = logging.getLogger(__name__)

# Largest first, because the first pass is cold and that distorts the longest pass least.
_PROFILED_ROWS_CPU = (16, 8, 4, 1)
_PROFILED_ROWS_GPU = (256, 128, 64, 16, 1)  # a GPU takes far more rows before they cost much
_REPROFILE_WITHIN_S = 1.0  # passes are timed twice if that fits in this; longer ones are steady enough

# A copy of the target is nearly always right once its token leads clearly. Another model can be sure and wrong.
_SELF_DRAFT_LOG_ODDS_PER_MARGIN = 3.0
_DRAFT_MODEL_LOG_ODDS_PER_MARGIN = 1.0


@dataclass(frozen=True)
class DrafterConfig:
    use_lookup: bool
    fixed_length: int | None
    model: ModelSource | None = None
    is_self_draft: bool = False  # whether `model` is a 4-bit copy of the target

    def __str__(self) -> str:
        names = ["lookup"] if self.use_lookup else []
        if self.model:
            names.append("self" if self.is_self_draft else "model")
        description = " + ".join(names)
        return f"{description}, {self.fixed_length} tokens a step" if self.fixed_length else description


def choose_drafters(
    settings: EngineSettings, hf_configs: HfConfigs, target: ModelSource, kernels: Kernels, free_bytes: int
) -> DrafterConfig | None:
    """`free_bytes` is what the target's weights and KV cache leave."""
    name = settings.drafter
    if name == "none":
        return None
    if not kernels.batch_invariant:
        log.warning(
            "On the %s back end a reply's last bits depend on its batch, so drafts can change it. Drafts are %s.",
            kernels.name,
            "off; naming a --drafter turns them on" if name == "auto" else "on, as asked",
        )
        if name == "auto":
            return None
    use_lookup = name in ("auto", "lookup")

    if settings.draft_model:
        try:
            model = ModelSource(
                settings.draft_model, bits=8, hf_config=hf_configs.draft, max_model_len=settings.max_model_len
            )
        except NeedsTransformers as reason:
            raise StartupError(f"--draft-model cannot draft, as only transformers can run it: {reason}") from None
        return DrafterConfig(use_lookup, settings.draft_tokens, model)

    if name == "self" or (name == "auto" and target.bits != 4):
        copy = ModelSource(
            settings.model, settings.dtype, bits=4, hf_config=hf_configs.target, max_model_len=settings.max_model_len
        )
        if name == "self" or copy.weight_bytes < free_bytes:
            return DrafterConfig(use_lookup, settings.draft_tokens, copy, is_self_draft=True)
        log.warning(
            "Self-drafting is off: its %.1f GB do not fit beside the KV cache. --drafter self shrinks the cache.",
            copy.weight_bytes / 1e9,
        )
    return DrafterConfig(use_lookup, settings.draft_tokens)


def build_speculator(
    drafter_config: DrafterConfig, target: ModelSource, target_runner: ModelRunner, config: SchedulerConfig
) -> Speculator:
    cheap_drafters: list[CheapDrafter] = [PredictionDrafter()]  # a new `CheapDrafter` goes in this list
    if drafter_config.use_lookup:
        cheap_drafters += [RequestLookup(), ReplyLookup()]

    runners = [target_runner]
    if drafter_config.model:
        runners.append(_load_draft_model(drafter_config.model, drafter_config.is_self_draft, target_runner, config))
    timings = _profile(runners, config)
    initial_cost = partial(
        _initial_cost, target=target, target_timings=timings[0], machine=MachineSpeed(time.perf_counter)
    )

    model_drafter = None
    if drafter_config.model:
        draft_runner = runners[1]
        is_self_draft = drafter_config.is_self_draft
        model_drafter = ModelDrafter(
            forward=partial(_forward_with_vocab_size, draft_runner, target.config.vocab_size),
            kernels=target_runner.decoder.kernels,
            cache=SharedDraftCache() if is_self_draft else SeparateDraftCache(config.num_pages),
            cost=initial_cost(drafter_config.model, timings[1]),
            max_rows=config.max_num_batched_tokens,
            max_model_len=draft_runner.decoder.max_seq_len,
            log_odds_per_margin=_SELF_DRAFT_LOG_ODDS_PER_MARGIN if is_self_draft else _DRAFT_MODEL_LOG_ODDS_PER_MARGIN,
        )
    return Speculator(cheap_drafters, initial_cost(target, timings[0]), model_drafter, drafter_config.fixed_length)


def _load_draft_model(
    source: ModelSource, is_self_draft: bool, target_runner: ModelRunner, config: SchedulerConfig
) -> ModelRunner:
    kernels = target_runner.decoder.kernels
    max_model_len = min(config.max_model_len, source.config.max_model_len)
    if is_self_draft:
        decoder = source.load(kernels, max_model_len, "Making a copy to draft", target_runner.decoder)
        kv_cache = target_runner.kv_cache
    else:
        decoder = source.load(kernels, max_model_len, "Loading the draft model")
        kv_cache = decoder.new_kv_cache(config.num_pages)
    return ModelRunner(decoder, kv_cache, config.max_num_batched_tokens)


def _forward_with_vocab_size(runner: ModelRunner, vocab_size: int, spans: list[TokenSpan]) -> list[Tensor]:
    """Models that share a tokenizer may pad their vocabularies differently. Run one as if it had the target's size."""
    own_size = runner.decoder.config.vocab_size
    if own_size == vocab_size:
        return runner.forward(spans)
    spans = [span._replace(token_ids=[token if token < own_size else 0 for token in span.token_ids]) for span in spans]
    return [F.pad(logits, (0, vocab_size - own_size), value=-math.inf) for logits in runner.forward(spans)]


def _profile(runners: list[ModelRunner], config: SchedulerConfig) -> list[dict[int, float]]:
    """Each runner's seconds for a pass, by its number of rows. The passes write to pages that nobody holds yet.

    The models take turns, as they will in use, so that neither has the processor's caches to itself.
    """
    max_rows = min(config.max_num_batched_tokens, *(runner.decoder.max_seq_len for runner in runners))
    row_counts = _PROFILED_ROWS_GPU if runners[0].decoder.kernels.asynchronous else _PROFILED_ROWS_CPU
    timings: list[dict[int, float]] = [{} for _ in runners]
    deadline = time.perf_counter() + _REPROFILE_WITHIN_S
    for num_rows in 2 * [min(count, max_rows) for count in row_counts]:
        if num_rows in timings[0] and time.perf_counter() > deadline:
            continue
        for runner, seconds_by_rows in zip(runners, timings, strict=True):
            # Distinct tokens, so that a mixture of experts routes them to different experts, as it will in use.
            token_ids = [row % runner.decoder.config.vocab_size for row in range(num_rows)]
            span = TokenSpan(token_ids, 0, list(range(pages_for(num_rows))), num_rows)
            start = time.perf_counter()
            (logits,) = runner.forward([span])
            logits[0, 0].item()  # waits for the device
            seconds = time.perf_counter() - start
            seconds_by_rows[num_rows] = min(seconds, seconds_by_rows.get(num_rows, math.inf))
    return timings


def _initial_cost(
    source: ModelSource,
    timings: dict[int, float],
    target: ModelSource,
    target_timings: dict[int, float],
    machine: MachineSpeed,
) -> CostModel:
    """Profiling uses short sequences, so attention is first priced from the target's matmuls.

    A one-row pass gives the rate of reading memory, and the largest pass gives the rate of arithmetic.
    """
    num_weights = target.config.num_active_params
    max_rows = max(target_timings)
    seconds_per_byte = target_timings[1] / num_weights / target.bytes_per_weight
    seconds_per_multiply = target_timings[max_rows] / max_rows / num_weights
    multiplies_per_pair = source.config.kv_elements_per_token * source.config.num_heads / source.config.num_kv_heads
    return CostModel(
        timings,
        per_key=source.kv_bytes_per_token * seconds_per_byte,
        per_pair=multiplies_per_pair * seconds_per_multiply,
        machine=machine,
        is_anchor=source is target,
    )
