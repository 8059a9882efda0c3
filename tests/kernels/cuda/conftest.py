"""These tests use no fixture of a parent conftest, so they also run from a source tree with no C++ extension."""

import pytest
import torch

from freetoken.kernels.reference import ReferenceKernels
from tests.support.device import DEVICE, DTYPES
from tests.support.models import save_tiny_byte_model

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def triton():
    from freetoken.kernels.cuda.backend import CudaKernels

    return CudaKernels(DEVICE)


@pytest.fixture(scope="session")
def reference():
    return ReferenceKernels(DEVICE)


@pytest.fixture(scope="session")
def one_layer_llama(tmp_path_factory):
    """A checkpoint with one layer and one KV head. The interpreter is slow, and runs programs for each of those."""
    return save_tiny_byte_model(
        tmp_path_factory.mktemp("small"),
        dtype=DTYPES[-1],
        hidden_size=48,
        num_attention_heads=3,
        num_key_value_heads=1,
        num_hidden_layers=1,
    )
