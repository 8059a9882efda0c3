"""`echo`: a prompt as the start of its own completion."""

import codecs
from collections.abc import Sequence

from freetoken.message import Logprobs, TokenLogprob
from freetoken.tokenizer.vocabulary import Vocabulary


class Echo:
    def __init__(self, vocabulary: Vocabulary, ids: Sequence[int], given: str | None, scored: bool) -> None:
        """A prompt that was `given` as text comes back unchanged. Special tokens in a list of ids are spelled out."""
        self._vocabulary = vocabulary
        self._scored = scored
        self._tokens: list[tuple[bytes, int]] = []  # with their offsets in the text
        utf8, pieces, length, begun = codecs.getincrementaldecoder("utf-8")(errors="replace"), [], 0, False
        for token in ids:
            raw = vocabulary.spell(token, not begun)
            self._tokens.append((raw, length))
            # The tokenizer may have added special tokens of its own, which are not in the text.
            if given is None or not vocabulary.is_silent(token) or given.startswith(raw.decode(), length):
                pieces.append(utf8.decode(raw))
                length += len(pieces[-1])
            begun = begun or not vocabulary.is_silent(token)
        self.text = "".join([*pieces, utf8.decode(b"", True)]) if given is None else given

    def logprobs(self, scores: list[Logprobs]) -> list[TokenLogprob]:
        """Nothing predicts the first token, so it has no logprob."""
        if not self._scored:
            return []
        return [TokenLogprob(self._tokens[0][0], None)] + [
            TokenLogprob(raw, score.chosen, offset, self._vocabulary.describe(score.top))
            for (raw, offset), score in zip(self._tokens[1:], scores, strict=True)
        ]
