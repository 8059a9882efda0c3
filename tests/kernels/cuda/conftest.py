"""These tests use no fixture of a parent conftest, so they also run from a source tree with no C++ extension."""

import pytest
import torch

from freetoken.kernels.reference import ReferenceKernels
from freetoken.kernels.step_reference import ReferenceStepKernels
from tests.support.device import DEVICE, DTYPES
from tests.support.models import save_tiny_byte_model

pytest.importorskip("triton")


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="INDEX/COUNT: run only every COUNT-th test")


def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--shard", "0/1").split("/"))
    items[:] = items[index::count]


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
def step_reference():
    return ReferenceStepKernels(ReferenceKernels(torch.device("cpu")))


@pytest.fixture(
    params=[
        pytest.param((0, torch.nan), id="NaN first"),
        pytest.param((4100, torch.nan), id="NaN in the second block"),
        pytest.param((4999, torch.nan), id="NaN last"),
        pytest.param((4100, torch.inf), id="one inf"),
        pytest.param((slice(None), torch.nan), id="all NaN"),
        pytest.param((slice(None), torch.inf), id="all inf"),
        pytest.param((slice(None), -torch.inf), id="all -inf"),
    ]
)
def invalid_logits(request, seed_torch):
    index, value = request.param
    logits = torch.randn(5000)
    logits[7] = -torch.inf
    logits[index] = value
    return logits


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
