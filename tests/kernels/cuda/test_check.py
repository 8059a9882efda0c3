"""The check at start, and what happens when it fails."""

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
from tests.support.engine import request, run

SHAPE = ModelShape(DTYPES[-1], heads=3, kv_heads=1, head_dim=16, vocab_size=260)


class Sound(ReferenceKernels):
    """Row-invariant, the slow way: a quick stand-in for the interpreter."""

    name, batch_invariant = "sound", True

    def __init__(self):
        super().__init__(torch.device("cpu"))

    def matmul(self, x, matrix, out, accumulate=False):
        matrix = matrix if isinstance(matrix, torch.Tensor) else matrix.weights()
        for row in range(len(x)):
            super().matmul(x[row : row + 1], matrix.float(), out[row : row + 1], accumulate)

    def attention(self, qkv, batch, cache, scale, out, window):
        for row in (slice(index, index + 1) for index in range(len(qkv))):
            own = ForwardBatch(batch.tokens[row], batch.positions[row], batch.sequences[row], batch.page_table)
            super().attention(qkv[row], own, cache, scale, out[row], window)

    def rms_norm(self, x, weight, eps, out):
        for row in range(len(x)):
            super().rms_norm(x[row], weight, eps, out[row])


class WrongNorm(Sound):
    def rms_norm(self, x, weight, eps, out):
        super().rms_norm(x, weight * 1.1, eps, out)


class SwayedByTheBatch(Sound):
    def matmul(self, x, matrix, out, accumulate=False):
        super().matmul(x, matrix, out, accumulate)
        out *= 1 + 2**-23 * (len(x) > 256)


class StaleGraphs(Sound):
    def capture(self, step):
        step()
        return lambda: None


class OtherNoise(Sound):
    def sample(self, choices):
        return super().sample([each._replace(noise_key=each.noise_key and each.noise_key + 1) for each in choices])


@pytest.fixture
def start(small, monkeypatch):
    """As if `--device cuda` had found a card with this capability, and these were its kernels."""

    def start(back_end, capability=(8, 0), synchronize=lambda device: None, **settings):
        monkeypatch.setattr("freetoken.kernels.select._find_device", lambda name: torch.device("cuda"))
        monkeypatch.setattr(
            "freetoken.kernels.select.ReferenceKernels", lambda device: ReferenceKernels(torch.device("cpu"))
        )
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "The card")
        monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
        monkeypatch.setattr(backend, "CudaKernels", lambda device: back_end())
        return build_engine(EngineSettings(model=str(small), threads=1, kv_cache_tokens=256, **settings))

    return start


@pytest.mark.gpu
def test_the_triton_kernels_pass(triton):
    check_kernels(triton, SHAPE._replace(windowed=True, experts=True))


def test_kernels_that_pass_are_used_with_drafts(start, caplog):
    with caplog.at_level(logging.INFO):
        _, ready = start(Sound)
    assert "sound kernels" in ready.summary
    assert "drafter lookup + self" in ready.summary
    assert "kernels passed" in caplog.text


def broken_driver():
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("kernels", "capability", "reason"),
    [
        (WrongNorm, (8, 0), "norm differs from the reference by 10%"),
        (SwayedByTheBatch, (8, 0), "gives a row other bits in another batch"),
        (StaleGraphs, (8, 0), "matmul of torch.*16 differs from the reference"),
        (OtherNoise, (9, 0), "sampling draws other tokens"),
        (broken_driver, (9, 0), "no C compiler"),
        (Sound, (7, 5), "The card is older than Ampere"),
    ],
)
def test_after_a_failed_check_torch_serves_without_drafts_and_says_so(start, caplog, kernels, capability, reason):
    engine, ready = start(kernels, capability)
    (result,) = run(engine, request(0, [5] * 4, max_tokens=9, logit_bias={5: 100}, speculation=3))
    assert re.search(f"THE GPU KERNELS FAILED THEIR CHECK .*{reason}", caplog.text)
    assert "Drafts are off" in caplog.text
    assert "torch kernels" in ready.summary
    assert (result.tokens, result.accepted) == ([5] * 9, 0)


def test_a_crash_that_takes_the_card_down_names_the_way_round_it(start):
    def crash(*args):
        raise RuntimeError("CUDA error: an illegal memory access\nand advice")

    with pytest.raises(StartupError, match=r"illegal memory access\): start with --kernels torch"):
        start(crash, synchronize=crash)
    assert "torch kernels" in start(crash, synchronize=crash, kernels="torch")[1].summary
