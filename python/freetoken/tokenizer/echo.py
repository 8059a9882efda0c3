"""The `echo` option of completions, which returns the prompt at the start of the reply."""

import codecs
from collections.abc import Sequence

from freetoken.message import Logprobs, TokenLogprob
from freetoken.tokenizer.vocabulary import Vocabulary


class PromptEcho:
    """A prompt's text, and where each of its tokens starts in that text."""

    def __init__(
        self, vocabulary: Vocabulary, prompt_ids: Sequence[int], prompt_text: str | None, with_logprobs: bool
    ) -> None:
        """A prompt that was sent as text is returned unchanged. One sent as ids is decoded, special tokens and all."""
        self._vocabulary = vocabulary
        self._with_logprobs = with_logprobs
        self._tokens: list[tuple[bytes, int]] = []  # each token's bytes, and its offset in characters

        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        chunks = []
        offset = 0
        at_start = True
        for token_id in prompt_ids:
            token_bytes = vocabulary.token_bytes(token_id, at_start)
            self._tokens.append((token_bytes, offset))
            if not vocabulary.is_skipped(token_id):
                at_start = False
            elif prompt_text is not None and not prompt_text.startswith(token_bytes.decode(), offset):
                continue  # the tokenizer added this special token, such as a BOS, so it takes no room in the text
            chunk = decoder.decode(token_bytes)
            chunks.append(chunk)
            offset += len(chunk)
        chunks.append(decoder.decode(b"", final=True))
        self.text = "".join(chunks) if prompt_text is None else prompt_text

    def logprobs(self, prompt_logprobs: list[Logprobs]) -> list[TokenLogprob]:
        """`prompt_logprobs` starts at the second token. Nothing predicts the first, so it has no logprob."""
        if not self._with_logprobs:
            return []
        first_bytes, _ = self._tokens[0]
        entries = [TokenLogprob(first_bytes, None)]
        for (token_bytes, offset), logprobs in zip(self._tokens[1:], prompt_logprobs, strict=True):
            top = self._vocabulary.top_logprobs(logprobs.top)
            entries.append(TokenLogprob(token_bytes, logprobs.chosen, offset, top))
        return entries
