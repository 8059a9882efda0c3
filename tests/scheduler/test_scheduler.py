import pytest
import torch

from freetoken.message import DetokenizeMsg, ErrorMsg
from freetoken.scheduler.stats import Status
from tests.support.engine import drafting, request, run, scripted_scheduler

ZEROS = drafting(lambda query: [0] * 4)  # an empty script is all zeros, so these are always right


def rows(model):
    return [[len(span.tokens) for span in batch] for batch in model.batches]


def test_a_long_prompt_is_chunked_around_a_running_reply(cpu):
    scheduler, model = scripted_scheduler(cpu, [], rows=10)
    run(scheduler, request(0, [1] * 3, max_tokens=5), request(1, [2] * 30, max_tokens=1))
    assert rows(model) == [[3, 7], [1, 9], [1, 9], [1, 5], [1]]


def test_a_request_joins_as_soon_as_there_is_a_seat(cpu):
    scheduler, model = scripted_scheduler(cpu, [], requests=2)
    run(scheduler, request(0, [1], max_tokens=1), request(1, [2] * 2, max_tokens=3), request(2, [3] * 3, max_tokens=1))
    assert rows(model) == [[1, 2], [1, 3], [1]]


def test_drafts_take_only_spare_rows_and_never_ride_with_a_first_token(cpu):
    scheduler, model = scripted_scheduler(cpu, [], ZEROS, rows=6)
    run(scheduler, request(0, [1], max_tokens=9), request(1, [2] * 13, max_tokens=1))
    assert rows(model) == [[1, 5], [1, 5], [3, 3], [4]]


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_a_reply_ends_with_the_context_and_drafts_stay_inside_it(cpu, max_tokens):
    scheduler, model = scripted_scheduler(cpu, [], ZEROS, context=32, pages=2)
    (result,) = run(scheduler, request(0, [1] * 9, max_tokens=max_tokens))
    assert (len(result.tokens), result.finish_reason) == (23, "length")
    assert result.accepted
    assert max(span.start + len(span.tokens) for (span,) in model.batches) == 31


def test_the_youngest_request_is_preempted_and_still_finishes(cpu):
    scheduler, _ = scripted_scheduler(cpu, [], context=48, pages=3)
    old, young = run(scheduler, request(0, [1] * 10, max_tokens=30), request(1, [2] * 10, max_tokens=30))
    assert scheduler.totals.preemptions == 1
    assert len(old.tokens) == len(young.tokens) == 30
    assert young.steps[-1].cached_tokens == 0  # what it recovers of its own work is no cache hit


def test_the_prefix_cache_is_separated_by_salt(cpu):
    scheduler, _ = scripted_scheduler(cpu, [])
    salts = ["a", "b", "", "a", ""]
    results = [run(scheduler, request(0, [1] * 40, max_tokens=1, cache_salt=salt))[0] for salt in salts]
    assert [result.steps[0].cached_tokens for result in results] == [0, 0, 0, 32, 32]


def test_an_abort_in_any_state_ends_a_request_once_and_frees_its_pages(cpu):
    scheduler, _ = scripted_scheduler(cpu, [], rows=8)
    for uid, length in enumerate([2, 50, 2]):  # decoding, prefilling, waiting
        scheduler.add(request(uid, [uid] * length))
    scheduler.step()
    assert (len(scheduler.running), len(scheduler.waiting)) == (2, 1)
    for uid in (2, 1, 0):
        assert scheduler.abort(uid) == [DetokenizeMsg(uid, [], True, "abort")]
        assert scheduler.abort(uid) == []
    assert not scheduler.busy
    scheduler.pool.check_empty()


def test_logits_that_are_not_finite_fail_their_request_alone(cpu, monkeypatch):
    scheduler, _ = scripted_scheduler(cpu, [])
    monkeypatch.setattr(scheduler, "_model", lambda spans: [torch.full((1, 4), torch.nan), torch.eye(4)[[2]]])
    scheduler.add(request(0, [1]))
    scheduler.add(request(1, [1], max_tokens=1))
    failed, served = scheduler.step()
    assert (type(failed), failed.uid, served.token_ids) == (ErrorMsg, 0, [2])
    scheduler.pool.check_empty()


def test_the_status_line_counts_committed_tokens(cpu):
    scheduler, model = scripted_scheduler(cpu, [], drafting(lambda query: [0, 0, 1, 1]), pages=10)
    status = Status(scheduler.totals, scheduler.pool)
    scheduler.add(request(0, [1] * 20))
    for _ in range(4):
        scheduler.step()
    status.busy_s = 2.0
    assert len(model.batches) == 4
    assert status.line(1, 0) == (
        "running 1, waiting 0 | KV 20.0% in use, 0.0% cached | prefill 10.0 tok/s, output 5.0 tok/s"
        " | accepted 6 of 12 drafts (50%)"
    )
    scheduler.step()
    status.busy_s = 1.0
    assert "prefill 0.0 tok/s, output 3.0 tok/s | accepted 2 of 4" in status.line(1, 0)
