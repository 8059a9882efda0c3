"""The two ends that most blocks share: the norm of their input, and the projection of their output."""

from torch import Tensor

from freetoken.models.layers.base import ForwardContext
from freetoken.models.weights import Linear, RmsNorm


def normed_residual(context: ForwardContext, norm: RmsNorm) -> Tensor:
    out = context.operand("normed", context.hidden_size)
    norm.apply(context.kernels, context.residual, out)
    return out


def project_into_residual(context: ForwardContext, x: Tensor, linear: Linear, post_norm: RmsNorm | None) -> None:
    """`residual += post_norm(linear(x))`. The addition is fused into the last kernel."""
    if post_norm is None:
        linear.apply(context.kernels, x, context.residual, accumulate=True)
        return
    output = context.buffer("block_output", context.hidden_size)
    linear.apply(context.kernels, x, output)
    post_norm.apply(context.kernels, output, context.residual, accumulate=True)
