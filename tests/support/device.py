"""Where the Triton tests run: on a GPU if there is one, and otherwise in Triton's interpreter.

TRITON_INTERPRET must be set before Triton is imported, so pyproject.toml loads this module as a pytest plugin.
"""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
DTYPES = [torch.float32, torch.float16]
if HAS_GPU:
    DTYPES.append(torch.bfloat16)  # the interpreter's bfloat16 tl.dot is wrong
else:
    os.environ["TRITON_INTERPRET"] = "1"

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def randn(*size):
    """Drawn on the CPU, so that a seed gives the same numbers with or without a GPU."""
    return torch.randn(size).to(DEVICE)


def nans(*size):
    """An output buffer in which any element that a kernel leaves unwritten shows."""
    return torch.full(size, torch.nan, dtype=torch.float32, device=DEVICE)


def int32_tensor(values):
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)
