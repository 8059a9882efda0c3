"""Speculation never changes the answer in any format of weights, and which targets get a self-draft."""

import pytest

from freetoken.engine.build import build_engine
from freetoken.errors import StartupError
from freetoken.kernels.cpu import CpuKernels
from freetoken.kernels.weight_formats import INT4, INT8, MXFP4, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0
from freetoken.models.loading import ModelSource
from freetoken.settings import EngineSettings
from tests.support.engine import oracle, real_engine
from tests.support.models import TINY_VOCAB, save_tiny_model
from tests.support.requests import request, run
from tests.support.weights import FORMATS, WHOLE_BLOCKS, each_format, formats_of, store_as

REQUESTS = [
    request(0, range(3, 40), max_tokens=24, logprobs=3),
    request(1, [5, 9], max_tokens=24, logprobs=3, temperature=1.0, seed=1),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A dense layer, and two with experts."""
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "mlp_only_layers": [0]}
    return save_tiny_model(tmp_path_factory.mktemp("model"), family="qwen3_moe", **WHOLE_BLOCKS, **experts)


def alone(engine):
    return [run(engine, msg)[0] for msg in REQUESTS]


@each_format
def test_drafts_batches_chunks_and_threads_change_no_bit(folder, monkeypatch, weight_format):
    store_as(monkeypatch, weight_format)
    expected = alone(real_engine(folder))
    drafts = oracle(REQUESTS, expected, 0.7, 5, TINY_VOCAB)
    engine = real_engine(folder, CpuKernels(3), drafts, max_num_batched_tokens=13)
    assert formats_of(engine) == {weight_format}
    results = run(engine, *REQUESTS)
    assert results == expected
    assert all(result.accepted and result.rejected for result in results)


@pytest.mark.parametrize("weight_format", [Q8_0, FORMATS["FP8 by block"]], ids=str)
def test_a_target_of_8_bits_drafts_with_a_copy_that_shares_its_outer_layers(folder, monkeypatch, weight_format):
    store_as(monkeypatch, weight_format)
    assert ModelSource(folder).self_draft().footprint.formats == [INT4]
    expected = alone(real_engine(folder))
    results = alone(real_engine(folder, drafter="self", draft_tokens=3))
    assert results == expected
    assert all(result.accepted for result in results)


@pytest.mark.parametrize(
    ("weight_format", "has_copy"), [(Q8_0, True), (Q6_K, False), (Q4_K, False), (MXFP4, False)], ids=str
)
def test_auto_makes_a_copy_only_where_it_is_much_smaller(folder, monkeypatch, weight_format, has_copy):
    store_as(monkeypatch, weight_format)
    _, ready = build_engine(EngineSettings(model=str(folder), device="cpu", threads=1))
    assert ready.summary.startswith(f"{weight_format}, ")
    assert ("drafter lookup + self," if has_copy else "drafter lookup,") in ready.summary


def test_a_self_draft_of_4_bit_weights_is_refused(folder, monkeypatch):
    store_as(monkeypatch, Q4_0)
    with pytest.raises(StartupError, match="no faster than this model's own weights"):
        real_engine(folder, drafter="self")


@pytest.mark.parametrize(
    ("stored", "quantization", "expected"),
    [(Q8_0, "int4", {Q4_K, Q5_K, Q6_K}), (Q8_0, "int8", {Q8_0}), (Q4_0, "int8", {Q4_0}), (Q5_0, "int4", {Q4_K, Q5_0})],
    ids=["Q8_0 to int4", "Q8_0 to int8", "Q4_0 to int8", "Q5_0 to int4"],
)
def test_quantization_shrinks_a_quantized_checkpoint_and_never_widens_it(
    folder, monkeypatch, stored, quantization, expected
):
    store_as(monkeypatch, stored)
    engine = real_engine(folder, quantization=quantization)
    assert formats_of(engine) >= expected and INT8 not in formats_of(engine)
    (result,) = run(engine, REQUESTS[0])
    (unshrunk,) = run(real_engine(folder), REQUESTS[0])
    assert result.logprobs[0].chosen == pytest.approx(unshrunk.logprobs[0].chosen, abs=0.3)
