"""The kernel check at start-up, and the fallback when it fails."""

import logging
import re

import pytest
import torch

from freetoken.engine.build import build_engine
from freetoken.errors import StartupError
from freetoken.kernels.check import ModelShape, check_kernels
from freetoken.kernels.cuda import backend
from freetoken.kernels.interface import ForwardBatch
from freetoken.kernels.reference import ReferenceKernels
from freetoken.settings import EngineSettings
from tests.support.device import DTYPES
from tests.support.requests import request, run

CPU = torch.device("cpu")
SHAPE = ModelShape(DTYPES[-1], heads=3, kv_heads=1, head_dim=16, vocab_size=260)


class RowByRowKernels(ReferenceKernels):
    """The reference, made batch-invariant by running one row at a time. It is much faster than the interpreter."""

    name = "row-by-row"
    batch_invariant = True

    def __init__(self):
        super().__init__(CPU)

    def matmul(self, x, matrix, out, accumulate=False):
        weights = matrix if isinstance(matrix, torch.Tensor) else matrix.weights()
        for row in range(len(x)):
            super().matmul(x[row : row + 1], weights.float(), out[row : row + 1], accumulate)

    def attention(self, qkv, batch, cache, scale, out, window):
        for index in range(len(qkv)):
            row = slice(index, index + 1)
            one_row = ForwardBatch(batch.tokens[row], batch.positions[row], batch.sequences[row], batch.page_table)
            super().attention(qkv[row], one_row, cache, scale, out[row], window)

    def rms_norm(self, x, weight, eps, out):
        for row in range(len(x)):
            super().rms_norm(x[row], weight, eps, out[row])


class WrongNorm(RowByRowKernels):
    def rms_norm(self, x, weight, eps, out):
        super().rms_norm(x, weight * 1.1, eps, out)


class BatchDependentMatmul(RowByRowKernels):
    def matmul(self, x, matrix, out, accumulate=False):
        super().matmul(x, matrix, out, accumulate)
        if len(x) > 256:
            out *= 1 + 2**-23  # one unit in the last place


class GraphsThatDoNotReplay(RowByRowKernels):
    def capture(self, step):
        step()
        return lambda: None


class WrongNoise(RowByRowKernels):
    def sample(self, rows):
        rows = [row if row.noise_key is None else row._replace(noise_key=row.noise_key + 1) for row in rows]
        return super().sample(rows)


def missing_compiler():
    raise RuntimeError("no C compiler")


@pytest.fixture
def start_engine(one_layer_llama, monkeypatch):
    """Start as if `--device cuda` had found a GPU of this compute capability, with `make_kernels()` as its back end."""

    def start(make_kernels, capability=(8, 0), synchronize=lambda device: None, **settings):
        monkeypatch.setattr("freetoken.kernels.select._find_device", lambda name: torch.device("cuda"))
        monkeypatch.setattr("freetoken.kernels.select.ReferenceKernels", lambda device: ReferenceKernels(CPU))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Test GPU")
        monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
        monkeypatch.setattr(backend, "CudaKernels", lambda device: make_kernels())
        return build_engine(EngineSettings(model=str(one_layer_llama), threads=1, kv_cache_tokens=256, **settings))

    return start


@pytest.mark.gpu
def test_the_triton_kernels_pass_the_check(triton):
    check_kernels(triton, SHAPE._replace(windowed=True, experts=True))  # raises if they do not


def test_kernels_that_pass_are_used_with_drafts(start_engine, caplog):
    with caplog.at_level(logging.INFO):
        _, ready = start_engine(RowByRowKernels)
    assert "row-by-row kernels" in ready.summary
    assert "drafter lookup + self" in ready.summary
    assert "kernels passed" in caplog.text


@pytest.mark.parametrize(
    ("make_kernels", "capability", "reason"),
    [
        (WrongNorm, (8, 0), "norm differs from the reference by 10%"),
        (BatchDependentMatmul, (8, 0), "gives a row other bits in another batch"),
        (GraphsThatDoNotReplay, (8, 0), "matmul of torch.*16 differs from the reference"),
        (WrongNoise, (9, 0), "sampling draws other tokens"),
        (missing_compiler, (9, 0), "no C compiler"),
        (RowByRowKernels, (7, 5), "Test GPU is older than Ampere"),
    ],
)
def test_a_failed_check_is_logged_and_torch_serves_without_drafts(
    start_engine, caplog, make_kernels, capability, reason
):
    engine, ready = start_engine(make_kernels, capability)
    (result,) = run(engine, request(0, [5] * 4, max_tokens=9, logit_bias={5: 100}, speculation=3))
    assert re.search(f"THE GPU KERNELS FAILED THEIR CHECK .*{reason}", caplog.text)
    assert "Drafts are off" in caplog.text
    assert "torch kernels" in ready.summary
    assert result.tokens == [5] * 9
    assert result.accepted == 0


def test_a_crash_that_breaks_the_cuda_context_suggests_the_torch_kernels(start_engine):
    def crash(*args):
        raise RuntimeError("CUDA error: an illegal memory access\nand advice")

    with pytest.raises(StartupError, match=r"illegal memory access\): start with --kernels torch"):
        start_engine(crash, synchronize=crash)

    _, ready = start_engine(crash, synchronize=crash, kernels="torch")
    assert "torch kernels" in ready.summary
