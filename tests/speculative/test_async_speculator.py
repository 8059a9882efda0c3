"""The planner on the simulated H100. Python takes no time here, only launches do, so every run is the same."""

import dataclasses
import uuid
from unittest import mock

import numpy as np
import pytest

from benchmark.simulated import model
from benchmark.simulated.__main__ import run_case, start_engine
from benchmark.simulated.costs import COSTS
from benchmark.simulated.kernels import SimulatedKernels
from benchmark.simulated.timeline import Timeline
from freetoken.engine.async_request_state import AsyncRequestState
from tests.support.requests import request, run

PROMPT = list(range(300, 340))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    model.write_empty_checkpoint(folder)
    return folder


@pytest.fixture
def timeline():
    timeline = Timeline(cpu_clock=lambda: 0.0)
    with mock.patch("time.perf_counter", timeline.now):
        yield timeline


def simulated(folder, timeline, acceptance, drafter="auto"):
    kernels = SimulatedKernels(timeline, COSTS["prototypes"], acceptance)
    return start_engine(folder, kernels, drafter), kernels


def true_reply(length):
    token_ids = PROMPT.copy()
    for position in range(len(PROMPT) - 1, len(PROMPT) - 1 + length):
        states = model.hidden_states(np.array(token_ids[-1:]), np.array([position]))
        token_ids += model.target_tokens(states).tolist()
    return token_ids[len(PROMPT) :]


def generate(engine, length, prediction=()):
    (result,) = run(engine, request(0, PROMPT, prediction=prediction, max_tokens=length, cache_salt=uuid.uuid4().hex))
    assert not engine.scheduler.totals.drafter_failures
    return result


def test_the_simulator_charges_a_plain_step_what_was_measured(folder, timeline):
    engine = start_engine(folder, SimulatedKernels(timeline, COSTS["5becf81"], 0.9), "none")
    result = run_case(engine, timeline, "1x16x200")
    assert 1000 / result.tokens_per_second == pytest.approx(6.04, rel=0.03)  # ms, on an H100
    assert (result.drafted, round(result.waits_per_step, 1)) == (0, 1)


def test_drafts_stop_while_they_are_wrong_and_resume_when_they_are_right(folder, timeline):
    engine, kernels = simulated(folder, timeline, acceptance=0.9)
    right = generate(engine, 400)
    kernels.acceptance = 0
    wrong = generate(engine, 600)
    kernels.acceptance = 0.9
    right_again = generate(engine, 600)
    assert right.tokens == true_reply(400)
    assert wrong.tokens == right_again.tokens == true_reply(600)
    assert right.accepted > 200
    assert wrong.accepted == 0 < sum(step.drafted for step in wrong.steps[100:]) < 20
    assert right_again.accepted > 200


def test_the_gpu_idles_for_a_cheap_drafter_only_while_that_pays(folder, timeline):
    engine, _ = simulated(folder, timeline, acceptance=0, drafter="lookup")
    speculator = engine.executor.speculator
    needs_latest_tokens = speculator.needs_latest_tokens
    answers = []
    speculator.needs_latest_tokens = lambda requests: answers.append(needs_latest_tokens(requests)) or answers[-1]

    result = generate(engine, 600, prediction=true_reply(300))
    assert result.tokens == true_reply(600)
    assert result.accepted > 270
    assert any(answers[:10])
    assert sum(answers[-250:]) < 10  # a token that recurs by chance may look promising for a step


def test_a_cheap_drafter_that_is_always_right_takes_over_from_the_draft_model(folder, timeline):
    engine, _ = simulated(folder, timeline, acceptance=0.9)
    result = generate(engine, 600, prediction=true_reply(600))
    sources = [source for step in result.steps for source in step.accepted_sources]
    assert result.tokens == true_reply(600)
    assert sources.count("prediction") > 500


def test_drafts_never_make_a_request_sit_out_a_step(folder, timeline):
    engine, _ = simulated(folder, timeline, acceptance=0.7)
    for length in range(4, 12):
        engine.add_request(request(0, PROMPT, max_tokens=length))
        engine.step()  # the prefill's output comes a step later
        while engine.has_unfinished_requests:
            assert engine.step()
    assert 0 < engine.scheduler.totals.accepted < engine.scheduler.totals.drafted


@pytest.mark.parametrize(("mask_seconds", "longest_draft"), [(0.0001, 8), (0.0018, 2), (0.004, 0)])
def test_drafts_are_as_long_as_a_grammar_can_mask_during_the_targets_pass(
    folder, timeline, monkeypatch, mask_seconds, longest_draft
):
    draft_request = AsyncRequestState.draft_request

    def with_masks(*args):
        return dataclasses.replace(draft_request(*args), mask_seconds=mask_seconds)

    monkeypatch.setattr(AsyncRequestState, "draft_request", with_masks)
    engine, _ = simulated(folder, timeline, acceptance=1)
    assert max(step.drafted for step in generate(engine, 300).steps) == longest_draft


def test_trials_of_a_useless_draft_model_seldom_read_a_long_prompt(folder, timeline, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model, "NUM_LAYERS", 2)
        model.write_empty_checkpoint(tmp_path)
    kernels = SimulatedKernels(timeline, COSTS["prototypes"], 0)
    engine = start_engine(folder, kernels, "model", draft_model=str(tmp_path))
    drafter = engine.executor.speculator.model_drafter
    launch_forward = drafter.launch_forward
    prefilled = []

    def always_wrong(relative_spans, spans):
        prefilled.extend(len(span.token_ids) for span in spans)
        logits = launch_forward(relative_spans, spans)
        kernels.refine_top_logits(logits, None, 0, logits)  # which is how the simulator tells a draft's logits
        return logits

    drafter.launch_forward = always_wrong
    result = run_case(engine, timeline, "1x4000x100", min_tokens=990)
    assert result.accepted == 0 < result.drafted
    assert 4000 <= sum(prefilled) < 4 * 4000  # of ten prompts
