"""The limits within which the scheduler works. `engine/memory.py` chooses them at start-up."""

from dataclasses import dataclass

from freetoken.kv_cache import PAGE_SIZE
from freetoken.message import GenerateMsg


@dataclass(frozen=True)
class SchedulerConfig:
    max_model_len: int  # one such sequence must fit in the pages, so that the oldest request can always finish
    num_pages: int
    max_num_seqs: int  # requests running at once
    max_num_batched_tokens: int  # rows in one step, drafts included
    num_lookahead_tokens: int = 0  # the most draft tokens to reserve pages for; 0 without speculation
    enable_prefix_caching: bool = True
    # For a model with these kinds of layer. Each group must have room for one request with guidance.
    sliding_window: int | None = None
    num_window_pages: int = 0
    num_state_slots: int = 0

    @property
    def max_tokens_ahead(self) -> int:
        """Of one sequence, that a step in flight and the next one compute."""
        return 2 * self.max_num_batched_tokens

    @property
    def max_num_spans(self) -> int:
        """In one step. A request has two sequences under classifier-free guidance."""
        return min(2 * self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def max_cfg_tokens(self) -> int:
        """Tokens that are sure to fit in the two sequences of a request with classifier-free guidance.

        Each may end part way into a page, and a step needs a row for each.
        """
        if self.max_num_batched_tokens < 2:
            return 0
        return (self.num_pages - 1) * PAGE_SIZE

    def max_output_tokens(self, msg: GenerateMsg) -> int:
        """The request's `max_tokens`, cut to what the context and the KV cache can hold."""
        limit = self.max_model_len - max(len(msg.prompt_ids), len(msg.negative_ids))
        if msg.negative_ids:  # both sequences hold a copy of the output
            limit = min(limit, (self.max_cfg_tokens - len(msg.prompt_ids) - len(msg.negative_ids)) // 2)
        if msg.params.max_tokens is not None:
            limit = min(limit, msg.params.max_tokens)
        return limit
