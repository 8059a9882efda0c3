"""The time of a matmul in each weight format, for one row and for a prefill."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmark.gpu.size import DEVICE, DTYPE, HAS_GPU, KERNELS, BenchmarkSize
from benchmark.gpu.steps import median_seconds
from freetoken.kernels import weight_formats
from freetoken.kernels.samples import random_matrix
from freetoken.kernels.weight_formats import MAX_BLOCK_SIZE, WeightFormat

FORMATS = (
    None,
    *(each for each in vars(weight_formats).values() if isinstance(each, WeightFormat)),
    weight_formats.nvfp4(scale_divides=True),
    weight_formats.fp8(128, torch.float32),
    weight_formats.integers("AWQ", 4, 128, torch.float16, has_zero_points=True),
)
_NUM_COPIES = 8 if HAS_GPU else 1  # of the matrix, multiplied in turn, so that none is still in the GPU's cache
_NUM_RANDOM_OUTPUTS = 128  # which are repeated, since drawing a whole matrix would take longer than timing it


def time_formats(folder: Path, size: BenchmarkSize) -> Iterator[dict[str, Any]]:
    figures = {}
    for weight_format in FORMATS:
        figures[str(weight_format or "plain")] = _time_format(weight_format, size)
        yield figures


def _time_format(weight_format: WeightFormat | None, size: BenchmarkSize) -> dict[str, Any]:
    """For the shape of an MLP's gate, in the dtype that the format's checkpoints usually have."""
    num_outputs = size.intermediate_size
    num_inputs = max(size.hidden_size, MAX_BLOCK_SIZE)
    dtype = torch.float16 if weight_format and weight_format.scale_dtype == torch.float16 else DTYPE
    weights = random_matrix(weight_format, _NUM_RANDOM_OUTPUTS, num_inputs, dtype)
    weights = weights[torch.arange(num_outputs) % _NUM_RANDOM_OUTPUTS]
    matrices = [KERNELS.pack(weights) for _ in range(_NUM_COPIES)]

    def seconds(num_rows: int) -> float:
        x = torch.randn(num_rows, num_inputs, dtype=dtype, device=DEVICE)
        out = torch.empty(num_rows, num_outputs, device=DEVICE)

        def step() -> None:
            for matrix in matrices:
                KERNELS.matmul(x, matrix, out)

        return median_seconds(KERNELS.capture(step), size.num_repeats) / _NUM_COPIES

    by_rows = {num_rows: seconds(num_rows) for num_rows in (1, size.prefill_len)}
    return {
        "us_by_rows": {num_rows: each * 1e6 for num_rows, each in by_rows.items()},
        "one_row_gb_s": num_outputs * num_inputs * weights.bits_per_weight / 8 / by_rows[1] / 1e9,
    }
