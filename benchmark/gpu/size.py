"""The device that the stages run on, and the sizes of their model and workload."""

from dataclasses import dataclass

import torch

from freetoken.kernels.cuda.backend import CudaKernels

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float16  # the interpreter's bfloat16 tl.dot is wrong
KERNELS = CudaKernels(DEVICE)


@dataclass(frozen=True)
class BenchmarkSize:
    # The model.
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int  # the MLP's intermediate size
    vocab_size: int

    # The workload.
    input_len: int  # input tokens before decode is timed
    output_len: int  # output tokens
    prefill_len: int  # tokens in the prefill step that is timed
    batch_sizes: tuple[int, ...]  # the batch sizes, in tokens, at which a step is timed
    num_repeats: int  # repetitions of each timing

    @property
    def hidden_size(self) -> int:
        return self.num_heads * self.head_dim


SIZES = {
    "full": BenchmarkSize(  # the shape of Llama 3 8B
        num_layers=32,
        num_heads=32,
        num_kv_heads=8,
        head_dim=128,
        intermediate_size=14336,
        vocab_size=128256,
        input_len=128,
        output_len=64,
        prefill_len=1024,
        batch_sizes=(1, 2, 4, 8, 16, 32, 64, 128, 256),
        num_repeats=15,
    ),
    "tiny": BenchmarkSize(
        num_layers=1,
        num_heads=2,
        num_kv_heads=1,
        head_dim=16,
        intermediate_size=64,
        vocab_size=300,
        input_len=3,
        output_len=6,
        prefill_len=8,
        batch_sizes=(1, 8),
        num_repeats=1,
    ),
}
