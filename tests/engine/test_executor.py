"""Faults within a step end the request that they belong to, and no other."""

import pytest
import torch

from freetoken.engine.async_executor import AsyncExecutor
from freetoken.grammar.constraint import constraint_to_grammar
from freetoken.message import Constraint, ErrorMsg
from tests.support.engine import drafting, real_engine
from tests.support.models import save_watermark
from tests.support.overlapped import OverlappedKernels
from tests.support.requests import request, run

EOS = 256
GRAMMAR = constraint_to_grammar(Constraint("regex", "[a-z]+", "regex"))
SCORING = {"prompt_logprobs": True, "logprobs": 1}


def poison(engine, uid, token, value):
    """Make one logit of every row of one request `value`."""
    if isinstance(engine.executor, AsyncExecutor):
        return poison_first_span(engine.executor.runner, token, value)
    forward = engine.executor.runner.forward

    def poisoned(spans):
        logits = forward(spans)
        for span, rows in zip(spans, logits, strict=True):
            if span.owner[0] == uid:
                rows[:, token] = value
        return logits

    engine.executor.runner.forward = poisoned


def poison_first_span(runner, token, value):
    prepare = runner.prepare

    def poisoned(relative_spans, spans):
        logits = prepare(relative_spans, spans)()
        if spans:
            logits[: spans[0].num_logits, token] = value
        return lambda: logits

    runner.prepare = poisoned


@pytest.fixture(params=["cpu", "reference", "overlapped"])
def kernels(request):
    return OverlappedKernels() if request.param == "overlapped" else request.getfixturevalue(request.param)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("params", "watermarked"),
    [
        ({}, False),
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.5}, False),
        ({"temperature": 1.0}, True),
        ({"min_tokens": 5}, False),
        ({"negative": [5], "guidance_scale": 2.0}, False),
        ({"max_tokens": 0, **SCORING}, False),
        ({"max_tokens": 0, **SCORING, "logprobs": 0}, False),
    ],
    ids=["greedy", "truncated", "watermarked", "banned", "guided", "scored", "scored without alternatives"],
)
def test_one_logit_that_is_not_finite_fails_its_request_alone(
    tiny_bytes, kernels, tmp_path, params, watermarked, value
):
    engine = real_engine(tiny_bytes, kernels, watermark=save_watermark(tmp_path) if watermarked else None)
    assert_fails_alone(engine, params, value)


def test_a_grammar_does_not_hide_a_nan_in_a_token_that_it_bans(tiny_bytes, kernels, monkeypatch):
    monkeypatch.setattr("freetoken.grammar.state._MAX_WAIT_S", 60)
    assert_fails_alone(real_engine(tiny_bytes, kernels), {"grammar": GRAMMAR}, torch.nan)


@pytest.mark.parametrize("is_overlapped", [False, True])
@pytest.mark.parametrize("token", [-1, 260])
def test_a_draft_token_outside_the_vocabulary_only_costs_its_step_the_drafts(tiny_bytes, token, is_overlapped):
    msg = request(0, [1, 2, 3], max_tokens=5)
    kernels = OverlappedKernels(drafts_on_host=True) if is_overlapped else None
    engine = real_engine(tiny_bytes, kernels, drafting(lambda draft_request: [4, token, 4]))
    assert run(engine, msg) == run(real_engine(tiny_bytes), msg)
    assert engine.scheduler.totals.drafter_failures


def assert_fails_alone(engine, params, value):
    bystander = request(1, [4, 5, 6], max_tokens=1)
    (expected,) = run(engine, bystander)
    poison(engine, uid=0, token=EOS, value=value)
    engine.add_request(request(0, [1, 2, 3], **params))
    engine.add_request(bystander)
    failed, served = engine.step() or engine.step()  # an overlapped step's output comes a step later
    assert isinstance(failed, ErrorMsg)
    assert (failed.uid, failed.status, failed.code) == (0, 500, "model_failed")
    assert served.token_ids == expected.tokens
    engine.scheduler.pool.assert_no_leaks()
