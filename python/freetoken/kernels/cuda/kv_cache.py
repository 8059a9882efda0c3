"""One layer's paged KV cache on a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from freetoken.kv_cache import PAGE_SIZE


class KvLayer(NamedTuple):
    keys: Tensor  # [num_pages, num_kv_heads, PAGE_SIZE, head_dim]
    values: Tensor  # the same shape
    key_scales: Tensor | None  # float32 [num_pages, num_kv_heads, PAGE_SIZE], in int8 alone
    value_scales: Tensor | None

    @classmethod
    def allocate(
        cls, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> "KvLayer":
        slots = (num_pages, num_kv_heads, PAGE_SIZE)
        keys, values = (torch.zeros(*slots, head_dim, dtype=dtype, device=device) for _ in range(2))
        if dtype != torch.int8:
            return cls(keys, values, None, None)
        key_scales, value_scales = (torch.zeros(slots, dtype=torch.float32, device=device) for _ in range(2))
        return cls(keys, values, key_scales, value_scales)

    def copy_page(self, source: int, target: int) -> None:
        for tensor in self:
            if tensor is not None:
                tensor[target] = tensor[source]
