"""Speculation never changes the answer: tokens and logprobs are the same bits as those of a request that
runs alone, in one chunk, with no drafts, nothing cached and no steps overlapped."""

import random
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from freetoken.kernels.cpu import CpuKernels
from tests.support.engine import drafting, fix_costs, oracle, real_engine
from tests.support.models import TINY_VOCAB
from tests.support.overlapped import OverlappedKernels
from tests.support.requests import request, run

CONTROLS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    {"temperature": 0.5, "logit_bias": {5: 4.0, 6: -100.0}},
]


def make_requests(prompts, max_tokens):
    return [
        request(uid, prompt, seed=uid, max_tokens=max_tokens, logprobs=3, ignore_eos=True, **CONTROLS[uid % 4])
        for uid, prompt in enumerate(prompts)
    ]


def plainly(folder, requests, kernels=None, **settings):
    results = [run(real_engine(folder, kernels, **settings), msg)[0] for msg in requests]
    assert all(step.drafted == step.cached_tokens == 0 for result in results for step in result.steps)
    return results


def assert_accepted_and_rejected(results):
    assert sum(result.accepted for result in results) > 0
    assert sum(result.rejected for result in results) > 0


@pytest.fixture(scope="module")
def requests():
    rng = random.Random(0)
    shared = rng.choices(range(TINY_VOCAB), k=40)
    return make_requests([shared[: 8 * n] + rng.choices(range(TINY_VOCAB), k=1 + 5 * n) for n in range(8)], 60)


@pytest.fixture(scope="module")
def expected(tiny, requests):
    return plainly(tiny, requests)


@pytest.fixture
def mixed(requests, expected):
    return oracle(requests, expected, right=0.7, length=5, vocab=TINY_VOCAB)


@pytest.mark.parametrize("length", [1, 4, 32])
def test_right_wrong_and_random_drafts(stepping, tiny, requests, expected, length):
    rng = random.Random(0)
    drafters = [oracle(requests, expected, right, length, TINY_VOCAB) for right in (1, 0)]
    drafters.append(drafting(lambda draft_request: rng.choices(range(TINY_VOCAB), k=length), length))
    right, wrong, lucky = ([run(real_engine(tiny, stepping, each), msg)[0] for msg in requests] for each in drafters)
    assert right == wrong == lucky == expected
    assert all(result.accepted and not result.rejected for result in right)
    assert all(result.rejected and not result.accepted for result in wrong)
    assert_accepted_and_rejected(lucky)


@pytest.mark.parametrize("draft_tokens", [None, 3])
@pytest.mark.parametrize("drafter", ["lookup", "self", "model", "auto"])
def test_every_drafter(each_executor, tiny, requests, expected, drafter, draft_tokens):
    draft_model = str(tiny) if drafter == "model" else None
    drafting = {"drafter": drafter, "draft_model": draft_model, "draft_tokens": draft_tokens}
    engine = fix_costs(real_engine(tiny, each_executor, **drafting, kv_cache_tokens=160))
    results = run(engine, *requests)
    assert results == [run(engine, msg)[0] for msg in requests] == expected
    assert engine.scheduler.totals.preemptions
    assert_accepted_and_rejected(results)


@pytest.mark.parametrize("rows", [2, 3, 7, 16, 17, 50, 256])
def test_batching_and_chunking(stepping, tiny, requests, expected, mixed, rows):
    results = run(real_engine(tiny, stepping, mixed, max_num_batched_tokens=rows), *requests)
    assert results == expected
    assert_accepted_and_rejected(results)


