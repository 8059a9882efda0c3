"""Checks that serve for every back end."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from freetoken.kernels.interface import EXPERT_ALIGN

# Each reads x, which is twice as wide as out, and leaves its result in one of the two.
POINTWISE = {
    "affine": lambda k, x, weights, out: k.affine(x, 1.5, weights.flatten()),
    "rms_norm": lambda k, x, weights, out: k.rms_norm(out.clone(), weights[0], 1e-5, out),
    "rms_norm added": lambda k, x, weights, out: k.rms_norm(out.flip(1), weights[0], 1e-5, out, accumulate=True),
    "one head normed": lambda k, x, weights, out: k.qk_norm(x, weights[:1], 1e-5),
    "two heads normed": lambda k, x, weights, out: k.qk_norm(x, weights, 1e-5),
    "silu": lambda k, x, weights, out: k.glu(x, out),
    "gelu": lambda k, x, weights, out: k.glu(x, out, gelu=True),
}


def assert_pointwise_is_right(kernels, reference, name, rows, width):
    x, weights = (torch.randn(rows, 2 * width) * 5).to(kernels.device), torch.randn(2, width).to(kernels.device)
    x[0] *= 100  # past the range of exp

    def apply(kernels, x):
        x, out = x.clone(), x[:, :width].clone()
        POINTWISE[name](kernels, x, weights, out)
        return torch.cat([x, out], 1)

    assert_close(apply(kernels, x), apply(reference, x), atol=2e-5, rtol=1e-5)
    assert torch.equal(apply(kernels, x), torch.cat([apply(kernels, row[None]) for row in x]))


def assert_experts_are_right(kernels, reference, dtype, bits, rows, total, taken, normalize):
    """Through two matrices, as a layer goes: the first takes a row for all its experts, and the second one for each."""
    device, widths = kernels.device, (40, 130, 33)
    x, logits = torch.randn(rows, widths[0]).to(device), torch.randn(rows, total).to(device)
    weights = [
        F.pad(torch.randn(total, outputs, inputs) / inputs**0.5, (0, 0, 0, -outputs % EXPERT_ALIGN)).flatten(0, 1)
        for inputs, outputs in (widths[:2], widths[1:])
    ]
    packed = {each: [each.pack(part.to(dtype), bits=bits) for part in weights] for each in (kernels, reference)}

    def apply(kernels, x, logits):
        new = lambda *shape: torch.ones(shape, device=device)  # noqa: E731
        chosen, shares, out = new(len(x), taken).int(), new(len(x), taken), new(len(x), widths[2])
        inner, outer = (new(len(x) * taken, width) for width in widths[1:])
        kernels.topk_softmax(logits, normalize, chosen, shares)
        kernels.moe_matmul(x, packed[kernels][0], chosen, inner)
        kernels.moe_matmul(inner, packed[kernels][1], chosen, outer)
        kernels.moe_sum(outer, shares, out)
        return torch.cat([chosen, shares, out], 1)

    whole = apply(kernels, x, logits)
    assert_close(
        whole, apply(reference, x, logits), atol=0.05 if bits else 1e-4 if dtype.itemsize == 4 else 0.02, rtol=0
    )
    for part in (slice(0, 1), slice(-1, None), slice(0, rows // 3 + 1)):
        assert torch.equal(apply(kernels, x[part], logits[part]), whole[part])


def assert_routes_ties_and_nan(kernels):
    logits = torch.tensor([[1.0, 2, 2, 0, 2], [torch.nan] * 5, [-torch.inf] * 4 + [0]], device=kernels.device)
    chosen, shares = torch.zeros_like(logits[:, :3], dtype=torch.int32), torch.zeros_like(logits[:, :3])
    kernels.topk_softmax(logits, True, chosen, shares)
    assert chosen.tolist() == [[1, 2, 4], [0, 1, 2], [4, 0, 1]]
    assert shares[1].isnan().all()
