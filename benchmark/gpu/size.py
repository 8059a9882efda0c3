"""What is measured, and where."""

from dataclasses import dataclass

import torch

from freetoken.kernels.cuda.backend import CudaKernels

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_CARD else "cpu")
DTYPE = torch.bfloat16 if ON_CARD else torch.float16  # the interpreter's bfloat16 dot is wrong
KERNELS = CudaKernels(DEVICE)


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int
    vocab: int
    prompt: int  # tokens before decoding
    reply: int
    prefill: int  # tokens in one step
    rows: tuple[int, ...]
    rounds: int

    @property
    def hidden(self) -> int:
        return self.heads * self.head_dim


SIZES = {
    "full": Size(32, 32, 8, 128, 14336, 128256, 128, 64, 1024, (1, 2, 4, 8, 16, 32, 64, 128, 256), 15),
    "tiny": Size(1, 2, 1, 16, 64, 300, 3, 6, 8, (1, 8), 1),
}
