"""One request's sampler: its logits processors, its sampling parameters and its noise."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from freetoken.grammar.state import GrammarCache
from freetoken.kernels.interface import Kernels, RowSamplingParams, RowToSample
from freetoken.message import Logprobs, SamplingParams
from freetoken.sampling import processors
from freetoken.sampling.noise import noise_key
from freetoken.sampling.processors import LogitsProcessor

_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow
_MAX_DRAFT_MARGIN = 5.0  # in logits; a draft token that leads by more is no likelier to be accepted


@dataclass(frozen=True)
class SamplingContext:
    """What the samplers of all requests share."""

    kernels: Kernels
    eos_token_ids: frozenset[int] = frozenset()
    grammars: GrammarCache | None = None
    watermark: LogitsProcessor | None = None


class Sampler:
    """Prepares one request's rows for `Kernels.sample`, which draws a token by the Gumbel-max trick."""

    def __init__(self, params: SamplingParams, context: SamplingContext, prompt_ids: Sequence[int] = ()) -> None:
        self._kernels = context.kernels
        self._guidance_scale = params.guidance_scale
        self._greedy = params.temperature < _GREEDY_BELOW
        self._seed = secrets.randbits(63) if params.seed is None else params.seed
        self.temperature = 1.0 if self._greedy else params.temperature

        self.grammar = context.grammars.new_state(params.grammar) if params.grammar and context.grammars else None
        self._grammar_mask = processors.grammar_mask(self.grammar) if self.grammar else None
        self.stop_ids = frozenset(params.stop_token_ids)
        if self.grammar or not params.ignore_eos:  # a complete grammar allows nothing but EOS, so that must count
            self.stop_ids |= context.eos_token_ids

        self._processors = self._build_processors(params, prompt_ids)
        self._row_params = RowSamplingParams()
        if not self._greedy:
            self._row_params = RowSamplingParams(self.temperature, params.top_k, params.top_p, params.min_p)
        if context.watermark:  # it acts on the truncated distribution, so truncation cannot be left to the kernel
            self._processors.append(processors.temperature_and_truncation(self._row_params, context.kernels))
            self._processors.append(context.watermark)
            self._row_params = RowSamplingParams()

    def prepare_row(
        self, logits: Tensor, output_ids: Sequence[int], unconditional: Tensor | None = None
    ) -> RowToSample:
        """For the token that follows `output_ids`. The same arguments always lead to the same token."""
        if unconditional is not None:
            logits = processors.apply_guidance(logits, unconditional, self._guidance_scale, self._kernels)
        for process in self._processors:
            logits = process(logits, output_ids)
        return RowToSample(logits, self._noise_key(len(output_ids)), self._row_params)

    def prepare_draft_row(self, logits: Tensor, output_ids: list[int], draft_ids: list[int]) -> RowToSample:
        """For the token that follows `draft_ids`, from a draft model's logits.

        The row gets the noise that the target will use at that position, so the two models agree far more often than
        independent samples would. There is no guidance, and the grammar's mask is known for the first draft token only.
        """
        mask_is_known = self.grammar is not None and not draft_ids and self.grammar.has_mask()
        output_ids = output_ids + draft_ids
        for process in self._processors:
            if process is not self._grammar_mask or mask_is_known:
                logits = process(logits, output_ids)
        max_margin = _MAX_DRAFT_MARGIN / self.temperature
        return RowToSample(logits, self._noise_key(len(output_ids)), self._row_params, max_margin)

    def _noise_key(self, output_index: int) -> int | None:
        return None if self._greedy else noise_key(self._seed, output_index)

    def _build_processors(self, params: SamplingParams, prompt_ids: Sequence[int]) -> list[LogitsProcessor]:
        """In transformers' order."""
        device = self._kernels.device
        chain = []
        if params.logit_bias:
            chain.append(processors.logit_bias(params.logit_bias, device))
        if params.repetition_penalty != 1:
            chain.append(processors.repetition_penalty(params.repetition_penalty, prompt_ids, device))
        if params.presence_penalty or params.frequency_penalty:
            chain.append(
                processors.presence_and_frequency_penalty(params.presence_penalty, params.frequency_penalty, device)
            )
        if params.min_tokens:
            chain.append(processors.min_tokens(params.min_tokens, self.stop_ids, device))
        if self._grammar_mask:
            chain.append(self._grammar_mask)
        return chain


def compute_logprobs(logits: Tensor, token: int, num_top: int, kernels: Kernels) -> Logprobs:
    """From the model's raw logits: no processor affects logprobs."""
    top_ids = kernels.top_tokens(logits, num_top)
    chosen, *top_values = kernels.log_softmax(logits)[[token, *top_ids]].tolist()
    return Logprobs(chosen, list(zip(top_ids, top_values, strict=True)))
