"""The device that the stages run on, and the sizes of their model and workload."""

from dataclasses import asdict, dataclass

import torch

from benchmark.synthetic import SHAPES, LlamaShape
from freetoken.kernels.cuda.backend import CudaKernels

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float16  # the interpreter's bfloat16 tl.dot is wrong
KERNELS = CudaKernels(DEVICE)


@dataclass(frozen=True)
class BenchmarkSize(LlamaShape):
    """A model's shape, and the workload to run on it."""

    input_len: int  # input tokens before decode is timed

    # In one process.
    output_len: int  # output tokens
    prefill_len: int  # tokens in the prefill step that is timed
    batch_sizes: tuple[int, ...]  # the batch sizes, in tokens, at which a step is timed
    num_repeats: int  # repetitions of each timing

    # Over HTTP.
    stream_counts: tuple[int, int, int]  # few, many and the most concurrent streams
    stream_output_len: int  # output tokens of each stream
    long_input_len: int
    num_rounds: int  # repetitions of each short case


SIZES = {
    "full": BenchmarkSize(
        **asdict(SHAPES["8B"]),
        input_len=128,
        output_len=64,
        prefill_len=1024,
        batch_sizes=(1, 2, 4, 8, 16, 32, 64, 128, 256),
        num_repeats=15,
        stream_counts=(8, 32, 256),
        stream_output_len=256,
        long_input_len=32000,
        num_rounds=3,
    ),
    "tiny": BenchmarkSize(  # even smaller than the synthetic "tiny", for the sake of Triton's interpreter
        num_layers=1,
        num_heads=2,
        num_kv_heads=1,
        head_dim=16,
        intermediate_size=64,
        vocab_size=300,
        max_model_len=8192,
        input_len=3,
        output_len=6,
        prefill_len=8,
        batch_sizes=(1, 8),
        num_repeats=1,
        stream_counts=(2, 3, 4),
        stream_output_len=8,
        long_input_len=64,
        num_rounds=1,
    ),
}
