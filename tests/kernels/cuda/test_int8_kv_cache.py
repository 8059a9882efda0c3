"""A tiny model with an int8 KV cache, through the scheduler, on the Triton kernels."""

from functools import partial

import pytest
import torch

from freetoken.kernels.cuda.backend import CudaKernels
from tests.kernels.cuda.test_engine import PLAIN, alone, right_then_wrong
from tests.support.device import DEVICE
from tests.support.engine import real_engine
from tests.support.requests import run

pytestmark = pytest.mark.gpu


class Int8OnlyKernels(CudaKernels):
    def new_kv_layer(self, *shape_and_dtype):
        cache = super().new_kv_layer(*shape_and_dtype)
        assert cache.keys.dtype == cache.values.dtype == torch.int8
        return cache


def test_drafts_chunks_batches_cache_hits_and_preemption_change_no_bit(one_layer_llama):
    engine = partial(real_engine, one_layer_llama, Int8OnlyKernels(DEVICE), kv_cache_dtype="int8")
    expected = alone(engine(max_num_batched_tokens=32), PLAIN)
    tight = engine(right_then_wrong(PLAIN, expected), max_num_batched_tokens=12, kv_cache_tokens=48)
    assert run(tight, *PLAIN[::-1]) == expected[::-1]
    (again,) = run(tight, PLAIN[0])
    assert again == expected[0]
    assert again.steps[0].cached_tokens
    assert tight.scheduler.totals.preemptions
    assert 0 < tight.scheduler.totals.accepted < tight.scheduler.totals.drafted
