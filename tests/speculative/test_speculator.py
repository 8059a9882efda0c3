"""On a CPU, drafting rests when its own Python costs more than its drafts save. The clock is the test's."""

from types import SimpleNamespace

import pytest

from freetoken.speculative.cost_model import CostModel
from freetoken.speculative.prediction import PredictionDrafter
from freetoken.speculative.speculator import Speculator
from tests.support.engine import FunctionDrafter, scripted_engine
from tests.support.requests import request, run

SCRIPT = [position * 7 % 16 for position in range(128)]
REPLY = SCRIPT[1:101]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in ("speculative.speculator", "engine.executor"):
        monkeypatch.setattr(f"freetoken.{module}.time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def engine_with(cpu, *drafters):
    """A step takes 1 s, whatever its rows."""
    engine, _ = scripted_engine(cpu, SCRIPT, lambda executor: Speculator(drafters, CostModel({64: 1})))
    return engine


def reply(engine, **params):
    (result,) = run(engine, request(0, SCRIPT[:1], max_tokens=100, **params))
    assert result.tokens == REPLY
    return result


def test_drafting_that_is_slow_and_wrong_rests_until_a_request_brings_a_prediction(cpu, clock):
    def wrong(draft_request):
        clock.now += 0.5 if not draft_request.prediction_ids else 0
        return [SCRIPT[len(draft_request.token_ids)] ^ 1]

    engine = engine_with(cpu, FunctionDrafter(wrong, acceptance_prob=0.3), PredictionDrafter())
    assert reply(engine).rejected
    start = clock.now
    for _ in range(20):
        reply(engine)
    assert 0 < clock.now - start < 0.02 * 20 * 100
    assert engine.executor.num_lookahead_tokens == 0
    assert reply(engine, prediction=REPLY).accepted > 90


def test_one_stall_does_not_stop_drafts_that_pay(cpu, clock):
    stalls = [1000]

    def right(draft_request):
        clock.now += stalls.pop() if stalls else 0
        return SCRIPT[len(draft_request.token_ids) :][:3]

    assert reply(engine_with(cpu, FunctionDrafter(right))).accepted > 70
    assert clock.now == 1000
