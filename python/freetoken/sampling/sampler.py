"""One request's way of choosing a token."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from freetoken.grammar.state import Grammars
from freetoken.kernels.interface import Kernels, RowSamplingParams, RowToSample
from freetoken.message import SamplingParams
from freetoken.sampling.bias import bias
from freetoken.sampling.guidance import guide
from freetoken.sampling.min_tokens import min_tokens
from freetoken.sampling.noise import noise_key
from freetoken.sampling.processor import Processor
from freetoken.sampling.processors import occurrence, repetition
from freetoken.sampling.shaping import shaping

_GREEDY_BELOW = 1e-5  # dividing by less could overflow
_DECISIVE_LEAD = 5.0
_UNSHAPED = RowSamplingParams()


@dataclass(frozen=True)
class SamplingSetup:
    """What every request to one model shares."""

    kernels: Kernels
    eos_token_ids: frozenset[int] = frozenset()
    grammars: Grammars | None = None
    watermark: Processor | None = None


class Sampler:
    def __init__(self, params: SamplingParams, setup: SamplingSetup, prompt: Sequence[int] = ()) -> None:
        self.grammar = setup.grammars.start(params.grammar) if params.grammar and setup.grammars else None
        # A grammar that is complete allows nothing but EOS, so that cannot be ignored.
        eos = () if params.ignore_eos and not self.grammar else setup.eos_token_ids
        self.stop_ids = frozenset([*params.stop_token_ids, *eos])
        self._kernels = setup.kernels
        self._guidance_scale = params.guidance_scale
        self._greedy = params.temperature < _GREEDY_BELOW
        self.temperature = 1.0 if self._greedy else params.temperature
        self._seed = secrets.randbits(63) if params.seed is None else params.seed
        self._processors = list(self._choose_processors(params, setup, prompt))
        self._shaping = (
            _UNSHAPED if self._greedy else RowSamplingParams(self.temperature, params.top_k, params.top_p, params.min_p)
        )
        if setup.watermark:  # it comes after the shaping, which so cannot be left to the draw
            self._processors += [shaping(self._shaping, setup.kernels), setup.watermark]
            self._shaping = _UNSHAPED

    def choice(self, logits: Tensor, reply: Sequence[int], unconditional: Tensor | None = None) -> RowToSample:
        """Of the token that follows `reply`. The same arguments always give the same one."""
        if unconditional is not None:
            logits = guide(logits, unconditional, self._guidance_scale, self._kernels)
        for process in self._processors:
            logits = process(logits, reply)
        return RowToSample(logits, self._key(reply), self._shaping)

    def guess(self, logits: Tensor, reply: list[int], draft: list[int]) -> RowToSample:
        """Of the token to follow `draft`, from a draft model's logits.

        It meets the noise that the target will, so the two agree far more often than independent samples would.
        """
        reply = reply + draft
        for process in self._processors:
            if process is not self.grammar or (self.grammar.has_mask() and not draft):  # it knows one position only
                logits = process(logits, reply)
        return RowToSample(logits, self._key(reply), self._shaping, _DECISIVE_LEAD / self.temperature)

    def _key(self, reply: Sequence[int]) -> int | None:
        return None if self._greedy else noise_key(self._seed, len(reply))

    def _choose_processors(
        self, params: SamplingParams, setup: SamplingSetup, prompt: Sequence[int]
    ) -> Iterator[Processor]:
        """In transformers' order."""
        device = setup.kernels.device
        if params.logit_bias:
            yield bias(params.logit_bias, device)
        if params.repetition_penalty != 1:
            yield repetition(params.repetition_penalty, prompt, device)
        if params.presence_penalty or params.frequency_penalty:
            yield occurrence(params.presence_penalty, params.frequency_penalty, device)
        if params.min_tokens:
            yield min_tokens(params.min_tokens, self.stop_ids, device)
        if self.grammar:
            yield self.grammar
