"""Taking one token at a time."""

from freetoken.kernels.interface import Choice
from freetoken.sampling.sampler import Sampler, SamplingSetup


def pick(kernels, logits, key=None, most=0.0):
    return kernels.choose([Choice(logits, key, most=most)])[0]


def sampler(params, kernels, **setup):
    """A function from a row of logits and the reply so far to the next token."""
    choice = Sampler(params, SamplingSetup(kernels, **setup)).choice
    return lambda logits, reply: kernels.choose([choice(logits, reply)])[0].token
