import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from freetoken.message import SamplingParams
from tests.support.sampling import sampler

LOGITS = torch.linspace(0, -5, 40)[torch.randperm(40, generator=torch.Generator().manual_seed(0))]


def p_value(draws, probabilities):
    counts, possible = torch.tensor(draws).bincount(minlength=len(probabilities)), probabilities > 0
    assert not counts[~possible].any(), "a token that was ruled out was drawn"
    return chisquare(counts[possible], probabilities[possible] * len(draws)).pvalue


@pytest.mark.parametrize(
    "controls",
    [
        {},
        {"temperature": 0.7},
        {"top_k": 7},
        {"top_p": 0.8},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.1, "logit_bias": {3: 2.5, 8: -100}},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_defines(cpu, controls):
    params = SamplingParams(seed=11, **controls)
    scores = LOGITS.double()[None]
    for token, amount in params.logit_bias.items():
        scores[0, token] += amount
    scores = scores / params.temperature
    for warper in (
        TopKLogitsWarper(params.top_k or 40),
        TopPLogitsWarper(params.top_p),
        MinPLogitsWarper(params.min_p),
    ):
        scores = warper(None, scores)

    sample = sampler(params, cpu)
    draws = [sample(LOGITS, range(index)) for index in range(60_000)]
    assert p_value(draws, scores[0].softmax(0)) > 1e-3
    assert p_value(draws, (scores[0] * 1.1).softmax(0)) < 1e-3, "the test is too weak to see a 10% error"


def test_neighbouring_seeds_and_positions_are_independent(cpu):
    logits = torch.tensor([0.0, -0.5, -1, -1.5])
    single = logits.double().softmax(0)

    def draw(seed, index):
        return sampler(SamplingParams(seed=seed), cpu)(logits, range(index))

    triples = [draw(seed, 0) * 16 + draw(seed, 1) * 4 + draw(seed + 1, 0) for seed in range(0, 30_000, 2)]
    assert p_value(triples, torch.kron(single, torch.kron(single, single))) > 1e-3


def test_the_tail_of_a_real_vocabulary_gets_its_true_share(cpu):
    logits = torch.full((49152,), -14.0)
    logits[1234] = 0
    sample, head = sampler(SamplingParams(seed=5), cpu), logits.double().softmax(0)[1234]
    draws = [int(sample(logits, range(index)) != 1234) for index in range(10_000)]
    assert p_value(draws, torch.stack([head, 1 - head])) > 1e-3


def test_sampling_keeps_no_state_and_leaves_the_logits_alone(kernels):
    logits = LOGITS.clone()
    sample = sampler(SamplingParams(temperature=1.3, top_p=0.95, logit_bias={1: 1}), kernels)
    forwards = [sample(logits, range(index)) for index in range(50)]
    assert [sample(logits, range(index)) for index in reversed(range(50))] == forwards[::-1]
    assert torch.equal(logits, LOGITS)


def test_requests_without_a_seed_differ(cpu):
    first, second = sampler(SamplingParams(), cpu), sampler(SamplingParams(), cpu)
    assert any(first(LOGITS, range(index)) != second(LOGITS, range(index)) for index in range(50))


@pytest.mark.parametrize("temperature", [0, 1e-40])
def test_no_temperature_is_greedy(kernels, temperature):
    assert sampler(SamplingParams(temperature=temperature), kernels)(LOGITS + 9, []) == LOGITS.argmax()
