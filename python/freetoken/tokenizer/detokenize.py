"""Token ids to text and counts. Both come out as if the ids had arrived one at a time."""

import codecs
from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING

from freetoken.chat.reply_structure import Outline
from freetoken.message import (
    DetokenizeMsg,
    FinishReason,
    Logprobs,
    Part,
    TextMsg,
    TokenLogprob,
    Trace,
    TracedToken,
    Usage,
)
from freetoken.tokenizer.echo import Echo
from freetoken.tokenizer.output_parser import Splitter, joined
from freetoken.tokenizer.prediction import Overlap
from freetoken.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Reply:
    """One request's text so far. It keeps only what it cannot yet place, such as part of a character or a marker."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_ids: Sequence[int] = (),
        continues: bool = False,
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        echo: Echo | None = None,
        overlap: Overlap | None = None,
        outline: Outline = Outline(),  # noqa: B008
        traced: bool = False,
    ) -> None:
        """If the text `continues` the prompt, a leading space stays."""
        self.usage = Usage(len(prompt_ids))
        self.finish_reason: FinishReason | None = None
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._splitter = Splitter(stop, outline.thinking, outline.calling)
        self._markers = {marker.encode() for marker in outline.markers if marker}
        self._min_tokens = min_tokens
        self._echo = echo
        self._overlap = overlap
        self._traced = traced
        self._begun = continues and not all(map(vocabulary.is_silent, prompt_ids))  # text comes before the next token
        self._length = len(echo.text) if echo else 0

    def extend(self, msg: DetokenizeMsg) -> TextMsg:
        """Walk a step's tokens in order, as far as the one that ends the reply."""
        out, pieces = TextMsg(msg.uid, []), []
        if self._echo and msg.finish_reason != "abort":
            out.parts, out.logprobs = [Part("text", self._echo.text)], self._echo.logprobs(msg.prompt_logprobs)
            self._echo = None
        for index, token in enumerate(msg.token_ids):
            self.usage.completion_tokens += 1
            if self._overlap:
                self._overlap.add(token)
            if msg.logprobs:
                out.logprobs.append(self._describe(token, msg.logprobs[index]))
            is_stop_token = msg.finish_reason == "stop" and index == len(msg.token_ids) - 1
            speaks = not is_stop_token and self._speaks(token)
            piece = self._add(self._vocabulary.spell(token, not self._begun), out.parts) if speaks else ""
            pieces.append(TracedToken(piece, "target", speaks and self._splitter.thought))
            if self._splitter.ended:
                break
        self._record(msg, len(pieces))

        if msg.finished and not self._splitter.ended:
            rest = self._add(b"", out.parts, last=True)
            if pieces:
                pieces[-1].text += rest
        if msg.finished or self._splitter.ended:
            reason = "stop" if self._splitter.ended else msg.finish_reason or "stop"
            self.finish_reason = "tool_calls" if reason == "stop" and self._splitter.called else reason
            out.finish_reason, out.usage, out.stop_string = self.finish_reason, self.usage, self._splitter.stops.found
        if self._traced:
            out.trace = self._trace(pieces, msg.drafters)
        out.parts = joined(out.parts)
        return out

    def _speaks(self, token: int) -> bool:
        return not self._vocabulary.is_silent(token) or self._vocabulary.spell(token) in self._markers

    def _add(self, raw: bytes, parts: list[Part], last: bool = False) -> str:
        """Returns the characters that these bytes complete. `parts` gets whatever can now be placed."""
        piece = self._utf8.decode(raw, last)
        self._begun = True
        self._length += len(piece)
        parts += self._splitter.feed(piece, last, armed=self.usage.completion_tokens > self._min_tokens)
        if self._splitter.thought:
            self.usage.reasoning_tokens = self.usage.completion_tokens
        return piece

    def _trace(self, tokens: list[TracedToken], drafters: list[str]) -> Trace:
        for token, drafter in zip(tokens[:-1], drafters, strict=False):
            token.source = drafter
        return Trace(tokens, copy(self.usage))

    def _describe(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        raw, top = (
            self._vocabulary.spell(token, not self._begun),
            self._vocabulary.describe(logprobs.top, not self._begun),
        )
        return TokenLogprob(raw, logprobs.chosen, self._length, top)

    def _record(self, msg: DetokenizeMsg, taken: int) -> None:
        usage = self.usage
        if usage.completion_tokens == taken:
            usage.started_at, usage.first_token_at, usage.cached_tokens = msg.started_at, msg.at, msg.cached_tokens
        usage.last_token_at = max(usage.last_token_at, msg.at)
        usage.drafted += msg.drafted
        usage.accepted += min(max(taken - 1, 0), msg.drafted)  # a step's last token counts as the target's own
        if self._overlap:
            usage.predicted, usage.predicted_well = self._overlap.predicted, self._overlap.length


class DetokenizeManager:
    """The replies in flight, by uid. A finished message frees its uid."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.vocabulary = Vocabulary(tokenizer)
        self._replies: dict[int, Reply] = {}

    def detokenize(self, msgs: Sequence[DetokenizeMsg]) -> list[str]:
        """The new text for each message, in order. Special tokens give none."""
        return [out.text if (out := self.advance(msg)) else "" for msg in msgs]

    def open(self, uid: int, reply: Reply) -> None:
        """For a request that needs more than plain text, before its first message."""
        self._replies[uid] = reply

    def advance(self, msg: DetokenizeMsg) -> TextMsg | None:
        """None if a stop string has ended the reply already."""
        if msg.uid not in self._replies:
            self.open(msg.uid, Reply(self.vocabulary))
        reply = self._replies.pop(msg.uid) if msg.finished else self._replies[msg.uid]
        return None if reply.finish_reason else reply.extend(msg)

    def discard(self, uid: int) -> None:
        self._replies.pop(uid, None)
