"""A request as the scheduler holds it: one choice of one prompt."""

import math
import time
from collections.abc import Iterator

from torch import Tensor

from freetoken.errors import RequestError
from freetoken.kernels.interface import RowToSample, SampledToken
from freetoken.kv_cache.page_pool import Sequence
from freetoken.message import DetokenizeMsg, FinishReason, GenerateMsg, Logprobs
from freetoken.sampling.batch import Line
from freetoken.sampling.logprobs import logprobs_of
from freetoken.sampling.sampler import Sampler, SamplingSetup
from freetoken.speculative.drafter import Query
from freetoken.speculative.verify import walk


class Request:
    def __init__(self, msg: GenerateMsg, setup: SamplingSetup, room: int) -> None:
        self.uid = msg.uid
        self.request_id = msg.request_id
        self.queued_at = time.monotonic() if msg.leads else math.inf
        self.params = params = msg.params
        self.sequence = Sequence(list(msg.prompt_ids), params.cache_salt)
        # Under guidance a twin has another prompt, and after that the same tokens and drafts.
        self.sequences = [
            self.sequence,
            *([Sequence(list(msg.negative_ids), params.cache_salt)] if msg.negative_ids else []),
        ]
        self.reply: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.admitted_at: float | None = None  # this and the next describe the first admission
        self.cached_tokens = 0
        self._prompt = msg.prompt_ids
        self._prediction = msg.prediction_ids
        self._prompt_logprobs: list[Logprobs] = []  # from the second token on
        self._kernels = setup.kernels
        self._sampler = Sampler(params, setup, msg.prompt_ids)
        self._max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - len(self.reply)

    @property
    def unscored(self) -> range:
        """Positions whose logits are still needed for the prompt's logprobs, so that no cache hit may skip them."""
        return range(len(self._prompt_logprobs), len(self._prompt) - 1 if self.params.prompt_logprobs else 0)

    def can_sample(self) -> bool:
        return not self._sampler.grammar or self._sampler.grammar.ready()

    def as_query(self) -> Query:
        return Query(
            self.uid,
            self.sequence,
            prompt_length=len(self._prompt),
            room=self.tokens_left - 1,  # a step always adds one token of the target's own
            choice=lambda logits, draft: self._sampler.guess(logits, self.reply, draft),
            temperature=self._sampler.temperature,
            length=self.params.speculation,
            width=len(self.sequences),
            stop_ids=self._sampler.stop_ids,
            forced=tuple(self._sampler.grammar.forced()) if self._sampler.grammar else (),
            prediction=self._prediction,
        )

    def score_prompt(self, logits: Tensor) -> None:
        """Take the rows of the next positions in `unscored`."""
        tokens = self._prompt[len(self._prompt_logprobs) + 1 :][: len(logits)]
        self._prompt_logprobs += self._logprobs(logits, tokens)

    def line(self, draft: list[int], logits: list[Tensor]) -> Line:
        """From each sequence's logits: one row for its last token, and one for each draft."""
        text, (own, *twin) = self.reply + draft, logits

        def choice(row: int) -> RowToSample:
            return self._sampler.choice(own[row], text[: len(text) - len(draft) + row], *(each[row] for each in twin))

        return Line(map(choice, range(len(draft) + 1)), stateful=self._sampler.grammar is not None)

    def verify(self, draft: list[int], picks: Iterator[SampledToken], logits: Tensor, now: float) -> DetokenizeMsg:
        """Extend the reply with the picks of its `line`, as far as they bear the draft out."""
        assert self.admitted_at is not None
        prompt_logprobs = [] if self.reply else self._prompt_logprobs
        if self.tokens_left:
            tokens = walk(draft, lambda row: self._commit(next(picks).token), self._must_pause)
        else:
            tokens, self.finish_reason = [], "length"
        return DetokenizeMsg(
            self.uid,
            tokens,
            finished=self.finish_reason is not None,
            finish_reason=self.finish_reason,
            logprobs=self._logprobs(logits, tokens),
            prompt_logprobs=prompt_logprobs,
            drafted=len(draft),
            cached_tokens=self.cached_tokens,
            started_at=self.admitted_at,
            at=now,
        )

    def _must_pause(self) -> bool:
        return self.finish_reason is not None or not self.can_sample()

    def _commit(self, token: int) -> int:
        if token < 0:
            raise RequestError("the model's logits are not finite", code="model_failed", status=500)
        self.reply.append(token)
        for sequence in self.sequences:
            sequence.tokens.append(token)
        if token in self._sampler.stop_ids:
            self.finish_reason = "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"
        elif self._sampler.grammar:
            self._sampler.grammar.advance(token)
        return token

    def _logprobs(self, logits: Tensor, tokens: list[int]) -> list[Logprobs]:
        if (alternatives := self.params.logprobs) is None:
            return []
        return [logprobs_of(logits[row], token, alternatives, self._kernels) for row, token in enumerate(tokens)]
