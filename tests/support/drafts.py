"""Asking drafters directly."""

from itertools import islice

from freetoken.kv_cache.page_pool import Sequence
from freetoken.speculative.drafter import Query


def query(tokens, uid=0, salt="", **fields):
    return Query(uid, Sequence(tokens, salt), **{"prompt_length": 0, "room": 99, "choice": None} | fields)


def guessed(drafter, asked, draft=(), limit=3):
    return [guess.token for guess in islice(drafter.guess(asked, list(draft)), limit)]
