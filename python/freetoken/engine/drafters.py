"""Choosing the drafters at start-up, and loading a draft model."""

import logging
import math
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from freetoken.engine.model_runner import AsyncModelRunner, ModelRunner
from freetoken.engine.profiling import profile_costs
from freetoken.errors import NeedsTransformers, StartupError
from freetoken.kernels.interface import Kernels
from freetoken.kernels.step import Backend
from freetoken.kv_cache.sequence import RelativeSpan, TokenSpan
from freetoken.models.hf_config import HfConfigs
from freetoken.models.loading import ModelSource
from freetoken.scheduler.config import SchedulerConfig
from freetoken.settings import EngineSettings
from freetoken.speculative.async_model_drafter import AsyncModelDrafter
from freetoken.speculative.async_speculator import AsyncSpeculator
from freetoken.speculative.draft_cache import DraftCache, SeparateDraftCache, SharedDraftCache
from freetoken.speculative.drafter import CheapDrafter
from freetoken.speculative.lookup import ReplyLookup, RequestLookup
from freetoken.speculative.model_drafter import ModelDrafter
from freetoken.speculative.prediction import PredictionDrafter
from freetoken.speculative.speculator import Speculator

log = logging.getLogger(__name__)

# A copy of the target is nearly always right once its token leads clearly. Another model can be sure and wrong.
_SELF_DRAFT_LOG_ODDS_PER_MARGIN = 3.0
_DRAFT_MODEL_LOG_ODDS_PER_MARGIN = 1.0
# For each weight that a token reads. Below this a 4-bit copy's pass costs over 0.6 of the target's, and gains little.
_MIN_BYTES_TO_SELF_DRAFT = 7.5 / 8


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


def draft_model_source(settings: EngineSettings, hf_configs: HfConfigs) -> ModelSource | None:
    if not settings.draft_model:
        return None
    try:
        return ModelSource(
            settings.draft_model,
            recipe="int8",
            hf_config=hf_configs.draft,
            max_model_len=settings.max_model_len,
            kv_cache_dtype=settings.kv_cache_dtype,
        )
    except NeedsTransformers as reason:
        raise StartupError(f"--draft-model cannot draft, as only transformers can run it: {reason}") from None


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

    if model := draft_model_source(settings, hf_configs):
        return DrafterConfig(use_lookup, settings.draft_tokens, model)

    if name == "self" or (name == "auto" and target.footprint.bytes_per_active_weight >= _MIN_BYTES_TO_SELF_DRAFT):
        copy = target.self_draft()
        if name == "self" and not copy.footprint.num_bytes:
            raise StartupError("--drafter self drafts at 4 bits, which is no faster than this model's own weights")
        if name == "self" or copy.footprint.num_bytes < free_bytes:
            return DrafterConfig(use_lookup, settings.draft_tokens, copy, is_self_draft=True)
        log.warning(
            "Self-drafting is off: its %.1f GB do not fit beside the KV cache. --drafter self shrinks the cache.",
            copy.footprint.num_bytes / 1e9,
        )
    return DrafterConfig(use_lookup, settings.draft_tokens)


def build_speculator(
    drafter_config: DrafterConfig,
    target: ModelSource,
    target_runner: ModelRunner | AsyncModelRunner,
    kernels: Backend,
    config: SchedulerConfig,
) -> Speculator | AsyncSpeculator:
    cheap_drafters: list[CheapDrafter] = [PredictionDrafter()]  # a new `CheapDrafter` goes in this list
    if drafter_config.use_lookup:
        cheap_drafters += [RequestLookup(), ReplyLookup()]
    fixed_length = drafter_config.fixed_length
    if drafter_config.model is None:
        (target_cost,) = profile_costs([target], [target_runner], config)
        return (AsyncSpeculator if kernels.asynchronous else Speculator)(
            cheap_drafters, target_cost, None, fixed_length
        )

    is_self_draft = drafter_config.is_self_draft
    runner = _load_draft_model(drafter_config.model, is_self_draft, target_runner, config)
    target_cost, cost = profile_costs([target, drafter_config.model], [target_runner, runner], config)
    num_state_slots = config.max_num_seqs if drafter_config.model.config.recurrent_layers else 0
    cache: DraftCache = SharedDraftCache() if is_self_draft else SeparateDraftCache(config.num_pages, num_state_slots)
    limits = (config.max_num_batched_tokens, runner.decoder.max_seq_len)
    if isinstance(runner, AsyncModelRunner):
        launch_forward = partial(_launch_with_vocab_size, runner, target.config.vocab_size)
        async_drafter = AsyncModelDrafter(launch_forward, cache, cost, *limits)
        return AsyncSpeculator(cheap_drafters, target_cost, async_drafter, fixed_length)

    assert not kernels.asynchronous
    forward = partial(_forward_with_vocab_size, runner, target.config.vocab_size)
    log_odds_per_margin = _SELF_DRAFT_LOG_ODDS_PER_MARGIN if is_self_draft else _DRAFT_MODEL_LOG_ODDS_PER_MARGIN
    model_drafter = ModelDrafter(forward, kernels, cache, cost, *limits, log_odds_per_margin)
    return Speculator(cheap_drafters, target_cost, model_drafter, fixed_length)


def _load_draft_model(
    source: ModelSource, is_self_draft: bool, target_runner: ModelRunner | AsyncModelRunner, config: SchedulerConfig
) -> ModelRunner | AsyncModelRunner:
    kernels = target_runner.decoder.kernels
    max_model_len = min(config.max_model_len, source.config.max_model_len)
    if is_self_draft:
        decoder = source.load(kernels, max_model_len, "Making a copy to draft", target_runner.decoder)
        kv_cache = target_runner.kv_cache
    else:
        decoder = source.load(kernels, max_model_len, "Loading the draft model")
        kv_cache = decoder.new_kv_cache(config.num_pages, num_state_slots=config.max_num_seqs, kv_dtype=source.kv_dtype)
    limits = (config.max_num_batched_tokens, config.max_num_seqs)
    if isinstance(target_runner, AsyncModelRunner):
        return AsyncModelRunner(decoder, kv_cache, *limits, target_runner.kernels, target_runner.table)
    return ModelRunner(decoder, kv_cache, *limits)


def _forward_with_vocab_size(runner: ModelRunner, vocab_size: int, spans: list[TokenSpan]) -> list[Tensor]:
    """Models that share a tokenizer may pad their vocabularies differently. Run one as if it had the target's size."""
    own_size = runner.decoder.config.vocab_size
    if own_size == vocab_size:
        return runner.forward(spans)
    spans = [span._replace(token_ids=[token if token < own_size else 0 for token in span.token_ids]) for span in spans]
    return [F.pad(logits, (0, vocab_size - own_size), value=-math.inf) for logits in runner.forward(spans)]


def _launch_with_vocab_size(
    runner: AsyncModelRunner, vocab_size: int, relative_spans: list[RelativeSpan], spans: list[TokenSpan]
) -> Tensor:
    """Likewise. Here the runner itself replaces the ids that its model lacks."""
    logits = runner.launch(relative_spans, spans)
    if runner.vocab_size == vocab_size:
        return logits
    return F.pad(logits, (0, vocab_size - runner.vocab_size), value=-math.inf)