def test_cache_hits(stepping, tiny, requests, expected, mixed):
    engine = real_engine(tiny, stepping, mixed)
    run(engine, *requests)
    results = run(engine, *requests)
    assert results == expected
    assert [each.steps[0].cached_tokens for each in results] == [(len(m.prompt_ids) - 1) // 16 * 16 for m in requests]
    assert_accepted_and_rejected(results)


def test_cache_hits_on_pages_that_once_held_rejected_drafts(stepping, tiny, requests, expected, mixed):
    engine = real_engine(tiny, stepping, mixed)
    assert_accepted_and_rejected(run(engine, *requests))
    sequels = make_requests([[*m.prompt_ids, *r.tokens, 1] for m, r in zip(requests, expected, strict=True)], 20)
    sequels_expected = plainly(tiny, sequels)
    engine.executor.speculator = oracle(sequels, sequels_expected, 0.7, 5, TINY_VOCAB)(engine.executor)
    results = run(engine, *sequels)
    assert results == sequels_expected
    assert all(r.steps[0].cached_tokens > len(m.prompt_ids) + 40 for m, r in zip(requests, results, strict=True))
    assert_accepted_and_rejected(results)


def test_preemption(stepping, tiny, requests, expected, mixed):
    engine = real_engine(tiny, stepping, mixed, kv_cache_tokens=160)
    results = run(engine, *requests)
    assert results == expected
    assert engine.scheduler.totals.preemptions > 2
    assert_accepted_and_rejected(results)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "int8", "int4"])
def test_every_instruction_set_precision_and_thread_count(tiny, requests, native, name):
    precision = {"quantization" if "int" in name else "dtype": name}
    expected = plainly(tiny, requests, native, **precision)
    for threads in (1, 3):
        kernels = CpuKernels(threads, native.name.removeprefix("cpu-"))
        drafts = oracle(requests, expected, 0.7, 5, TINY_VOCAB)
        results = run(real_engine(tiny, kernels, drafts, **precision, max_num_batched_tokens=37), *requests)
        assert results == expected
        assert_accepted_and_rejected(results)


def test_every_precision_gives_other_logprobs(tiny, requests):
    """Otherwise the test above would not cover them all."""
    precisions = [{"dtype": name} for name in ("bfloat16", "float16", "float32")]
    precisions += [{"quantization": name} for name in ("int8", "int4")]
    first_logprobs = {plainly(tiny, requests[:1], **precision)[0].logprobs[0].chosen for precision in precisions}
    assert len(first_logprobs) == len(precisions)


@settings(max_examples=40)
@given(
    order=st.permutations(range(8)),
    rows=st.integers(4, 80),
    slots=st.integers(1, 8),
    cache=st.integers(140, 500),
    length=st.integers(1, 12),
    right=st.floats(0.4, 0.9),
)
def test_any_mixture(stepping, tiny, requests, expected, order, rows, slots, cache, length, right):
    drafts = oracle(requests, expected, right, length, TINY_VOCAB)
    limits = {"max_num_batched_tokens": rows, "max_num_seqs": min(slots, rows - 1), "kv_cache_tokens": cache}
    results = run(real_engine(tiny, stepping, drafts, **limits), *(requests[uid] for uid in order))
    assert results == [expected[uid] for uid in order]
    assert_accepted_and_rejected(results)


@pytest.fixture(scope="module")
def smol_case(smol):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    opening = "A list of rivers, with the seas that they flow into, as a teacher might give it to a class:\n"
    requests = make_requests([tokenizer.encode(opening + name) for name in ("Nile", "1.", "The Rhine", "- Po")], 40)
    return requests, plainly(smol, requests)


@pytest.mark.parametrize("is_overlapped", [False, pytest.param(True, marks=pytest.mark.overlapped)])
def test_smollm2_with_everything_at_once(smol, smol_case, is_overlapped):
    requests, expected = smol_case
    small_engine = partial(real_engine, smol, OverlappedKernels() if is_overlapped else None, kv_cache_tokens=128)
    lookup = small_engine(drafter="lookup", draft_tokens=4, max_num_batched_tokens=19)
    hostile = small_engine(oracle(requests, expected, 0.7, 9, 49152), threads=3)
    auto = fix_costs(small_engine(drafter="auto"))
    for engine in (lookup, auto, hostile):
        results = run(engine, requests[0]) + run(engine, *requests[1:])
        assert results == expected
        assert engine.scheduler.totals.preemptions
        assert any(result.steps[0].cached_tokens for result in results)
        assert_accepted_and_rejected(results)
