"""Where Triton kernels run: on a card, or else in the interpreter, which must be chosen before Triton is imported."""

import os

import pytest
import torch

ON_CARD = torch.cuda.is_available()
if not ON_CARD:
    os.environ["TRITON_INTERPRET"] = "1"

DEVICE = torch.device("cuda:0" if ON_CARD else "cpu")
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_CARD]  # the interpreter's bfloat16 dot is wrong
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def random(*size):
    return torch.randn(size).to(DEVICE)


def blank(*size, dtype=torch.float32):
    return torch.full(size, torch.nan, dtype=dtype, device=DEVICE)


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)
