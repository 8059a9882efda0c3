"""One request's way of choosing a token."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from freetoken.kernels.interface import Kernels
from freetoken.message import SamplingParams
from freetoken.sampling.bias import bias
from freetoken.sampling.grammar import Grammars
from freetoken.sampling.guidance import guide
from freetoken.sampling.min_tokens import min_tokens
from freetoken.sampling.noise import noise_key
from freetoken.sampling.penalties import occurrence, repetition
from freetoken.sampling.processor import Processor
from freetoken.sampling.shaping import temperature, truncation

_GREEDY_BELOW = 1e-5  # dividing by less could overflow
_DECISIVE_LEAD = 5.0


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
        self._temperature = params.temperature
        self._greedy = params.temperature < _GREEDY_BELOW
        self._seed = secrets.randbits(63) if params.seed is None else params.seed
        self._processors = list(self._choose_processors(params, setup, prompt))

    def __call__(self, logits: Tensor, reply: Sequence[int], unconditional: Tensor | None = None) -> int:
        """The token that follows `reply`. The same arguments always give the same one."""
        if unconditional is not None:
            logits = guide(logits, unconditional, self._guidance_scale, self._kernels)
        for process in self._processors:
            logits = process(logits, reply)
        if self._greedy:
            token = self._kernels.argmax(logits)
        else:
            token = self._kernels.draw(logits, noise_key(self._seed, len(reply)))
        if token < 0:
            raise FloatingPointError("the model's logits are not finite")
        return token

    def guess(self, logits: Tensor, reply: list[int], draft: list[int]) -> tuple[int, float]:
        """For a draft model's logits: the token to follow `draft`, or -1, and its lead in those logits' units.

        It meets the noise that the target will, so the two agree far more often than independent samples would.
        """
        reply = reply + draft
        for process in self._processors:
            if process is not self.grammar or (self.grammar.has_mask() and not draft):  # it knows one position only
                logits = process(logits, reply)
        if self._greedy:
            return self._kernels.lead(logits, None, _DECISIVE_LEAD)
        token, lead = self._kernels.lead(logits, noise_key(self._seed, len(reply)), _DECISIVE_LEAD / self._temperature)
        return token, lead * self._temperature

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
        if not self._greedy:
            if params.temperature != 1:
                yield temperature(params.temperature)
            if params.top_k > 0 or params.top_p < 1 or params.min_p > 0:
                yield truncation(params.top_k, params.top_p, params.min_p, setup.kernels)
        if setup.watermark:
            yield setup.watermark
