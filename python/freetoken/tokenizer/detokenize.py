"""Token ids to text and counts. Both come out as if the ids had arrived one at a time."""

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING

from freetoken.message import DetokenizeMsg, FinishReason, Logprobs, TextMsg, TokenLogprob, Usage
from freetoken.tokenizer.stop import StopScanner
from freetoken.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Reply:
    """One request's text so far. It keeps at most a partial character and a partial stop string."""

    def __init__(self, vocabulary: Vocabulary, prompt_tokens: int, stop: Sequence[str], begun: bool) -> None:
        self.usage = Usage(prompt_tokens)
        self.finish_reason: FinishReason | None = None
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopScanner(stop)
        self._begun = begun  # whether any text comes before the next token
        self._length = 0

    def extend(self, msg: DetokenizeMsg) -> TextMsg:
        """Walk a step's tokens in order, as far as the one that ends the reply."""
        text, logprobs, taken = "", [], 0
        for taken, token in enumerate(msg.token_ids, start=1):
            if msg.logprobs:
                logprobs.append(self._describe(token, msg.logprobs[taken - 1]))
            is_stop_token = msg.finish_reason == "stop" and taken == len(msg.token_ids)
            if not is_stop_token and not self._vocabulary.is_silent(token):
                text += self._add(self._vocabulary.spell(token, not self._begun))
            if self._stops.stopped:
                break
        self._count(msg, taken)

        if msg.finished and not self._stops.stopped:
            text += self._add(b"", last=True)
        if msg.finished or self._stops.stopped:
            self.finish_reason = "stop" if self._stops.stopped else msg.finish_reason or "stop"
        return TextMsg(msg.uid, text, logprobs, self.finish_reason, self.usage if self.finish_reason else None)

    def _add(self, raw: bytes, last: bool = False) -> str:
        piece = self._utf8.decode(raw, last)
        self._begun = True
        self._length += len(piece)
        return self._stops.feed(piece, last)

    def _describe(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        spell, first = self._vocabulary.spell, not self._begun
        top = [TokenLogprob(spell(other, first), logprob) for other, logprob in logprobs.top]
        return TokenLogprob(spell(token, first), logprobs.chosen, self._length, top)

    def _count(self, msg: DetokenizeMsg, taken: int) -> None:
        if not taken:
            return
        usage = self.usage
        if not usage.completion_tokens:
            usage.first_token_s, usage.cached_tokens = msg.elapsed_s, msg.cached_tokens
        usage.last_token_s = msg.elapsed_s
        usage.completion_tokens += taken
        usage.drafted += msg.drafted
        usage.accepted += min(taken - 1, msg.drafted)  # a step's last token counts as the target's own


class DetokenizeManager:
    """The replies in flight, by uid. A finished message frees its uid."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._vocabulary = Vocabulary(tokenizer)
        self._replies: dict[int, Reply] = {}

    def detokenize(self, msgs: Sequence[DetokenizeMsg]) -> list[str]:
        """The new text for each message, in order. Special tokens give none."""
        return [out.text if (out := self.advance(msg)) else "" for msg in msgs]

    def open(self, uid: int, prompt_ids: Sequence[int] = (), stop: Sequence[str] = (), continues: bool = False) -> None:
        """Describe a request before its first message. If its text `continues` the prompt, a leading space stays."""
        begun = continues and not all(map(self._vocabulary.is_silent, prompt_ids))
        self._replies[uid] = Reply(self._vocabulary, len(prompt_ids), stop, begun)

    def advance(self, msg: DetokenizeMsg) -> TextMsg | None:
        """None if a stop string has ended the reply already."""
        if msg.uid not in self._replies:
            self.open(msg.uid)
        reply = self._replies.pop(msg.uid) if msg.finished else self._replies[msg.uid]
        return None if reply.finish_reason else reply.extend(msg)

    def discard(self, uid: int) -> None:
        self._replies.pop(uid, None)
