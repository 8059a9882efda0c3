"""A request as the scheduler holds it."""

from torch import Tensor

from freetoken.kernels.interface import Kernels
from freetoken.message import DetokenizeMsg, FinishReason, GenerateMsg
from freetoken.sampling.logprobs import logprobs_of
from freetoken.sampling.sampler import Sampler
from freetoken.scheduler.pages import Sequence
from freetoken.speculative.verify import walk


class Request:
    def __init__(self, msg: GenerateMsg, kernels: Kernels, context: int, eos_token_ids: frozenset[int]) -> None:
        self.uid = msg.uid
        self.params = params = msg.params
        self.sequence = Sequence(list(msg.prompt_ids), params.cache_salt)
        self.reply: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.admitted_at: float | None = None  # this and the next describe the first admission
        self.cached_tokens = 0
        self._kernels = kernels
        self._sampler = Sampler(params, kernels)
        self._max_tokens = min(params.max_tokens or context, context - len(msg.prompt_ids))
        self._stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else eos_token_ids)}

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - len(self.reply)

    def verify(self, draft: list[int], logits: Tensor, now: float) -> DetokenizeMsg:
        """Extend the reply from a step's logits: one row for its last token, and one for each draft."""
        assert self.admitted_at is not None
        tokens = walk(draft, lambda row: self._commit(logits[row]), lambda: self.finish_reason is not None)
        logprobs = []
        if (alternatives := self.params.logprobs) is not None:
            logprobs = [
                logprobs_of(logits[row], token, alternatives, self._kernels) for row, token in enumerate(tokens)
            ]
        return DetokenizeMsg(
            self.uid,
            tokens,
            finished=self.finish_reason is not None,
            finish_reason=self.finish_reason,
            logprobs=logprobs,
            drafted=len(draft),
            cached_tokens=self.cached_tokens,
            elapsed_s=now - self.admitted_at,
        )

    def _commit(self, logits: Tensor) -> int:
        token = self._sampler(logits, self.reply)
        self.reply.append(token)
        self.sequence.tokens.append(token)
        if token in self._stop_ids:
            self.finish_reason = "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"
        return token
