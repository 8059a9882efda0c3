"""Taking one token at a time."""

from freetoken.kernels.interface import RowToSample
from freetoken.sampling.sampler import Sampler, SamplingSetup


def pick(kernels, logits, key=None, max_margin=0.0):
    return kernels.sample([RowToSample(logits, key, max_margin=max_margin)])[0]


def sampler(params, kernels, **setup):
    """A function from a row of logits and the reply so far to the next token."""
    choice = Sampler(params, SamplingSetup(kernels, **setup)).choice
    return lambda logits, reply: kernels.sample([choice(logits, reply)])[0].token
