"""A tiny model through the scheduler, on the Triton kernels."""

from functools import partial
from itertools import cycle

import pytest
import torch

from freetoken.engine.model_runner import AsyncModelRunner
from freetoken.grammar.constraint import constraint_to_grammar
from freetoken.kernels.cuda.backend import CudaKernels
from freetoken.kernels.step import RequestTable
from freetoken.kernels.weight_formats import Q4_K, Q5_0, Q5_K, Q6_K
from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.sequence import TokenSpan
from freetoken.message import Constraint
from freetoken.models.loading import ModelSource
from freetoken.speculative.async_speculator import AsyncSpeculator
from freetoken.speculative.cost_model import CostModel
from tests.support.device import DEVICE, DTYPES
from tests.support.engine import FunctionDrafter, fix_costs, real_engine
from tests.support.models import FAMILIES, save_tiny_model, save_watermark
from tests.support.requests import request, run
from tests.support.weights import WHOLE_BLOCKS, each_format, formats_of, store_as

pytestmark = pytest.mark.gpu
ask = partial(request, max_tokens=8, logprobs=2, ignore_eos=True, seed=1)
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5}
PLAIN = [ask(0, [1, 2, 3] * 6), ask(1, [4, 5] * 6, temperature=0.9, top_k=4, logit_bias={4: 5.0, 5: 5.0})]
# Overrides of `FAMILIES` that leave each special part with as few layers, heads and experts as will do.
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
SMALLEST = {
    "gemma3_text": {"sliding_window": 3, "attention_bias": True},
    "qwen3_moe": {"mlp_only_layers": [], "num_local_experts": 3},
    "qwen3_5_moe_text": _HYBRID | {"num_experts": 3, "num_experts_per_tok": 2},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "sliding_window": 3,
        "num_kv_shared_layers": 1,
        "enable_moe_block": True,
        "num_experts": 2,
        "top_k_experts": 1,
        "moe_intermediate_size": 12,
    },
    "gpt_oss": {"layer_types": ["sliding_attention"], "sliding_window": 3, "num_local_experts": 3},
    "ministral3": {
        "rope_parameters": FAMILIES["ministral3"]["rope_parameters"]
        | {"factor": 64.0, "original_max_position_embeddings": 4}
    },
}


@pytest.fixture(scope="module")
def engine(one_layer_llama, triton):
    return partial(real_engine, one_layer_llama, triton, max_num_batched_tokens=12)


@pytest.fixture(scope="module")
def whole_blocks_llama(tmp_path_factory):
    shape = WHOLE_BLOCKS | {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 256, "num_hidden_layers": 1}
    return save_tiny_model(tmp_path_factory.mktemp("model"), dtype=DTYPES[-1], **shape)


@pytest.fixture(scope="module")
def expected(engine):
    return alone(engine(max_num_batched_tokens=32), PLAIN)


def alone(engine, requests):
    results = [run(engine, msg)[0] for msg in requests]
    assert not engine.scheduler.totals.drafted
    return results


def right_then_wrong(requests, results, wrong_indices=(2,)):
    """Drafts of three tokens. The index of the wrong one cycles through `wrong_indices`."""
    wrong_indices = cycle(wrong_indices)
    texts = {msg.uid: msg.prompt_ids + result.tokens for msg, result in zip(requests, results, strict=True)}

    def propose(draft_request):
        right_ids = texts[draft_request.uid][len(draft_request.token_ids) :][:3]
        wrong_index = next(wrong_indices)
        return [abs(token - (index == wrong_index)) for index, token in enumerate(right_ids)]

    return lambda executor: AsyncSpeculator([FunctionDrafter(propose)], CostModel({64: 1.0}), fixed_length=3)


def test_replies_are_those_of_the_reference(one_layer_llama, engine, reference):
    """The reference derives its noise from the seed in another way, so here every request is greedy."""
    greedy = [PLAIN[0], ask(1, [4, 5] * 6, logit_bias={4: 0.5}, min_tokens=3, **PENALTIES)]
    ours = run(engine(dtype="float32"), *greedy)
    theirs = run(real_engine(one_layer_llama, reference, dtype="float32"), *greedy)
    for our, their in zip(ours, theirs, strict=True):
        assert our.tokens == their.tokens
        assert [each.chosen for each in our.logprobs] == pytest.approx([e.chosen for e in their.logprobs], abs=1e-4)


