"""In float32 and greedy, with drafts on, tokens equal those of transformers' plain `generate`."""

import random

import pytest
import torch
from transformers import AutoTokenizer, SynthIDTextWatermarkingConfig

from tests.support.engine import real_engine
from tests.support.models import TINY_VOCAB, WATERMARK, load_reference_model, save_watermark
from tests.support.requests import request, run

PAD = 7  # after a reply that has ended
CASES = {
    "no processor": {},
    "repetition penalty": {"repetition_penalty": 1.1},
    "guidance": {"guidance_scale": 1.5},
    "negative prompt": {"guidance_scale": 1.5, "negative": [40, 41, 42]},
    "synthid": {"marked": True},
    "guidance and synthid": {"guidance_scale": 1.5, "marked": True},
}


def unprocessed(engine, prompts, length):
    return run(engine, *(request(uid, each, max_tokens=length) for uid, each in enumerate(prompts)))


@pytest.fixture(scope="module", params=["tiny", "smol"])
def subject(request, tmp_path_factory):
    folder = request.getfixturevalue(request.param)
    if request.param == "tiny":
        prompts, length = [random.Random(seed).choices(range(TINY_VOCAB), k=60) for seed in range(6)], 120
    else:
        texts = ["The cat sat on the mat. The dog sat on the log. The cat", "x = a + b\ny = a - b\nprint(x, y)\nx ="]
        texts.append("January 1: rain\nJanuary 2: rain\nJanuary 3: snow\nJanuary 4: rain\nJanuary")
        # Repeated to one length, so that transformers can take them together without padding.
        prompts, length = [(ids * 2)[-25:] for ids in AutoTokenizer.from_pretrained(folder)(texts).input_ids], 24
    settings = {"dtype": "float32", "drafter": "lookup", "draft_tokens": 3}
    marks = {False: None, True: save_watermark(tmp_path_factory.mktemp("mark"))}
    engines = {marked: real_engine(folder, watermark=path, **settings) for marked, path in marks.items()}
    bare = unprocessed(engines[False], prompts, length)
    return load_reference_model(folder), engines, prompts, length, bare


@pytest.mark.parametrize("case", CASES)
def test_greedy_tokens_equal_transformers(subject, case):
    (model, engines, prompts, length, bare), controls = subject, dict(CASES[case])
    marked, negative = controls.pop("marked", False), controls.pop("negative", None)
    negatives = [(negative or prompt[-1:]) if "guidance_scale" in controls else [] for prompt in prompts]
    requests = [
        request(uid, prompts[uid], negative_ids, max_tokens=length, **controls)
        for uid, negative_ids in enumerate(negatives)
    ]
    results = run(engines[marked], *requests)

    expected = model.generate(
        torch.tensor(prompts),
        attention_mask=torch.ones(len(prompts), len(prompts[0])),
        max_new_tokens=length,
        do_sample=False,
        pad_token_id=PAD,
        negative_prompt_ids=torch.tensor([negative] * len(prompts)) if negative else None,
        watermarking_config=SynthIDTextWatermarkingConfig(**WATERMARK) if marked else None,
        **controls,
    )
    replies = expected[:, len(prompts[0]) :].tolist()
    assert [result.tokens + [PAD] * (len(replies[0]) - len(result.tokens)) for result in results] == replies
    assert sum(result.accepted for result in results) > 0
    assert sum(result.rejected for result in results) > 0
    assert (results == bare) == (case == "no processor")


def test_prompt_logprobs_equal_transformers(subject):
    model, engines, (prompt, *_), *_ = subject
    (result,) = run(engines[False], request(0, prompt, max_tokens=0, logprobs=1, prompt_logprobs=True))
    expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    assert [each.chosen for each in result.prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    assert (result.tokens, result.finish_reason) == ([], "length")
