"""Speculation never changes the answer of a model with recurrent layers or windows either."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freetoken.grammar.state import GrammarState
from freetoken.kv_cache import MAX_RECURRENT_DRAFT_TOKENS, PAGE_SIZE
from freetoken.models.decoder import Decoder
from freetoken.models.packer import Packer
from tests.engine.test_controls import controls, prompts, regex
from tests.support.engine import drafting, each_alone, fix_costs, oracle, real_engine
from tests.support.models import FAMILIES, save_tiny_byte_model
from tests.support.requests import request, run

VOCAB = 260
NEW_FAMILIES = ["qwen3_5_moe_text", "gemma4_text", "gpt_oss"]


def save_family(folder, family, **overrides):
    return save_tiny_byte_model(
        folder, family=family, **FAMILIES[family] | {"max_position_embeddings": 512} | overrides
    )


@pytest.fixture(scope="module", params=NEW_FAMILIES)
def folder(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("family"), request.param, vocab_size_per_layer_input=VOCAB)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


def text(length, seed):
    return random.Random(seed).choices(range(256), k=length)


def ask(uid, prompt, max_tokens, **params):
    return request(uid, prompt, max_tokens=max_tokens, temperature=1, seed=uid, logprobs=2, ignore_eos=True, **params)


def test_drafts_that_are_rejected_at_each_position(stepping, folder):
    msg = ask(0, text(30, 0), 160)
    (expected,) = each_alone(folder, None, [msg])
    truth = msg.prompt_ids + expected.tokens
    num_right = iter(range(99))

    def propose(draft_request):
        wrong_index = next(num_right)
        rest = truth[len(draft_request.token_ids) :]
        return [token ^ (index == wrong_index) for index, token in enumerate(rest)]

    (result,) = run(real_engine(folder, stepping, drafting(propose, MAX_RECURRENT_DRAFT_TOKENS)), msg)
    assert result == expected
    assert {len(step.token_ids) - 1 for step in result.steps} == set(range(MAX_RECURRENT_DRAFT_TOKENS + 1))


@settings(max_examples=15)
@given(
    asked=st.lists(st.tuples(prompts, controls), min_size=1, max_size=4),
    rows=st.integers(2, 70),
    slack=st.integers(16, 100),
    length=st.integers(1, MAX_RECURRENT_DRAFT_TOKENS),
)
def mixtures_match(kernels, folder, seen, asked, rows, slack, length):
    requests = [
        request(uid, text(24, 0) + prompt, max_tokens=40, logprobs=2, guidance_scale=scale, **each)
        for uid, (prompt, each) in enumerate(asked)
        for scale in [1.7 if "negative" in each else 1.0]
    ]
    expected = each_alone(folder, None, requests)
    largest = max(len(m.prompt_ids) + len(m.negative_ids) + (80 if m.negative_ids else 40) for m in requests)
    drafts = oracle(requests, expected, 0.8, length, VOCAB)
    engine = real_engine(folder, kernels, drafts, max_num_batched_tokens=rows, kv_cache_tokens=largest + slack)
    assert run(engine, *requests) == expected
    again = run(engine, *requests)
    assert again == expected
    totals = engine.scheduler.totals
    seen.update(["preempted"] * totals.preemptions, ["accepted"] * totals.accepted)
    seen.update("cached" for result in again if result.steps[0].cached_tokens)
    seen.update("guided" for msg, result in zip(requests, again, strict=True) if msg.negative_ids and result.rejected)


def test_any_controls_chunks_and_preemptions(stepping, folder):
    seen = set()
    mixtures_match(stepping, folder, seen)
    assert seen == {"preempted", "accepted", "cached", "guided"}


def test_a_second_turn_hits_the_cache_and_has_the_bits_of_a_cold_run(each_executor, folder):
    engine = real_engine(folder, each_executor, drafter="self", draft_tokens=4)
    (first,) = run(engine, ask(0, text(300, 0), 48))
    second = ask(0, text(300, 0) + first.tokens + text(10, 1), 20)
    (result,) = run(engine, second)
    assert [result] == each_alone(folder, None, [second])
    assert result.steps[0].cached_tokens == 336
    assert first.accepted and first.rejected


@pytest.mark.parametrize("ending", ["length", "stop"])
@pytest.mark.parametrize("drafter", ["self", "script"])
def test_a_last_step_that_crosses_a_page_boundary_shortens_no_hit(stepping, hybrid, drafter, ending):
    """With steps overlapped, the next step is queued before the reply is seen to end, unless the host drafts."""
    prompt = text(26, 0)
    first = ask(0, prompt, 30)
    (whole,) = each_alone(hybrid, None, [first])
    if drafter == "self":
        engine = real_engine(hybrid, stepping, drafter="self", draft_tokens=12)
    else:
        truth = prompt + whole.tokens
        engine = real_engine(hybrid, stepping, drafting(lambda each: truth[len(each.token_ids) :], 12))

    num_crossings = 0
    for length in (7, 8, 9):
        salt = {"cache_salt": str(length)}
        stop_token_ids = [whole.tokens[length - 1]] if ending == "stop" else []
        msg = ask(0, prompt, 30 if stop_token_ids else length, stop_token_ids=stop_token_ids, **salt)
        (reply,) = run(engine, msg)
        num_crossings += len(prompt) + len(reply.tokens) - len(reply.steps[-1].token_ids) < 32
        second = ask(0, prompt + reply.tokens + text(40, 1), 5, **salt)
        (result,) = run(engine, second)
        assert [result] == each_alone(hybrid, None, [second])
        assert result.steps[0].cached_tokens == 32
    assert num_crossings


def test_choices_share_their_prefill(stepping, folder):
    requests = [ask(uid, text(100, 0), 20) for uid in range(4)]
    expected = each_alone(folder, None, requests)
    engine = real_engine(folder, stepping, oracle(requests, expected, 0.7, 4, VOCAB))
    assert run(engine, *requests) == expected
    assert engine.scheduler.totals.prefilled <= 100 + 3 * 20
    assert 0 < engine.scheduler.totals.accepted < engine.scheduler.totals.drafted


def test_a_row_that_runs_again_for_a_late_mask_enters_the_state_once(stepping, hybrid, monkeypatch):
    requests = [request(0, [1], grammar=regex("[a-z]{60}"), logprobs=1)]
    expected, rng, ready = each_alone(hybrid, None, requests), random.Random(0), GrammarState.wait_for_mask
    monkeypatch.setattr(GrammarState, "wait_for_mask", lambda self: rng.random() < 0.6 and ready(self))
    (result,) = run(real_engine(hybrid, stepping, oracle(requests, expected, 1, 8, VOCAB)), *requests)
    assert [result] == expected
    assert result.accepted


@pytest.mark.parametrize("draft_tokens", [3, 32, None])
@pytest.mark.parametrize("drafter", ["self", "model"])
def test_a_hybrid_drafter_keeps_its_state_right(each_executor, hybrid, monkeypatch, drafter, draft_tokens):
    """It is the target itself, unquantized, but for one token in seven. Its state must take in none of those."""
    monkeypatch.setattr(Packer, "prepare", lambda packer, stored, may_quantize=True: stored)
    monkeypatch.setattr(Packer, "target", property(lambda packer: None, lambda packer, target: None))
    drafting = {"drafter": drafter, "draft_model": str(hybrid) if drafter == "model" else None}
    engine = real_engine(hybrid, each_executor, **drafting, draft_tokens=draft_tokens, max_num_batched_tokens=50)
    compute_logits = Decoder.compute_logits

    def never_drafting_multiples_of_seven(decoder, hidden_states):
        logits = compute_logits(decoder, hidden_states)
        if decoder is not engine.executor.runner.decoder:
            logits[:, ::7] = -1e4
        return logits

    requests = [ask(uid, text(120, uid), 150) for uid in range(2)]
    expected = each_alone(hybrid, None, requests)
    monkeypatch.setattr(Decoder, "compute_logits", never_drafting_multiples_of_seven)
    results = run(fix_costs(engine), *requests)
    assert results == expected
    steps = [step for result in results for step in result.steps]
    corrections = [step.token_ids[-1] for step in steps if len(step.token_ids) <= step.drafted]
    assert len(corrections) > 20
    assert {token % 7 for token in corrections} == {0}
    assert 2 < max(step.drafted for step in steps) <= MAX_RECURRENT_DRAFT_TOKENS


def test_a_draft_token_costs_no_copy_of_a_state(hybrid):
    engine = real_engine(hybrid, drafter="self", draft_tokens=8)
    copies = []
    engine.executor.runner.copy_page = lambda *copy: copies.append(copy)
    engine.add_request(ask(0, text(20, 0), 100))
    held_slots = set()
    while engine.step() and engine.has_unfinished_requests:
        held_slots.add(engine.scheduler.pool.states.allocator.num_used_pages)
    assert (copies, held_slots) == ([], {1})
    assert 0 < engine.scheduler.totals.accepted < engine.scheduler.totals.drafted


def test_a_gemma_sequence_of_32000_tokens_holds_little_more_than_it_needs(tmp_path):
    shape = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2, "global_head_dim": 2}
    layers = {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "num_kv_shared_layers": 0}
    sizes = {"sliding_window": 1024, "max_position_embeddings": 32768, "hidden_size_per_layer_input": 0}
    engine = real_engine(save_family(tmp_path, "gemma4_text", **shape, **layers, **sizes), kv_cache_tokens=32768)
    engine.add_request(request(0, text(32000, 0), max_tokens=9, ignore_eos=True))
    pool = engine.scheduler.pool
    most_held = 0
    while engine.has_unfinished_requests:
        engine.step()
        most_held = max(most_held, (pool.num_used_pages + 5 * pool.windows.allocator.num_used_pages) * PAGE_SIZE)
    needed = 32000 + 5 * 1024
    assert needed <= most_held <= 1.1 * needed


def test_layers_that_share_their_kv_run_only_for_the_rows_with_logits(tmp_path, reference, monkeypatch):
    engine = real_engine(save_family(tmp_path, "gemma4_text", vocab_size_per_layer_input=VOCAB), reference)
    rope = reference.rope  # which only those layers call
    positions = []
    monkeypatch.setattr(reference, "rope", lambda *args: positions.append(args[2].tolist()) or rope(*args))
    run(engine, ask(0, text(300, 0), 1), ask(1, text(20, 1), 1))
    assert positions == [[19]] * 2 + [[299]] * 2
