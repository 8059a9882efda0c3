"""Choosing a matmul's tile. No tile changes the bits of a result: `mainloop.py` says why."""

import math
from functools import cache
from typing import NamedTuple

import torch

from freetoken.kernels.cuda.gpu import Gpu
from freetoken.kernels.cuda.layout import Layout
from freetoken.kernels.cuda.matrix import Matrix


class TileConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    # The tile is passed over for a smaller one if it would leave more of the GPU idle than this allows.
    min_programs_per_sm: float = 2 / 3


# From the largest tile to the smallest. Those marked "measured" were tuned on an H100, with prototypes of these kernels
# and the shapes of an 8B Llama. The others, and `min_programs_per_sm`, were not tuned.
_UNQUANTIZED_TILE_CONFIGS = (
    TileConfig(128, 256, 64, num_warps=8, num_stages=4),  # measured
    TileConfig(128, 128, 64, num_warps=8, num_stages=4),
    TileConfig(128, 64, 64, num_warps=4, num_stages=4),
    TileConfig(64, 64, 128, num_warps=4, num_stages=4),
    TileConfig(32, 64, 128, num_warps=4, num_stages=5),
    TileConfig(16, 64, 128, num_warps=4, num_stages=5, min_programs_per_sm=1 / 3),  # measured
    TileConfig(16, 32, 256, num_warps=4, num_stages=4),
)
_QUANTIZED_TILE_CONFIGS = (
    TileConfig(128, 128, 128, num_warps=8, num_stages=3),
    TileConfig(64, 64, 128, num_warps=4, num_stages=3),
    TileConfig(32, 64, 128, num_warps=4, num_stages=4),
    TileConfig(16, 64, 128, num_warps=2, num_stages=4),
    TileConfig(8, 64, 128, num_warps=2, num_stages=4),  # measured, with INT4
)

# float32 runs without tensor cores, and larger tiles would not fit in the registers.
_MAX_FLOAT32_BLOCK_M = 32
_MIN_NUM_STAGES = 3  # a tile is dropped if fewer stages than this, or than it asks for, fit in shared memory


def tile_configs(matrix: Matrix, gpu: Gpu) -> tuple[TileConfig, ...]:
    """The tiles that can multiply by this matrix on this GPU, from the largest to the smallest."""
    return _tile_configs(matrix.layout, matrix.dtype, gpu.shared_memory_bytes)


@cache
def _tile_configs(layout: Layout | None, dtype: torch.dtype, shared_memory_bytes: int) -> tuple[TileConfig, ...]:
    configs = []
    for config in _QUANTIZED_TILE_CONFIGS if layout else _UNQUANTIZED_TILE_CONFIGS:
        if dtype == torch.float32 and config.block_m > _MAX_FLOAT32_BLOCK_M:
            continue
        # A quantized layout fixes the depth. Otherwise the table's is for 16 bits, and float32 takes the same bytes.
        depth = layout.block_k if layout else config.block_k * 2 // dtype.itemsize
        x_bytes = config.block_m * depth * dtype.itemsize
        weight_bytes = config.block_n * (layout.k_block_bytes if layout else depth * dtype.itemsize)
        num_stages = min(config.num_stages, shared_memory_bytes // (x_bytes + weight_bytes))
        if num_stages >= min(config.num_stages, _MIN_NUM_STAGES):
            configs.append(config._replace(block_k=depth, num_stages=num_stages))
    return tuple(configs)


def tiles_for_rows(configs: tuple[TileConfig, ...], num_rows: int) -> list[TileConfig]:
    """Leave out the tiles that are taller than the shortest one that holds all the rows."""
    heights = [config.block_m for config in configs]
    max_block_m = min((height for height in heights if height >= num_rows), default=max(heights))
    return [config for config in configs if config.block_m <= max_block_m]


def select_tile_config(num_rows: int, num_partials: int, matrix: Matrix, gpu: Gpu) -> TileConfig:
    """The largest tile that fills the GPU, or else the smallest. Each tile is computed by `num_partials` programs."""
    configs = tiles_for_rows(tile_configs(matrix, gpu), num_rows)
    for config in configs:
        num_tiles = math.ceil(num_rows / config.block_m) * math.ceil(matrix.num_outputs / config.block_n)
        if num_tiles * num_partials >= config.min_programs_per_sm * gpu.num_sms:
            return config
    return configs[-1]
