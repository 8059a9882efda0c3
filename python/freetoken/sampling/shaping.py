"""`temperature`, `top_k`, `top_p` and `min_p`."""

from freetoken.kernels.interface import Kernels
from freetoken.sampling.processor import Processor


def temperature(value: float) -> Processor:
    return lambda logits, reply: logits / value


def truncation(top_k: int, top_p: float, min_p: float, kernels: Kernels) -> Processor:
    return lambda logits, reply: kernels.truncate(logits, top_k, top_p, min_p)
