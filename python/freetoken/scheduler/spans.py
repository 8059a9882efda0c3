"""A running request's part in a step: which of its tokens to compute, within what is left of the token budget."""

from collections.abc import Callable

from freetoken.kv_cache.sequence import StateSpan, TokenSpan
from freetoken.kv_cache.state_group import StateGroup
from freetoken.scheduler.plan import UNSEEN_TOKEN, ScheduledRequest
from freetoken.scheduler.request import Request

_NO_STATE = StateSpan()


def schedule_unseen_token(
    request: Request, token_budget: int, wait_for_grammar_mask: Callable[[int], bool], states: StateGroup | None
) -> ScheduledRequest | None:
    """Decode on from wherever the step in flight ends."""
    if token_budget < len(request.sequences) or not wait_for_grammar_mask(request.uid):
        return None
    max_unseen_tokens = request.max_unseen_tokens
    spans = []
    for sequence_index, sequence in enumerate(request.sequences):
        min_start = len(sequence.token_ids)
        max_start = min_start + max_unseen_tokens - 1
        state = states.begin_decode_span(sequence, max_start, min_start - 1) if states else _NO_STATE
        owner = (request.uid, sequence_index)
        spans.append(TokenSpan([UNSEEN_TOKEN], min_start, sequence.pages, 1, owner, sequence.window_pages, state))
    return ScheduledRequest(request.uid, spans, 0, True, True, request.num_remaining_tokens - max_unseen_tokens)


def schedule_known_tokens(
    request: Request, token_budget: int, wait_for_grammar_mask: Callable[[int], bool], states: StateGroup | None
) -> ScheduledRequest | None:
    """As many of its pending tokens as the budget allows."""
    sequences = request.sequences
    starts = [sequence.num_computed_tokens + sequence.num_in_flight_tokens for sequence in sequences]
    ends = max_ends = [len(sequence.token_ids) for sequence in sequences]
    if states:
        max_ends = [states.max_span_end(sequence, start) for sequence, start in zip(sequences, starts, strict=True)]
    num_pending = sum(ends) - sum(starts)
    # Sampling needs the last row of each sequence in the same step. Until that is possible, those rows are held back.
    should_sample = num_pending <= token_budget and max_ends == ends and wait_for_grammar_mask(request.uid)
    is_decode = should_sample and request.num_output_tokens > 0 and num_pending == len(sequences)

    spans = []
    num_scored_tokens = 0
    for index, (sequence, start) in enumerate(zip(sequences, starts, strict=True)):
        end = min(ends[index] if should_sample else ends[index] - 1, max_ends[index], start + token_budget)
        if end == start:
            continue
        token_budget -= end - start
        num_logits = 1 if should_sample else 0
        if sequence is request.sequence:
            unscored = request.unscored_positions
            num_scored_tokens = max(min(end, unscored.stop) - max(start, unscored.start), 0)
            num_logits += num_scored_tokens
        state = _NO_STATE
        if states and is_decode:
            state = states.begin_decode_span(sequence, start, sequence.state.position)
        elif states:
            state = states.begin_prefill_span(sequence, start, end)
        token_ids = sequence.token_ids[start:end]
        owner = (request.uid, index)
        spans.append(TokenSpan(token_ids, start, sequence.pages, num_logits, owner, sequence.window_pages, state))
    if not spans:
        return None
    return ScheduledRequest(
        request.uid, spans, num_scored_tokens, should_sample, is_decode, request.num_remaining_tokens
    )
