"""The device that the stages run on, and the sizes of their model and workload."""

from dataclasses import dataclass

import torch

from freetoken.kernels.cuda.backend import CudaKernels

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_CARD else "cpu")
DTYPE = torch.bfloat16 if ON_CARD else torch.float16  # the interpreter's bfloat16 tl.dot is wrong
KERNELS = CudaKernels(DEVICE)


@dataclass(frozen=True)
class Size:
    # The model.
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int  # the MLP's intermediate size
    vocab: int

    # The workload.
    prompt: int  # input tokens before decode is timed
    reply: int  # output tokens
    prefill: int  # tokens in the prefill step that is timed
    rows: tuple[int, ...]  # the batch sizes, in tokens, at which a step is timed
    rounds: int  # repetitions of each timing

    @property
    def hidden(self) -> int:
        return self.heads * self.head_dim


SIZES = {
    "full": Size(  # the shape of Llama 3 8B
        layers=32,
        heads=32,
        kv_heads=8,
        head_dim=128,
        inner=14336,
        vocab=128256,
        prompt=128,
        reply=64,
        prefill=1024,
        rows=(1, 2, 4, 8, 16, 32, 64, 128, 256),
        rounds=15,
    ),
    "tiny": Size(
        layers=1,
        heads=2,
        kv_heads=1,
        head_dim=16,
        inner=64,
        vocab=300,
        prompt=3,
        reply=6,
        prefill=8,
        rows=(1, 8),
        rounds=1,
    ),
}