def test_sampled_replies_are_those_of_the_reference_step_kernels(one_layer_llama, expected, step_reference):
    class HostSampling(CudaKernels):
        def sample_rows(self, table, rows, logits, is_truncated):
            host_table = RequestTable(*(tensor.cpu() for tensor in vars(table).values()))
            return step_reference.sample_rows(host_table, rows.cpu(), logits.cpu(), is_truncated).to(DEVICE)

    assert run(real_engine(one_layer_llama, HostSampling(DEVICE)), PLAIN[1]) == expected[1:]


@pytest.mark.parametrize(("drafter", "length"), [("lookup", 3), ("self", 3), ("model", 3), ("auto", None)])
def test_no_drafter_changes_a_bit(one_layer_llama, engine, expected, drafter, length):
    draft_model = str(one_layer_llama) if drafter == "model" else None
    drafted = fix_costs(engine(drafter=drafter, draft_model=draft_model, draft_tokens=length))
    assert run(drafted, *PLAIN) == expected
    assert drafted.scheduler.totals.accepted
    assert not drafted.scheduler.totals.drafter_failures


def test_nor_do_wrong_drafts_preemption_or_the_prefix_cache(engine, expected):
    tight = engine(right_then_wrong(PLAIN, expected), kv_cache_tokens=48)
    assert run(tight, *PLAIN[::-1]) == expected[::-1]
    (again,) = run(tight, PLAIN[0])
    assert again == expected[0]
    assert again.steps[0].cached_tokens
    assert tight.scheduler.totals.preemptions
    assert 0 < tight.scheduler.totals.accepted < tight.scheduler.totals.drafted


@pytest.mark.parametrize("marked", [False, True])
def test_every_processor_is_exact_with_drafts(engine, tmp_path, marked):
    grammar = constraint_to_grammar(Constraint("regex", "([a-f]{2} and ){9}", "regex"))
    requests = [
        ask(0, [1, 2, 3], [9], guidance_scale=1.7, temperature=0.8, top_p=0.9, min_p=0.02, **PENALTIES),
        ask(1, [4, 5, 6], temperature=1.0, grammar=grammar, min_tokens=4, logit_bias={64: 1.0}, prompt_logprobs=True),
    ]
    watermark = save_watermark(tmp_path) if marked else None
    expected = alone(engine(watermark=watermark), requests)
    results = run(engine(right_then_wrong(requests, expected), watermark=watermark), *requests)
    assert results == expected
    assert all(result.accepted and result.rejected for result in results)

    self_drafted = engine(drafter="self", draft_tokens=2, watermark=watermark)
    assert run(self_drafted, *requests) == expected
    assert 0 < self_drafted.scheduler.totals.accepted < self_drafted.scheduler.totals.drafted


def test_a_stop_token_or_the_context_limit_ends_a_reply_while_the_next_step_is_queued(engine, expected):
    stop_id = expected[0].tokens[3]
    stopped = ask(0, PLAIN[0].prompt_ids, stop_token_ids=[stop_id])
    max_model_len = len(PLAIN[1].prompt_ids) + 7
    full = run(engine(drafter="self", draft_tokens=3, max_model_len=max_model_len), PLAIN[1])[0]
    assert (full.tokens, full.logprobs) == (expected[1].tokens[:7], expected[1].logprobs[:7])

    # With one slot, the second request takes over the first one's while a step still uses it.
    first, second = run(engine(drafter="self", draft_tokens=3, max_num_seqs=1), stopped, PLAIN[1])
    assert first.tokens == expected[0].tokens[: expected[0].tokens.index(stop_id) + 1]
    assert second == expected[1]


