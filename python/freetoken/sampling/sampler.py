"""One request's way of choosing a token."""

import secrets
from collections.abc import Iterator, Sequence

from torch import Tensor

from freetoken.kernels.interface import Kernels
from freetoken.message import SamplingParams
from freetoken.sampling.bias import bias
from freetoken.sampling.noise import noise_key
from freetoken.sampling.processor import Processor
from freetoken.sampling.shaping import temperature, truncation

_GREEDY_BELOW = 1e-5  # dividing by less could overflow


class Sampler:
    def __init__(self, params: SamplingParams, kernels: Kernels) -> None:
        self._kernels = kernels
        self._greedy = params.temperature < _GREEDY_BELOW
        self._seed = secrets.randbits(63) if params.seed is None else params.seed
        self._processors = list(self._choose_processors(params))

    def __call__(self, logits: Tensor, reply: Sequence[int]) -> int:
        """The token that follows `reply`. The same arguments always give the same one."""
        for process in self._processors:
            logits = process(logits, reply)
        if self._greedy:
            token = self._kernels.argmax(logits)
        else:
            token = self._kernels.draw(logits, noise_key(self._seed, len(reply)))
        if token < 0:
            raise FloatingPointError("the model's logits are not finite")
        return token

    def _choose_processors(self, params: SamplingParams) -> Iterator[Processor]:
        """In transformers' order."""
        if params.logit_bias:
            yield bias(params.logit_bias, self._kernels.device)
        if not self._greedy:
            if params.temperature != 1:
                yield temperature(params.temperature)
            if params.top_k > 0 or params.top_p < 1 or params.min_p > 0:
                yield truncation(params.top_k, params.top_p, params.min_p, self._kernels)
