"""The decoder at each precision, on tiny models and on real weights."""

import math
from statistics import fmean

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from freetoken.client.bench import DEFAULT_PROMPTS_FILE
from freetoken.client.prompts import read_prompts
from tests.support.engine import real_engine
from tests.support.models import FAMILIES, assert_generates_as_transformers, load_reference_model, save_tiny_model
from tests.support.requests import request, run


def prompt_logprobs(folder, prompt, kernels=None, **settings):
    msg = request(0, prompt, max_tokens=0, logprobs=0, prompt_logprobs=True)
    (result,) = run(real_engine(folder, kernels, **settings), msg)
    return [logprobs.chosen for logprobs in result.prompt_logprobs]


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_16_bit_dtypes_stay_close_to_float32(tiny, kernels, dtype, tolerance):
    def top_logprobs(dtype):
        (result,) = run(real_engine(tiny, kernels, dtype=dtype), request(0, range(50), max_tokens=1, logprobs=20))
        return torch.tensor([logprob for _, logprob in result.logprobs[0].top])

    actual = top_logprobs(dtype)
    expected = top_logprobs("float32")
    assert_close(actual, expected, atol=tolerance, rtol=0)
    assert not torch.equal(actual, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_int4_is_coarser_than_int8_and_both_stay_close_to_float32(tmp_path, kernels, family):
    folder = save_tiny_model(tmp_path, family=family, **FAMILIES[family])

    def logprobs(quantization):
        return torch.tensor(prompt_logprobs(folder, range(100), kernels, dtype="float32", quantization=quantization))

    exact = logprobs(None)
    int8_error = (logprobs("int8") - exact).abs().mean()
    int4_error = (logprobs("int4") - exact).abs().mean()
    assert 0 < int8_error < 0.1 * exact.std()
    assert 2 * int8_error < int4_error < 0.3 * exact.std()


def test_smollm2_matches_transformers_in_float32_with_drafts_on(smol):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    questions = [
        "What is the capital of France?",
        "Write a Python function that reverses a list, then one that sorts it.",
    ]
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)["input_ids"]
        for question in questions
    ]
    prompts.append(tokenizer.encode("The tide came in, and the tide went out. " * 30 + "Then"))
    requests = [request(uid, prompt, max_tokens=40, logprobs=5) for uid, prompt in enumerate(prompts)]
    engine = real_engine(smol, dtype="float32", drafter="lookup", draft_tokens=4)
    results = run(engine, *requests)

    model = load_reference_model(smol)
    for prompt, result in zip(prompts, results, strict=True):
        assert_generates_as_transformers(model, prompt, result, 40, 1e-3)
    assert results[0].finish_reason == "stop"
    assert 0 < engine.scheduler.totals.accepted < engine.scheduler.totals.drafted


def test_quantized_smollm2_keeps_its_perplexity(smol):
    text = " ".join(prompt.text for prompt in read_prompts(DEFAULT_PROMPTS_FILE))
    token_ids = AutoTokenizer.from_pretrained(smol).encode(text)

    def perplexity(quantization):
        return math.exp(-fmean(prompt_logprobs(smol, token_ids, quantization=quantization)))

    unquantized = perplexity(None)
    int8 = perplexity("int8")
    int4 = perplexity("int4")
    assert int8 != unquantized
    assert int8 == pytest.approx(unquantized, rel=0.01)
    assert int8 < int4 < 1.3 * unquantized
