"""A GPU's steps: how often the host waits, and what happens to a request while its next step is already queued."""

import pytest

from freetoken.grammar.constraint import constraint_to_grammar
from freetoken.message import Constraint
from tests.support.engine import drafting, fix_costs, oracle, real_engine
from tests.support.models import save_watermark
from tests.support.overlapped import OverlappedKernels
from tests.support.requests import Result, request, run

VOCAB = 260
GRAMMAR = constraint_to_grammar(Constraint("regex", "[a-z]{99}", "regex"))
CONTROLS = {
    "temperature": 0.9,
    "top_p": 0.9,
    "logit_bias": {3: 1.0},
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "min_tokens": 10,
    "logprobs": 2,
}


def sampled(uid, **params):
    return request(uid, [uid + 1] * 20, **{"seed": uid, "max_tokens": 40, "ignore_eos": True} | CONTROLS | params)


def overlapped_engine(folder, requests, expected, right=0.7, drafts_on_host=False, **settings):
    drafts = oracle(requests, expected, right, 4, VOCAB)
    return real_engine(folder, OverlappedKernels(drafts_on_host), drafts, **settings)


def waits_in_each_step(engine, requests):
    kernels = engine.executor.runner.kernels
    for msg in requests:
        engine.add_request(msg)
    waits = []
    while engine.has_unfinished_requests:
        before = kernels.num_waits
        engine.step()
        waits.append(kernels.num_waits - before)
    assert 0 < engine.scheduler.totals.accepted < engine.scheduler.totals.drafted
    return waits


def step_until(engine, results, condition):
    while not condition():
        assert engine.has_unfinished_requests
        for msg in engine.step():
            results[msg.uid].add(msg)


def finish(engine, results):
    step_until(engine, results, lambda: not engine.has_unfinished_requests)
    engine.scheduler.pool.assert_no_leaks()


@pytest.mark.parametrize(
    "flags",
    [{"drafter": "auto"}, {"drafter": "self", "draft_tokens": 5}, {"drafter": "lookup", "draft_tokens": 5}],
    ids=["planned", "five passes", "from the host"],
)
def test_a_step_waits_once_whatever_its_requests_ask_for(tiny_bytes, tmp_path, flags):
    requests = [sampled(uid, prompt_logprobs=True) for uid in range(6)]
    requests += [sampled(6, negative=[9] * 5, guidance_scale=1.5), request(7, [1, 2] * 9, max_tokens=40)]
    engine = real_engine(tiny_bytes, OverlappedKernels(), watermark=save_watermark(tmp_path), **flags)
    first, *others = waits_in_each_step(fix_costs(engine), requests)
    assert (first, set(others)) == (0, {1})


@pytest.mark.parametrize(("drafts_on_host", "most_waits"), [(True, 1), (False, 2)])
def test_grammars_add_one_wait_for_all_of_a_draft_models_tokens(tiny_bytes, monkeypatch, drafts_on_host, most_waits):
    monkeypatch.setattr("freetoken.grammar.state._MAX_WAIT_S", 60)
    requests = [sampled(uid, grammar=GRAMMAR) for uid in range(4)]
    expected = run(real_engine(tiny_bytes), *requests)
    engine = overlapped_engine(tiny_bytes, requests, expected, drafts_on_host=drafts_on_host)
    assert max(waits_in_each_step(engine, requests)) == most_waits


def test_the_host_waits_only_once_the_gpu_has_the_next_forward_pass(tiny_bytes):
    requests = [sampled(0)]
    engine = overlapped_engine(tiny_bytes, requests, run(real_engine(tiny_bytes), *requests))
    runner = engine.executor.runner
    compute_logits = runner.decoder.compute_logits
    waits_before_each_pass = []

    def recording(hidden_states):
        waits_before_each_pass.append(runner.kernels.num_waits)
        return compute_logits(hidden_states)

    runner.decoder.compute_logits = recording
    runner.kernels.num_waits = 0
    (result,) = run(engine, *requests)
    assert result.accepted
    # The last steps are not overlapped, since the step in flight might have ended the request.
    assert waits_before_each_pass[:8] == [0, 0, 1, 2, 3, 4, 5, 6]