def test_a_quantized_target_is_exact_with_drafts(tmp_path, triton, reference):
    """Its values have another format than its queries and keys, and only some matrices have whole blocks."""
    shape = {"hidden_size": 256, "head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = save_tiny_model(tmp_path, dtype=DTYPES[-1], num_hidden_layers=1, intermediate_size=32, **shape)
    engine = partial(real_engine, folder, quantization="int4", max_num_batched_tokens=4)
    msg = ask(0, [4, 5, 6], temperature=0.9, max_tokens=6)
    plain = engine(triton)
    assert formats_of(plain) == {Q4_K, Q5_K, Q6_K, Q5_0}
    expected = alone(plain, [msg])
    (result,) = run(engine(triton, right_then_wrong([msg], expected)), msg)
    assert [result] == expected
    assert result.accepted and result.rejected

    (theirs,) = run(engine(reference), ask(0, msg.prompt_ids, max_tokens=1))
    ours = expected[0].logprobs[0].top
    assert [logprob for _, logprob in ours] == pytest.approx([each for _, each in theirs.logprobs[0].top], abs=0.1)


@pytest.mark.each_format_in_engine
@each_format
def test_every_format_is_exact_with_drafts(whole_blocks_llama, triton, monkeypatch, weight_format):
    """The first draft has a right token and a wrong one, so its step is two of those without drafts."""
    store_as(monkeypatch, weight_format)
    engine = partial(real_engine, whole_blocks_llama, triton, max_num_batched_tokens=4)
    msg = ask(0, [4], max_tokens=4)
    expected = alone(engine(), [msg])
    drafting = engine(right_then_wrong([msg], expected, wrong_indices=(1,)))
    assert formats_of(drafting) == {weight_format}
    (result,) = run(drafting, msg)
    assert [result] == expected
    assert result.accepted and result.rejected


def save_smallest_model(folder, family, overrides):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    return save_tiny_model(folder, dtype=torch.float32, family=family, **FAMILIES[family] | shape | overrides)


@pytest.mark.parametrize("family", SMALLEST)
def test_the_families_that_need_every_other_kernel_are_right_and_exact(tmp_path, triton, reference, family):
    msg = ask(0, [1, 2, 3, 4], max_tokens=13)
    engine = partial(real_engine, save_smallest_model(tmp_path, family, SMALLEST[family]), max_num_batched_tokens=4)
    (plain,), (theirs,) = run(engine(triton), msg), run(engine(reference), msg)
    assert plain.tokens == theirs.tokens
    assert [each.chosen for each in plain.logprobs] == pytest.approx([e.chosen for e in theirs.logprobs], abs=1e-4)
    (drafted,) = run(engine(triton, right_then_wrong([msg], [plain], wrong_indices=(3, 2, 1, 0))), msg)
    assert drafted == plain
    assert {len(step.token_ids) - 1 for step in drafted.steps if step.drafted} == {0, 1, 2, 3}


def test_a_hybrid_is_exact_with_its_self_draft_and_from_a_snapshot(tmp_path, triton):
    engine = partial(real_engine, save_smallest_model(tmp_path, "qwen3_5_text", _HYBRID), triton, dtype="float16")
    msg = ask(0, range(PAGE_SIZE - 4))
    (expected,) = alone(engine(max_num_batched_tokens=PAGE_SIZE), [msg])
    drafted = engine(drafter="self", draft_tokens=2, max_num_batched_tokens=4)
    (first,) = run(drafted, msg)
    assert first == expected
    assert first.accepted

    # This prompt ends just past the page boundary at which the reply left a snapshot.
    (second,) = run(drafted, ask(1, msg.prompt_ids + expected.tokens[:5], max_tokens=3))
    assert second.steps[0].cached_tokens == PAGE_SIZE
    assert (second.tokens, second.logprobs) == (expected.tokens[5:], expected.logprobs[5:])


class Unpadded(CudaKernels):
    def padded_num_rows(self, rows):
        return rows

    def capture(self, step):
        return step


def test_padding_replay_and_leftovers_in_the_buffers_change_no_bit(one_layer_llama, triton):
    steps = [
        [TokenSpan([1, 2, 3, 4, 5], 0, [3], 2), TokenSpan([6, 7], 0, [1], 2)],
        [TokenSpan([8], 2, [1], 1), TokenSpan([9, 10], 5, [3], 2)],
        [TokenSpan([11, 12, 13, 14, 15], 3, [1], 5)],
    ]

    def logits(kernels):
        decoder = ModelSource(one_layer_llama).load(kernels, 32)
        table = RequestTable.allocate(1, 32, decoder.config.vocab_size, DEVICE)
        runner = AsyncModelRunner(decoder, decoder.new_kv_cache(4), 7, 2, kernels, table)
        decoder.forward(runner._context(8))  # a GPU's warm-up allocates the buffers, but the interpreter has none
        for buffer in runner._buffers._tensors.values():
            buffer.fill_(torch.nan if buffer.is_floating_point() else -1)
        return torch.cat([runner.launch([], spans) for spans in steps]), runner

    (padded, runner), (exact, _) = logits(triton), logits(Unpadded(DEVICE))
    assert sorted(runner._captured) == [1, 2, 4, 8]
    assert padded.isfinite().all()
    assert torch.equal(padded, exact)
