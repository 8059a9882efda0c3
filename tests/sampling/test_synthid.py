import random
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.stats import binom, chisquare
from torch.testing import assert_close
from transformers import SynthIDTextWatermarkingConfig

from freetoken.errors import StartupError
from freetoken.message import SamplingParams
from freetoken.sampling.detection import binomial_tail, detect
from freetoken.sampling.synthid import Watermark, WatermarkConfig
from tests.support.models import WATERMARK, save_watermark
from tests.support.sampling import sampler

MARK = Watermark(WatermarkConfig(**WATERMARK))
each_variant = pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sampling_table_size": 64, "sampling_table_seed": 9},
        {"sampling_table_size": 1001, "keys": [-5, 2**63 - 1]},
        {"skip_first_ngram_calls": True, "ngram_len": 3},
        {"context_history_size": 3, "ngram_len": 2},
        {"context_history_size": 0},
    ],
    ids=str,
)


def both(changes, vocab):
    theirs = SynthIDTextWatermarkingConfig(**WATERMARK | changes).construct_processor(vocab, torch.device("cpu"))
    return Watermark(WatermarkConfig(**WATERMARK | changes)), theirs


@each_variant
def test_g_values_equal_transformers(changes):
    ours, theirs = both(changes, 49152)
    ids = np.random.default_rng(0).integers(0, 49152, 300)
    ngrams = sliding_window_view(ids, ours.config.ngram_len)
    expected = theirs.compute_g_values(torch.tensor(ids)[None])[0]
    assert ours.g_values(ngrams[:, :-1], ngrams[:, -1]).T.tolist() == expected.tolist()


@each_variant
def test_each_step_of_a_repetitive_reply_is_marked_as_transformers_marks_it(kernels, changes):
    ours, theirs = both(changes, 203)
    process, reply = ours.processor(203, kernels), random.Random(0).choices(range(3), k=60)
    logits, unmarked = torch.randn(203, generator=torch.Generator().manual_seed(0)), 0
    for length in range(60):
        result = process(logits, reply[:length], ())
        expected = theirs(torch.tensor([[77, *reply[:length]]]), logits[None])
        num_committed = max(length - 2, 0)
        assert torch.equal(process(logits, reply[:num_committed], reply[num_committed:length]), result)
        assert_close(result.softmax(0), expected[0].softmax(0), atol=1e-5, rtol=1e-3)
        unmarked += result is logits
    assert (0 < unmarked < 60) == (changes != {"context_history_size": 0})


def test_the_tournament_matches_torch_at_a_real_vocabulary_and_keeps_masks(native, reference):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(49153, generator=generator) * 3
    bits = torch.randint(0, 2, (9, 49153), generator=generator).to(torch.uint8)
    logits[::3] = -torch.inf
    assert_close(native.synthid_tournament(logits, bits), reference.synthid_tournament(logits, bits), atol=1e-3, rtol=0)


def test_over_contexts_the_mark_leaves_the_distribution_alone(cpu):
    logits = torch.linspace(0, -3, 12)
    sample = sampler(SamplingParams(seed=1), cpu, watermark=MARK.processor(12, cpu))
    rng = random.Random(0)
    draws = [sample(logits, rng.choices(range(1, 50_000), k=3 + index % 200)) for index in range(4000)]
    assert chisquare(np.bincount(draws), logits.double().softmax(0) * 4000).pvalue > 1e-3


def test_marked_tokens_are_detected_and_only_with_the_right_keys(cpu):
    sample, reply = sampler(SamplingParams(seed=1), cpu, watermark=MARK.processor(500, cpu)), []
    for _ in range(100):
        reply.append(sample(torch.linspace(0, -50, 500), reply))
    assert detect(MARK, reply).p_value < 1e-9
    assert detect(Watermark(WatermarkConfig(4, [10**9 + 7919 * key for key in range(9)])), reply).p_value > 0.01


def test_p_values_of_unmarked_tokens_are_uniform_even_when_the_text_repeats():
    texts = np.random.default_rng(0).integers(0, 49152, (2000, 50))
    results = [detect(MARK, text.tolist() * 4) for text in texts]
    assert {result.scored for result in results} == {50}
    assert 8 <= sum(result.p_value < 0.01 for result in results) <= 32


@pytest.mark.parametrize(("successes", "trials"), [(0, 9), (9, 9), (900, 1800), (1100, 1800)])
def test_the_tail_is_the_binomial_one(successes, trials):
    assert binomial_tail(successes, trials, 0.498) == pytest.approx(binom.sf(successes - 1, trials, 0.498), rel=1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"keys": []}, "keys"),
        ({"keys": [57918273645, "57918273645"]}, r"keys\[1\]"),
        ({"keys": [57918273645 * 10**9]}, r"keys\[0\]"),
        ({"ngram_len": 1}, "ngram_len"),
        ({"ngram_length": 4}, "ngram_length"),
        ({"debug_mode": True}, "debug_mode"),
    ],
)
def test_a_bad_file_is_explained_without_its_keys(tmp_path, changes, cause):
    with pytest.raises(StartupError, match=cause) as failure:
        Watermark.load(Path(save_watermark(tmp_path, **changes)))
    assert "57918273645" not in str(failure.value) + repr(MARK.config)


def test_a_file_that_transformers_wrote_is_read(tmp_path):
    SynthIDTextWatermarkingConfig(**WATERMARK).to_json_file(tmp_path / "mark.json")
    assert Watermark.load(tmp_path / "mark.json").config == MARK.config