def test_processors_see_the_true_tokens_while_the_host_does_not_have_them(tiny_bytes):
    requests = [sampled(0)]
    (expected,) = run(real_engine(tiny_bytes), *requests)
    text = requests[0].prompt_ids + expected.tokens
    engine = overlapped_engine(tiny_bytes, requests, [expected])
    runner = engine.executor.runner
    process_logits = runner.kernels.process_logits
    num_unseen = []

    def checking(table, rows, logits, masks):
        slot = rows[0, 0]
        token_ids = table.token_ids[slot, : table.num_tokens[slot]].tolist()
        assert token_ids == text[: len(token_ids)]
        num_unseen.append(len(token_ids) - len(engine.scheduler.requests[0].sequence.token_ids))
        return process_logits(table, rows, logits, masks)

    runner.kernels.process_logits = checking
    assert run(engine, *requests) == [expected]
    assert not engine.scheduler.totals.drafter_failures
    assert max(num_unseen) > 1


@pytest.mark.parametrize("right", [0, 0.7, 1])
def test_a_stop_token_at_any_place_ends_the_reply_there(tiny_bytes, right):
    requests = [sampled(0, min_tokens=0), sampled(1)]
    endless, bystander = expected = run(real_engine(tiny_bytes), *requests)
    engine = overlapped_engine(tiny_bytes, requests, expected, right)
    for token in endless.tokens[:12]:
        stopped, other = run(engine, sampled(0, min_tokens=0, stop_token_ids=[token]), requests[1])
        length = endless.tokens.index(token) + 1
        assert (stopped.tokens, stopped.logprobs) == (endless.tokens[:length], endless.logprobs[:length])
        assert (stopped.finish_reason, other) == ("stop", bystander)
        assert other.accepted if right else other.rejected


@pytest.mark.parametrize("num_tokens", [0, 1, 7])
def test_an_abort_drops_the_queued_step_even_if_a_new_request_takes_the_uid_slot_and_pages(tiny_bytes, num_tokens):
    successor = request(0, [7] * 20, max_tokens=30, seed=5, **CONTROLS)
    requests = [successor, sampled(1)]
    expected = run(real_engine(tiny_bytes), *requests)
    (unaborted,) = run(real_engine(tiny_bytes), sampled(0))
    engine = overlapped_engine(tiny_bytes, requests, expected, max_num_seqs=2, kv_cache_tokens=160)
    results = [Result(), Result()]
    engine.add_request(sampled(0))
    engine.add_request(requests[1])
    aborted = engine.scheduler.requests[0]
    step_until(engine, results, lambda: aborted.in_flight and len(results[0].tokens) >= num_tokens)

    (terminal,) = engine.abort_request(0)
    assert (terminal.finish_reason, terminal.token_ids) == ("abort", [])
    assert results[0].tokens == unaborted.tokens[: len(results[0].tokens)]
    results[0] = Result()
    engine.add_request(successor)
    finish(engine, results)
    assert results == expected
    assert all(result.accepted and result.rejected for result in results)


def test_a_request_that_is_preempted_keeps_the_tokens_of_its_step_in_flight(tiny_bytes):
    requests = [sampled(uid) for uid in range(3)]
    expected = run(real_engine(tiny_bytes), *requests)
    engine = overlapped_engine(tiny_bytes, requests, expected, kv_cache_tokens=112)
    results = [Result() for _ in requests]
    for msg in requests:
        engine.add_request(msg)
    num_tokens_while_waiting = 0
    while engine.has_unfinished_requests:
        for msg in engine.step():
            results[msg.uid].add(msg)
            num_tokens_while_waiting += len(msg.token_ids) if msg.uid in engine.scheduler.waiting else 0
    assert num_tokens_while_waiting
    assert results == expected
    assert engine.scheduler.totals.committed == 3 * 40


def test_the_planner_is_told_how_long_a_grammars_masks_take(tiny_bytes):
    mask_seconds = {}

    def record(draft_request):
        mask_seconds[draft_request.uid] = draft_request.mask_seconds
        return []

    run(real_engine(tiny_bytes, OverlappedKernels(), drafting(record)), sampled(0), sampled(1, grammar=GRAMMAR))
    assert mask_seconds[0] == 0 < mask_seconds[1]
