"""`temperature`, `top_k`, `top_p` and `min_p`, for when a processor follows them. Otherwise they join the draw."""

from freetoken.kernels.interface import Kernels, RowSamplingParams
from freetoken.sampling.processor import Processor


def shaping(shape: RowSamplingParams, kernels: Kernels) -> Processor:
    return lambda logits, reply: shape.apply(logits, kernels.truncate)
