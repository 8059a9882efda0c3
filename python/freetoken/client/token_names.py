"""Finds the token ids behind a server's logprobs, which name each token only by its text."""

from collections import defaultdict
from typing import TYPE_CHECKING

from freetoken.message import TokenLogprob
from freetoken.protocol.openai import token_text
from freetoken.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class TokenNames:
    """Several ids can share a name: SentencePiece has both "A" and <0x41>, and the ids that pad a vocabulary have none.

    A request that bans `banned_ids` generates only tokens that `generated_ids` identifies. Special tokens are banned
    too, because a multimodal wrapper takes some of them for the place of an image.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int) -> None:
        vocabulary = Vocabulary(tokenizer)
        self.names = [token_text(TokenLogprob(vocabulary.token_bytes(i), None)) for i in range(vocab_size)]
        ids_by_name: defaultdict[str, list[int]] = defaultdict(list)
        for token_id, name in enumerate(self.names):
            ids_by_name[name].append(token_id)

        self.unique_ids = {name: ids[0] for name, ids in ids_by_name.items() if len(ids) == 1}
        # SentencePiece numbers its single bytes first, so the last id is the one that a model is trained to use.
        self.generated_ids = {name: ids[-1] for name, ids in ids_by_name.items() if not vocabulary.is_skipped(ids[-1])}
        self.banned_ids = set(range(vocab_size)) - set(self.generated_ids.values())
