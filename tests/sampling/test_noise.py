"""Both ways of deriving noise keys give independent draws from the model's distribution."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from freetoken.kernels.reference import gumbel_noise
from freetoken.kernels.step_reference import device_noise_key
from freetoken.sampling.noise import noise_key

LOGITS = torch.tensor([0.0, 1.0, -0.5, 0.5], dtype=torch.float64)


def gpu_noise_key(seed, output_index):
    seed_high, seed_low = divmod(noise_key(seed, 0), 2**32)
    return device_noise_key(seed_low, seed_high, output_index)


@pytest.mark.parametrize("key_of", [noise_key, gpu_noise_key])
@pytest.mark.parametrize("varying", ["seed", "output index"])
def test_neighbouring_draws_are_independent_and_have_the_right_probabilities(key_of, varying):
    keys = [key_of(n, 3) if varying == "seed" else key_of(3, n) for n in range(8000)]
    draws = np.array([int((LOGITS + gumbel_noise(key, len(LOGITS))).argmax()) for key in keys])
    probs = LOGITS.softmax(0).numpy()
    pairs = draws[::2] * len(LOGITS) + draws[1::2]
    assert chisquare(np.bincount(pairs), np.outer(probs, probs).ravel() * len(pairs)).pvalue > 1e-3
