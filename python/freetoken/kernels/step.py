"""The kernels that keep a whole step on a GPU, from the draft passes to acceptance. `step_reference.py` defines them.

The host queues a step before it has seen the last one's tokens. So a request's tokens and sampling state live on the
device, in a slot of a `RequestTable`, and the host names a token by its offset from the slot's last one:

    token_ids[slot]   ...  the   cat  |  sat   on        `num_tokens` counts up to the bar; drafts are stored after it
    offset                 -1    0    |  1     2

The row whose input has offset `i` samples the token at offset `i + 1`, as if the drafts up to `i` had been accepted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch
from numpy.typing import NDArray
from torch import Tensor

from freetoken.kernels.interface import Kernels, SyncKernels

# An entry of `RequestTable.token_stats` is these two flags, plus COUNT_UNIT for each occurrence in the output.
IN_PROMPT = 1
IS_STOP_TOKEN = 2
COUNT_UNIT = 4


class SlotParams(NamedTuple):
    """A row of `RequestTable.params`. The defaults sample greedily from unchanged logits."""

    num_prompt_tokens: int = 0
    has_noise: bool = False
    seed_low: int = 0  # the 32-bit halves of the seed, which a float64 holds exactly
    seed_high: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    guidance_scale: float = 1.0
    has_bias: bool = False  # otherwise the slot's `bias` is stale, and is not read
    has_token_stats: bool = False  # likewise for `token_stats`, without which the next four do nothing
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0


@dataclass(frozen=True)
class RequestTable:
    """The device's state for each running request."""

    params: Tensor  # float64 [num_slots, len(SlotParams._fields)]
    num_tokens: Tensor  # int32 [num_slots], of the prompt and the output
    token_ids: Tensor  # int32 [num_slots, max_model_len]
    token_stats: Tensor  # int32 [num_slots, vocab_size]
    bias: Tensor  # float32 [num_slots, vocab_size]

    @classmethod
    def allocate(cls, num_slots: int, max_model_len: int, vocab_size: int, device: torch.device) -> "RequestTable":
        return cls(
            params=torch.zeros(num_slots, len(SlotParams._fields), dtype=torch.float64, device=device),
            num_tokens=torch.zeros(num_slots, dtype=torch.int32, device=device),
            token_ids=torch.zeros(num_slots, max_model_len, dtype=torch.int32, device=device),
            token_stats=torch.empty(num_slots, vocab_size, dtype=torch.int32, device=device),
            bias=torch.empty(num_slots, vocab_size, dtype=torch.float32, device=device),
        )

    @staticmethod
    def num_bytes(num_slots: int, max_model_len: int, vocab_size: int) -> int:
        return 4 * num_slots * (max_model_len + 2 * vocab_size)


class SamplingRow(NamedTuple):
    """The columns of `rows`, an int32 `[num_rows, 5]` tensor that lists the rows to sample."""

    slot: int
    offset: int  # of the row's input token
    logits_row: int
    unconditional_row: int = -1  # of the logits, under classifier-free guidance
    mask_row: int = -1  # of the grammar masks


class DeviceWatermark(NamedTuple):
    """SynthID's configuration, as `sampling/synthid.py` describes it."""

    keys: Tensor  # int64 [num_rounds]
    g_table: Tensor  # uint8 [table size], each 0 or 1
    context_len: int
    history_size: int
    first_marked: int  # the index of the first output token that is marked


class Event(Protocol):
    """A point in the device's queue of work."""

    def seconds_since(self, earlier: Any) -> float:
        """The device's time between the two. Both must have been reached."""


class AsyncKernels(Kernels, Protocol):
    """A back end whose calls only queue work. Nothing blocks the host but calling the result of `download`.

    A row of logits is invalid if its maximum is not finite. No kernel makes such a row valid.
    """

    asynchronous: Literal[True]

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Queue a copy to the device. The array may be changed as soon as this returns."""

    def download(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        """Queue copies to the host. The result waits for those, and not for any work that is queued later."""

    def record_event(self) -> Event: ...

    def resolve_inputs(
        self, table: RequestTable, slots: Tensor, token_ids: Tensor, positions: Tensor, vocab_size: int
    ) -> None:
        """Complete a forward pass's inputs in place. All three tensors are int32 `[num_rows]`.

        A row whose slot is not -1 has an offset in place of its token id, which becomes the token there. The position
        of the slot's last token is added to its position. Any id past `vocab_size`, a draft model's, becomes 0.
        """

    def process_logits(self, table: RequestTable, rows: Tensor, logits: Tensor, masks: Tensor) -> Tensor:
        """Returns `[len(rows), vocab_size]`, after guidance, bias, penalties, `min_tokens` and the grammar's mask.

        `masks` is uint8 `[num_masks, ceil(vocab_size / 8)]`, with a bit set for each allowed token, lowest bit first.
        """

    def apply_watermark(self, table: RequestTable, rows: Tensor, logits: Tensor, watermark: DeviceWatermark) -> None:
        """Apply the temperature, the truncation and then SynthID to `[len(rows), vocab_size]` logits, in place."""

    def sample_rows(self, table: RequestTable, rows: Tensor, logits: Tensor, is_truncated: bool) -> Tensor:
        """Returns an int32 token for each row of `[len(rows), vocab_size]` logits, or -1 if the row is invalid.

        The temperature and the truncation are applied unless `is_truncated`. Ties go to the lowest id.
        """

    def store_drafts(self, table: RequestTable, rows: Tensor, token_ids: Tensor) -> None:
        """Store a draft token after each row's input. An id of -1 is stored as 0."""

    def accept(self, table: RequestTable, rows: Tensor, token_ids: Tensor, row_starts: Tensor) -> Tensor:
        """Append each request's sampled tokens to its slot, up to the first that differs from its draft.

        Request i has rows `row_starts[i]` to `row_starts[i + 1]`, with offsets 0, 1 and so on. Returns the int32 number
        of tokens that each gained. An id of -1 is appended as 0, so that a step already queued reads a valid one.
        """

    def logprobs(self, logits: Tensor, queries: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, Tensor]:
        """`queries` is int32 `[num_queries, 2]`: a row of `logits`, and the index in `token_ids` of its token.

        Returns the logprobs of that token and of the `num_top` best, `[num_queries, 1 + num_top]`, which are NaN for an
        invalid row; and the ids of the best, `[num_queries, num_top]`. Ties go to the lowest id.
        """


Backend: TypeAlias = SyncKernels | AsyncKernels
