"""What windows and snapshots hold, and which prefixes they serve. The fake executor checks what they contain."""

import random
from itertools import product

import pytest

from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.window_group import window_pages_for
from tests.support.fake_executor import VOCAB_SIZE, fake_engine, no_drafts, right_drafts
from tests.support.requests import request, run

WINDOWS = {"sliding_window": 40, "num_window_pages": 40}
STATES = {"num_state_slots": 6}
each_group = pytest.mark.parametrize("groups", [WINDOWS, STATES, WINDOWS | STATES], ids=["windows", "states", "both"])
each_stepping = pytest.mark.parametrize("overlaps_steps", [False, True])


def engine_with(groups, overlaps_steps=False, propose=no_drafts):
    return fake_engine(propose, overlaps_steps, **{"max_model_len": 4096, "num_pages": 512} | groups)


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def ask(engine, prompt, max_tokens=1, is_tool_result=False):
    """The reply, and the number of cached tokens."""
    msg = request(0, prompt, max_tokens=max_tokens)
    msg.ends_with_tool_result = is_tool_result
    (result,) = run(engine, msg)
    return result.tokens, result.steps[0].cached_tokens


@each_group
@each_stepping
@pytest.mark.parametrize("propose", [no_drafts, right_drafts(5)], ids=["plain", "drafted"])
def test_a_second_turn_goes_on_from_the_end_of_the_reply(groups, overlaps_steps, propose):
    engine = engine_with(groups, overlaps_steps, propose)
    reply, _ = ask(engine, text(300, 0), 48)
    assert ask(engine, text(300, 0) + reply + text(20, 1))[1] == 336


@each_stepping
@pytest.mark.parametrize("propose", [no_drafts, right_drafts(5), right_drafts(15)], ids=["0", "5", "15"])
@pytest.mark.parametrize("ending", ["length", "stop"])
def test_a_state_serves_a_replys_last_page_wherever_its_last_step_began(overlaps_steps, propose, ending):
    prompt = text(300, 0)
    whole_reply, _ = ask(engine_with(STATES), prompt, 40)
    for length in range(6, 40):
        engine = engine_with(STATES, overlaps_steps, propose)
        limit = {"max_tokens": length} if ending == "length" else {"stop_token_ids": [whole_reply[length - 1]]}
        (result,) = run(engine, request(0, prompt, **{"max_tokens": 99} | limit))
        num_computed_tokens = len(prompt) + len(result.tokens) - 1
        assert ask(engine, prompt + result.tokens + text(20, 1))[1] == num_computed_tokens // PAGE_SIZE * PAGE_SIZE
        engine.scheduler.pool.assert_no_leaks()


@each_stepping
def test_a_guided_reply_may_end_where_its_other_sequence_had_a_snapshot(monkeypatch, overlaps_steps):
    """Both sequences repeat one token, so their pages have the same hashes. Other requests evict the first snapshot."""
    monkeypatch.setattr("tests.support.fake_executor.next_token", lambda *contexts: 7)
    for max_tokens, num_steps_alone in product(range(28, 34), range(2, 9)):
        engine = engine_with(STATES | {"max_num_seqs": 4}, overlaps_steps, right_drafts(3))
        engine.add_request(request(0, [7] * 20, negative=[7] * 36, max_tokens=max_tokens, guidance_scale=1.5))
        messages = [msg for _ in range(num_steps_alone) for msg in engine.step()]
        for uid in (1, 2, 3):
            engine.add_request(request(uid, [10 + uid] * 30, max_tokens=8))
        while engine.has_unfinished_requests:
            messages += engine.step()
        assert sum(len(msg.token_ids) for msg in messages if msg.uid == 0) == max_tokens
        engine.scheduler.pool.assert_no_leaks()


@each_group
@each_stepping
def test_a_turn_that_spells_the_generation_prompt_in_another_way_goes_on_from_before_it(groups, overlaps_steps):
    engine = engine_with(groups, overlaps_steps)
    ask(engine, text(306, 0), 200)
    assert ask(engine, text(300, 0) + text(50, 1))[1] == 288


@each_group
def test_the_place_where_two_prompts_parted_serves_a_third(groups):
    engine = engine_with(groups)
    hits = [ask(engine, text(100, 0) + text(900, seed))[1] for seed in (1, 2, 3)]
    assert hits[2] == 96


