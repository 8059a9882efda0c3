import math
from statistics import fmean

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from freetoken.client.bench import OWN_PROMPTS
from freetoken.client.prompts import read_prompts
from tests.support.engine import real_engine, request, run
from tests.support.models import assert_generates_as_transformers, in_transformers


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_16_bit_types_stay_near_float32(tiny, kernels, dtype, tolerance):
    def top_logprobs(dtype):
        (result,) = run(real_engine(tiny, kernels, dtype=dtype), request(0, range(50), max_tokens=1, logprobs=20))
        return torch.tensor([value for _, value in result.logprobs[0].top])

    assert_close(top_logprobs(dtype), top_logprobs("float32"), atol=tolerance, rtol=0)
    assert not torch.equal(top_logprobs(dtype), top_logprobs("float32"))


def test_smollm2_matches_transformers_in_float32_with_drafts_on(smol):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    chats = ["What is the capital of France?", "Write a Python function that reverses a list, then one that sorts it."]
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]
        for text in chats
    ] + [tokenizer.encode("The tide came in, and the tide went out. " * 30 + "Then")]
    engine = real_engine(smol, dtype="float32", drafter="lookup", draft_tokens=4)
    results = run(engine, *(request(uid, prompt, max_tokens=40, logprobs=5) for uid, prompt in enumerate(prompts)))

    model = in_transformers(smol)
    for prompt, result in zip(prompts, results, strict=True):
        assert_generates_as_transformers(model, prompt, result, 40, 1e-3)
    assert results[0].finish_reason == "stop"
    assert 0 < engine.scheduler.totals.accepted < engine.scheduler.totals.drafted


def test_quantized_smollm2_keeps_its_perplexity(smol):
    text = AutoTokenizer.from_pretrained(smol).encode(" ".join(each.text for each in read_prompts(OWN_PROMPTS)))

    def perplexity(quantization):
        msg = request(0, text, max_tokens=0, logprobs=0, prompt_logprobs=True)
        (result,) = run(real_engine(smol, quantization=quantization), msg)
        return math.exp(-fmean(each.chosen for each in result.prompt_logprobs))

    full, int8, int4 = map(perplexity, (None, "int8", "int4"))
    assert int8 == pytest.approx(full, rel=0.01)
    assert full != int8 < int4 < 1.3 * full
