"""A request's sampling parameters, with what they leave open filled in. Both kinds of sampler start from these."""

import secrets

from freetoken.grammar.state import GrammarCache
from freetoken.kernels.interface import RowSamplingParams
from freetoken.message import SamplingParams

_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow


class SamplingControls:
    def __init__(self, params: SamplingParams, eos_token_ids: frozenset[int], grammars: GrammarCache | None) -> None:
        self.params = params
        self.seed = secrets.randbits(63) if params.seed is None else params.seed
        self.is_greedy = params.temperature < _GREEDY_BELOW
        self.truncation = RowSamplingParams()
        if not self.is_greedy:
            self.truncation = RowSamplingParams(params.temperature, params.top_k, params.top_p, params.min_p)
        self.has_penalties = bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)

        self.grammar = grammars.new_state(params.grammar) if params.grammar and grammars else None
        self.stop_ids = frozenset(params.stop_token_ids)
        if self.grammar or not params.ignore_eos:  # a complete grammar allows nothing but EOS, so that must count
            self.stop_ids |= eos_token_ids