def test_a_window_that_has_been_left_behind_serves_a_hit_until_its_pages_are_needed():
    engine = engine_with(WINDOWS)
    assert [ask(engine, text(100, 0) + text(100, seed))[1] for seed in (1, 2)] == [0, 96]


def test_a_long_prompt_does_not_evict_the_window_at_the_end_of_another_conversation():
    engine = engine_with(WINDOWS)
    reply, _ = ask(engine, text(300, 0), 48)
    ask(engine, text(3000, 1))
    assert ask(engine, text(300, 0) + reply + text(20, 2))[1] == 336


def test_a_hit_is_the_longest_length_that_all_groups_serve():
    engine = engine_with(WINDOWS | STATES)
    for length in (104, 200, 296):  # which leaves snapshots at 96, 192 and 288
        ask(engine, text(300, 0)[:length])
    engine.add_request(request(0, text(300, 0), max_tokens=1))
    sequence = engine.scheduler.requests[0].sequence
    for page_index in (17, 10):  # the windows now serve 272 tokens, but neither 288 nor 192
        engine.scheduler.pool.windows.allocator.forget(sequence.page_hash(page_index))
    engine.step()
    assert engine.scheduler.requests[0].num_cached_tokens == 96


@each_stepping
@pytest.mark.parametrize("num_replayed_tokens", [40, 20], ids=["replies replayed exactly", "or not"])
def test_the_snapshot_at_a_users_message_outlasts_a_long_tool_loop(overlaps_steps, num_replayed_tokens):
    """When the next message comes, the template drops all thinking since the last."""
    engine = engine_with(STATES, overlaps_steps)
    prompt = opening = text(300, 0)
    for call in range(20):
        reply, _ = ask(engine, prompt, 40, is_tool_result=call > 0)
        prompt = prompt + reply[:num_replayed_tokens] + text(40, call + 1)
    assert ask(engine, opening + text(600, 99))[1] == 288


@each_stepping
def test_choices_fork_from_one_snapshot(overlaps_steps):
    engine = engine_with(STATES | {"num_state_slots": 20}, overlaps_steps)
    results = run(engine, *(request(uid, text(300, 0), max_tokens=20) for uid in range(4)))
    assert [result.steps[0].cached_tokens for result in results] == [0, 288, 288, 288]


def test_a_long_sequence_holds_little_more_than_its_window():
    engine = fake_engine(max_model_len=4096, num_pages=256, sliding_window=512, num_window_pages=90)
    engine.add_request(request(0, text(3000, 0), max_tokens=40))
    held = []
    while engine.has_unfinished_requests:
        if engine.step() and engine.has_unfinished_requests:
            held.append(engine.scheduler.pool.windows.allocator.num_used_pages * PAGE_SIZE)
    assert 512 <= min(held) <= max(held) <= 512 + 2 * PAGE_SIZE


@pytest.mark.parametrize("window", [2, 3, 16, 17, 18, 31])
@pytest.mark.parametrize("rows", [1, 3, 8])
def test_a_sequence_never_needs_more_window_pages_than_the_memory_plan_gives_it(window, rows):
    limits = {"num_window_pages": window_pages_for(window, 2 * rows), "max_num_batched_tokens": rows}
    engine = engine_with({"sliding_window": window} | limits, overlaps_steps=True)
    engine.add_request(request(0, text(70, 0), max_tokens=40))
    for _ in range(200):
        engine.step()
    assert not engine.has_unfinished_requests
    assert not engine.scheduler.totals.preemptions


@each_stepping
@pytest.mark.parametrize("num_slots", [18, 24])
def test_long_replies_do_not_evict_the_snapshots_of_their_own_prompts(overlaps_steps, num_slots):
    engine = engine_with({"num_state_slots": num_slots}, overlaps_steps)
    run(engine, *(request(uid, text(104, uid), max_tokens=100) for uid in range(8)))
    second_turns = run(engine, *(request(uid, text(100, uid) + text(9, 99), max_tokens=1) for uid in range(8)))
    assert [result.steps[0].cached_tokens for result in second_turns] == [96] * 8


@each_stepping
def test_a_burst_does_not_evict_the_snapshot_that_it_shares(overlaps_steps):
    engine = engine_with({"num_state_slots": 7, "max_num_seqs": 4}, overlaps_steps)
    ask(engine, text(200, 0))
    results = run(engine, *(request(uid, text(200, 0) + text(40, uid + 1), max_tokens=40) for uid in range(30)))
    assert {result.steps[0].cached_tokens for result in results} == {192}
