"""Classifier-free guidance, as transformers defines it."""

from torch import Tensor

from freetoken.kernels.interface import Kernels


def guide(logits: Tensor, unconditional: Tensor, scale: float, kernels: Kernels) -> Tensor:
    """`unconditional` is the row that follows the negative prompt and the same reply."""
    baseline = kernels.log_softmax(unconditional)
    return scale * (kernels.log_softmax(logits) - baseline) + baseline
