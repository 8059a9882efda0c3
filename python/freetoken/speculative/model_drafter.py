"""Drafting with a model, one batched pass at a time. A pass also checks the cheap drafters' guesses in rows that
cost almost nothing, so it often settles several tokens."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from freetoken.engine.model_runner import Span
from freetoken.kernels.interface import Kernels, SampledToken
from freetoken.kv_cache.page_pool import Sequence
from freetoken.sampling.batch import Line, pick_lines
from freetoken.speculative.cost_model import Load, StepCost
from freetoken.speculative.draft import Draft
from freetoken.speculative.draft_cache import DraftCache, shared_length
from freetoken.speculative.drafter import Guess, Query
from freetoken.speculative.planner import Bid

_MOST_PROBES = 3  # tokens of the tail that a pass checks
_WORTH_PROBING = 0.15
_HOPE = 0.85  # how often the model is taken to be right, until a request shows otherwise
_JUDGING, _FORGIVING = 0.08, 0.008  # how fast that moves: with each of its tokens, and back with each idle step
_LEADS = (0.15, 0.4, 0.8, 1.5, 3.0)  # the bounds of the classes in which its tokens are calibrated


@dataclass
class _State:
    sequence: Sequence | None = None  # None: no more passes in this step
    written: list[int] = field(default_factory=list)  # in this step, after the sequence's computed tokens
    accuracy: float = _HOPE


@dataclass
class ModelDrafter:
    model: Callable[[list[Span]], list[Tensor]]  # with the target's vocabulary
    kernels: Kernels
    cache: DraftCache
    cost: StepCost
    rows: int  # in one pass
    context: int
    sharpness: float  # log-odds of being right for each unit by which its token leads; calibration refines this
    _states: defaultdict[int, _State] = field(default_factory=lambda: defaultdict(_State))

    def begin(self, draft: Draft) -> None:
        state = self._states[draft.query.uid]
        if not state.written:  # it sat the last step out, and must be given another chance some time
            state.accuracy += _FORGIVING * max(_HOPE - state.accuracy, 0)
        state.sequence, state.written = self.cache.resume(draft.query, state.written), []

    def can_extend(self, draft: Draft) -> bool:
        length = len(draft.query.tokens) + len(draft.settled) + _MOST_PROBES
        return draft.open and self._states[draft.query.uid].sequence is not None and length <= self.context

    def bid(self, draft: Draft, gain: float) -> Bid:
        """A pass gains a token if it mends the tail's first mistake, unless that lies beyond the rows of the pass."""
        state, position, probes = self._states[draft.query.uid], len(draft.query.tokens), len(_probes(draft))
        assert state.sequence
        unaided = math.prod(guess.chance for guess in draft.tail[: probes + 1]) if len(draft.tail) > probes else 0
        behind = 0 if state.written else state.sequence.pending - 1
        catching_up = self.cost(Load.at(position // 2, behind + 1)) - self.cost(Load.at(position // 2, 1))
        return Bid(
            draft.reach * state.accuracy * (1 - unaided),
            Load.at(position, 1 + probes),
            draft.load(1),
            catching_up * gain / _tokens_to_come(draft.query),
        )

    def extend(self, drafts: list[Draft], rows: int | None = None) -> None:
        """One pass. A draft that is further behind than the pass has rows only catches up."""
        jobs, rows = [], rows or self.rows
        for draft in drafts:
            if span := self._next_span(draft, rows):
                jobs.append((draft, span))
                rows -= len(span.tokens)
            if not (span and span.logits):
                self._states[draft.query.uid].sequence = None
        if not jobs:
            return
        drafts, spans = [draft for draft, _ in jobs], [span for _, span in jobs]
        with self.cost.timing(Load.of(spans)):
            lines = list(map(_line, drafts, self.model(spans)))
            for draft, picks in zip(drafts, pick_lines(self.kernels, lines), strict=True):
                self._settle(draft, picks)

    def forget(self, uid: int) -> None:
        self._states.pop(uid, None)
        self.cache.forget(uid)

    def _next_span(self, draft: Draft, rows: int) -> Span | None:
        state = self._states[draft.query.uid]
        sequence = state.sequence
        assert sequence
        known = sequence.tokens[sequence.computed :] + draft.settled
        kept = shared_length(state.written, known[:-1])
        text = (known + _probes(draft))[: kept + rows]
        if not rows or not self.cache.pool.grow(sequence, sequence.computed + len(text)):
            return None
        state.written = text
        return Span(text[kept:], sequence.computed + kept, sequence.pages, max(0, len(text) - len(known) + 1))

    def _settle(self, draft: Draft, picks: Iterator[SampledToken]) -> None:
        state, before = self._states[draft.query.uid], len(draft.settled)
        for guess in draft.settle(self._walk(draft, picks)):
            state.accuracy += _JUDGING * (guess.chance - state.accuracy)
        if len(draft.settled) == before:
            state.sequence = None

    def _walk(self, draft: Draft, picks: Iterator[SampledToken]) -> Iterator[Guess]:
        """The model's own tokens, for as long as the rows were computed from them."""
        for row, (token, lead) in enumerate(picks):
            if token < 0:
                return
            lead *= draft.query.temperature
            rival = draft.tail[row] if row < len(draft.tail) else Guess(-1, 0.0)
            support = 0 if rival.chance < 0.3 else 1 if rival.token == token else -1
            odds = math.exp(min(self.sharpness * lead + support - 0.3, 5))
            yield Guess(token, odds / (1 + odds), "model", (bisect(_LEADS, lead), support))
            if token != rival.token:
                return


def _line(draft: Draft, logits: Tensor) -> Line:
    tokens, settled = draft.tokens, len(draft.settled)
    return Line(draft.query.choice(logits[row], tokens[: settled + row]) for row in range(logits.shape[0]))


def _tokens_to_come(query: Query) -> int:
    """Over which catching up must pay for itself. A reply that has gone on for long is likely to go on further."""
    return min(query.room, 32 + 2 * (len(query.tokens) - query.prompt_length))


def _probes(draft: Draft) -> list[int]:
    tokens, reach = [], 1.0
    for guess in draft.tail[: min(_MOST_PROBES, draft.limit - len(draft.settled) - 1)]:
        if (reach := reach * guess.chance) < _WORTH_PROBING:
            break
        tokens.append(guess.token)
    return tokens
