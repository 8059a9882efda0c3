"""Taking one token at a time."""

from freetoken.kernels.interface import RowToSample
from freetoken.sampling.sampler import Sampler, SamplingContext


def pick(kernels, logits, key=None, max_margin=0.0):
    return kernels.sample(RowToSample(logits, key, max_margin=max_margin))


def sampler(params, kernels, **setup):
    """A function from a row of logits and the reply so far to the next token."""
    prepare_row = Sampler(params, SamplingContext(kernels, **setup)).prepare_row
    return lambda logits, reply: kernels.sample(prepare_row(logits, reply)).token
