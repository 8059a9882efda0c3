"""With `--kv-cache-dtype int8`, replies are still the same bits as those of a request that runs alone."""

import random
from functools import partial

import pytest
import torch

from freetoken.kernels.cpu import CpuKernels
from tests.support.engine import oracle, real_engine
from tests.support.models import FAMILIES, TINY_VOCAB, save_tiny_model
from tests.support.requests import request, run


class Int8OnlyKernels(CpuKernels):
    def new_kv_layer(self, num_pages, num_kv_heads, head_dim, dtype):
        assert dtype == torch.int8
        return super().new_kv_layer(num_pages, num_kv_heads, head_dim, dtype)


def int8_engine(folder, drafts=None, threads=1, **settings):
    return real_engine(folder, Int8OnlyKernels(threads), drafts, kv_cache_dtype="int8", **settings)


def make_requests(num_shared_tokens):
    rng = random.Random(0)
    shared = rng.choices(range(TINY_VOCAB), k=num_shared_tokens)
    ask = partial(request, max_tokens=40, logprobs=3, ignore_eos=True)
    prompts = [shared + rng.choices(range(TINY_VOCAB), k=1 + 7 * uid) for uid in range(4)]
    return [ask(uid, prompt, seed=uid, temperature=uid % 2) for uid, prompt in enumerate(prompts)]


def assert_accepted_and_rejected(results):
    assert sum(result.accepted for result in results) > 0
    assert sum(result.rejected for result in results) > 0


# Gemma 4 has windows and layers that share a cache, and GPT-OSS has sinks. Llama's replies pass into a second chunk of
# keys.
@pytest.mark.parametrize(("family", "num_shared_tokens"), [("llama", 230), ("gemma4_text", 35), ("gpt_oss", 35)])
def test_drafts_chunks_batches_cache_hits_preemption_and_threads_change_no_bit(tmp_path, family, num_shared_tokens):
    folder = save_tiny_model(tmp_path, family=family, **FAMILIES[family] | {"max_position_embeddings": 512})
    requests = make_requests(num_shared_tokens)
    expected = [run(int8_engine(folder), msg)[0] for msg in requests]
    assert not any(step.drafted or step.cached_tokens for result in expected for step in result.steps)
    (unrounded,) = run(real_engine(folder), requests[0])
    assert unrounded.logprobs[0] != expected[0].logprobs[0]

    drafts = partial(oracle, requests, expected, right=0.7, length=5, vocab=TINY_VOCAB)
    roomy = int8_engine(folder, drafts(), threads=3, max_num_batched_tokens=37)
    first, second = run(roomy, *requests), run(roomy, *requests)
    assert first == second == expected
    assert all(result.steps[0].cached_tokens for result in second)
    assert_accepted_and_rejected(first)

    tight = int8_engine(folder, drafts(), max_num_batched_tokens=16, kv_cache_tokens=num_shared_tokens + 100)
    results = run(tight, *requests)
    assert results == expected
    assert tight.scheduler.totals.preemptions
    assert_accepted_and_rejected(results)


def test_a_draft_model_keeps_its_own_cache_in_int8_too(tiny):
    requests = make_requests(35)
    expected = [run(int8_engine(tiny), msg)[0] for msg in requests]
    results = run(int8_engine(tiny, drafter="model", draft_model=str(tiny), draft_tokens=3), *requests)
    assert results == expected
    assert all(result.accepted for result in results)


def test_logprobs_are_those_of_the_reference(tiny, reference):
    msg = request(0, range(3, 60), max_tokens=10, logprobs=0)
    (ours,) = run(int8_engine(tiny, dtype="float32"), msg)
    (theirs,) = run(real_engine(tiny, reference, dtype="float32", kv_cache_dtype="int8"), msg)
    assert ours.tokens == theirs.tokens
    assert [each.chosen for each in ours.logprobs] == pytest.approx([e.chosen for e in theirs.logprobs], abs=2e-3)
