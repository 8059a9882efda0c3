"""Asking drafters directly."""

from itertools import islice

from freetoken.speculative.drafter import DraftRequest


def draft_request(token_ids, uid=0, **fields):
    defaults = {"num_prompt_tokens": 0, "num_remaining_tokens": 99, "max_draft_tokens": 32, "prepare_row": None}
    return DraftRequest(uid=uid, token_ids=token_ids, **defaults | fields)


def proposed(drafter, request, draft=(), limit=3):
    return [each.token for each in islice(drafter.propose(request, list(draft)), limit)]
