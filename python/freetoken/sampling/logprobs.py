"""Log-probabilities, which are the model's own: no processor touches them."""

from torch import Tensor

from freetoken.kernels.interface import Kernels
from freetoken.message import Logprobs


def logprobs_of(logits: Tensor, token: int, alternatives: int, kernels: Kernels) -> Logprobs:
    top = kernels.top_tokens(logits, alternatives)
    chosen, *values = kernels.log_softmax(logits)[[token, *top]].tolist()
    return Logprobs(chosen, list(zip(top, values, strict=True)))
