"""Compile the kernels for a GPU architecture without a GPU, and print one JSON record for each variant.

    TRITON_INTERPRET=0 python -m tests.support.compile 80 101376

The second argument is the GPU's shared memory for one program, in bytes.

It calls the back end on CPU tensors, with every launch replaced by a compilation. So the variants have the signatures,
constants and specializations that real launches would have.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from freetoken.kernels import cuda
from freetoken.kernels.cuda import attention, matmul
from freetoken.kernels.cuda.backend import CudaKernels
from freetoken.kernels.cuda.gpu import Gpu
from freetoken.kernels.cuda.tiles import tile_configs
from freetoken.kernels.interface import (
    CONV_SIZE,
    GELU,
    NO_WINDOW,
    SIGMOID,
    Activation,
    DeltaNetShape,
    DeltaNetWeights,
    ForwardBatch,
    RecurrentCache,
)
from freetoken.kernels.samples import random_matrix
from freetoken.kernels.step import DeviceWatermark, RequestTable, SamplingRow
from freetoken.kernels.weight_formats import INT4, Q5_0, Q5_K, Q8_0
from tests.support.weights import FORMATS

WARP_SIZE = 32


def kernels_in_source(*patterns):
    """The `@triton.jit` functions that are launched with a grid. The others are helpers that kernels call."""
    folder = Path(cuda.__file__).parent
    source = "".join(path.read_text() for pattern in patterns for path in folder.glob(pattern))
    jit_functions = re.findall(r"@triton\.jit.*?\ndef (\w+)", source, re.DOTALL)
    return {name for name in jit_functions if f" {name}[" in source}


def launch_tile(kernels, matrix, config):
    with mock.patch.object(matmul, "select_tile_config", return_value=config):
        kernels.matmul(torch.zeros(1, matrix.num_inputs), matrix, torch.zeros(1, matrix.num_outputs), accumulate=True)


def launch_matmul_kernels(kernels, dtype):
    n = 128
    k = 1024
    for weight_format in (None, INT4):
        matrix = kernels.pack(random_matrix(weight_format, n, k, dtype))
        x = torch.zeros(1, k, dtype=dtype)
        kernels.embed(torch.zeros(1, dtype=torch.int32), matrix, torch.zeros(1, k))
        kernels.moe_matmul(x, matrix, torch.zeros(1, 1, dtype=torch.int32), torch.zeros(1, n))
        configs = tile_configs(matrix, kernels.gpu)
        # Compiling is slow, and float16 has the tiles of bfloat16, so it tries only the largest and the smallest.
        for config in (configs[0], configs[-1]) if dtype == torch.float16 else configs:
            launch_tile(kernels, matrix, config)
        if dtype == torch.bfloat16:
            num_rows = configs[0].block_m
            topk_ids = torch.zeros(num_rows, 1, dtype=torch.int32)
            kernels.moe_matmul(torch.zeros(num_rows, k), matrix, topk_ids, torch.zeros(num_rows, n))
            kernels.refine_top_logits(x, matrix, 12, torch.zeros(1, 49152))

    with mock.patch.object(kernels, "gpu", kernels.gpu._replace(use_assembly=False)):
        kernels.matmul(x, kernels.pack(random_matrix(INT4, n, k, dtype)), torch.zeros(1, n))


def launch_every_format(kernels):
    """Each format's decode tile, in the dtype of its usual checkpoints. The other kernels take only a few formats."""
    for weight_format in FORMATS.values():
        dtype = torch.float16 if weight_format.scale_dtype == torch.float16 else torch.bfloat16
        matrix = kernels.pack(random_matrix(weight_format, 128, 1024, dtype))
        launch_tile(kernels, matrix, tile_configs(matrix, kernels.gpu)[-1])

    # The most registers, the most shared memory, and the shorter K block.
    for weight_format, num_inputs in [(Q5_K, 1024), (Q8_0, 1024), (Q5_0, 960)]:
        matrix = kernels.pack(random_matrix(weight_format, 128, num_inputs, torch.float16))
        configs = tile_configs(matrix, kernels.gpu)
        launch_tile(kernels, matrix, configs[0])
        launch_tile(kernels, matrix, configs[-1])

    token_ids = torch.zeros(1, dtype=torch.int32)
    x = torch.zeros(1, 256)
    for name in ("Q5_K", "IQ4_XS", "MXFP4", "NVFP4 with a divisor", "AWQ"):
        input_orders = torch.zeros(2, 256, dtype=torch.int32)
        matrix = kernels.pack(random_matrix(FORMATS[name], 256, 256, torch.bfloat16), input_orders=input_orders)
        kernels.embed(token_ids, matrix, x)
        if name == "MXFP4":
            kernels.moe_matmul(x, matrix, token_ids[None], torch.zeros(1, 128))
            kernels.refine_top_logits(x, matrix, 12, torch.zeros(1, 49152))


def launch_per_row_kernels(kernels, dtype):
    kernels.topk_softmax(torch.zeros(1, 128), True, torch.zeros(1, 8, dtype=torch.int32), torch.zeros(1, 8))
    kernels.moe_sum(torch.zeros(8, 2048), torch.zeros(1, 8), torch.zeros(1, 2048))
    kernels.affine(torch.zeros(1, 2048), 1.0, torch.zeros(2048))
    kernels.qk_norm(torch.zeros(1, 512), torch.zeros(3, 128), 1e-5)
    kernels.rms_norm(torch.zeros(1, 640), torch.zeros(640), 1e-5, torch.zeros(1, 640), accumulate=True)
    kernels.rms_norm(torch.zeros(1, 256), torch.zeros(256), 1e-5, torch.zeros(1, 256), accumulate=True)
    kernels.rms_norm(torch.zeros(1, 4096), torch.zeros(4096), 1e-5, torch.zeros(1, 4096, dtype=dtype))
    for activation in (GELU, SIGMOID, Activation(1.7, limit=7.0, up_offset=1.0)):
        kernels.glu(torch.zeros(1, 1024), torch.zeros(1, 1024), torch.zeros(1, 1024, dtype=dtype), activation)
    index = torch.zeros(1, dtype=torch.int32)
    kernels.moe_sum(torch.zeros(8, 2048), torch.zeros(1, 8), torch.zeros(1, 2048), accumulate=False)
    kernels.indexed_affine(torch.zeros(1, 2048), index, torch.zeros(1), None)
    kernels.indexed_affine(torch.zeros(1, 2048), index, None, torch.zeros(1, 2048))
    kernels.softcap(torch.zeros(1, 2048), 30.0)
    kernels.rope(torch.zeros(1, 2048), torch.zeros(1, 256), index)


def launch_delta_net_kernels(kernels):
    """With Qwen3.5's shape, for batches of 1, 16 and 3 rows whose positions are aligned or not."""
    shape = DeltaNetShape(16, 32, 128, 128)
    weights = DeltaNetWeights(torch.zeros(CONV_SIZE, shape.conv_width), torch.zeros(32), torch.zeros(32))
    cache = RecurrentCache.allocate(1, shape, kernels.device)
    state_table = torch.zeros(1, 4, dtype=torch.int32)
    for num_rows, misalignment in [(1, 0), (16, 1), (3, 3)]:
        indices = torch.zeros(misalignment + num_rows, dtype=torch.int32)[misalignment:]
        batch = ForwardBatch(indices, indices, indices, indices[None])
        inputs = torch.zeros(num_rows, shape.input_width)
        kernels.gated_delta_rule(inputs, weights, batch, state_table, cache, torch.zeros(num_rows, 4096))


def launch_attention_kernels(kernels, dtype):
    num_kv_heads = 2
    page_table = torch.zeros(1, 64, dtype=torch.int32)
    parallel = attention.MAX_ROWS_FOR_PARALLEL_SPLITS  # both of these batches launch both tiles
    looped = parallel + 1
    cases = {
        torch.bfloat16: [
            (8, 128, parallel, NO_WINDOW),
            (8, 128, looped, NO_WINDOW),
            (6, 64, looped, 512),
            (4, 256, parallel, 512),
            (16, 512, parallel, NO_WINDOW),
            (16, 512, looped, NO_WINDOW),
        ],
        torch.float16: [(8, 128, looped, 512)],
        torch.float32: [
            (6, 64, parallel, 512),
            (8, 128, parallel, NO_WINDOW),
            (4, 256, looped, NO_WINDOW),
            (16, 512, parallel, NO_WINDOW),
        ],
    }
    int8_cases = [(torch.int8, 8, 128, parallel, NO_WINDOW)] if dtype == torch.bfloat16 else []
    for kv_dtype, num_heads, head_dim, num_rows, window in [(dtype, *case) for case in cases[dtype]] + int8_cases:
        cache = kernels.new_kv_layer(1, num_kv_heads, head_dim, kv_dtype)
        zeros = torch.zeros(num_rows, dtype=torch.int32)
        batch = ForwardBatch(zeros, zeros, zeros, page_table)
        qkv = torch.zeros(num_rows, (num_heads + 2 * num_kv_heads) * head_dim)
        out = torch.zeros(num_rows, num_heads * head_dim, dtype=dtype)
        kernels.rope_and_cache(qkv, torch.zeros(1, head_dim), batch, cache)
        kernels.attention(qkv, batch, cache, 1.0, out, window, torch.zeros(num_heads) if head_dim == 64 else None)


def launch_draft_head_kernels(kernels):
    """The hidden states' kernels get integers that are 1, a multiple of 16 or neither, and unaligned indices."""
    hidden, page_states = torch.zeros(16, 2048), torch.zeros(1, 2048)
    for size, misalignment in [(16, 0), (1, 1), (3, 3)]:
        indices = torch.zeros(misalignment + size, dtype=torch.int32)[misalignment:]
        batch = ForwardBatch(indices, indices, indices, indices[None])
        kernels.cache_hidden_states(hidden[:size], batch, indices, page_states)
        kernels.previous_hidden_states(hidden[:size], batch, page_states, hidden[:size].clone())
    kernels.copy(hidden[:, :1024], hidden.bfloat16()[:, 1024:])

    zeros = torch.zeros(16, dtype=torch.int32)
    batch = ForwardBatch(zeros, zeros, zeros, zeros[None])
    caches = [kernels.new_kv_layer(1, 4, 128, dtype) for dtype in (torch.bfloat16, torch.int8)]
    for cache in caches:
        kernels.rope_and_cache(torch.zeros(16, 2 * 4 * 128), torch.zeros(1, 128), batch, cache)
    kernels.attention(hidden, batch, caches[0], 1.0, hidden.bfloat16(), skips_first_key=True)
    kernels.attention(hidden, batch, caches[0], 1.0, hidden.bfloat16(), window=2048, window_ends=zeros)
    # The routing of a clustered LM head.
    kernels.topk_softmax(hidden, False, torch.zeros(16, 32, dtype=torch.int32), torch.zeros(16, 32))


def launch_step_kernels(kernels):
    """With integers that are 1, a multiple of 16 or neither, and addresses that are aligned or not."""
    for size, vocab_size, misalignment in [(16, 49152, 0), (1, 49157, 1), (3, 49153, 3)]:
        table = RequestTable.allocate(size, size, vocab_size, kernels.device)
        rows = torch.zeros(size, len(SamplingRow._fields), dtype=torch.int32)
        logits = torch.zeros(misalignment + size * vocab_size)[misalignment:].view(size, vocab_size)
        token_ids = torch.zeros(size, dtype=torch.int32)
        inputs = torch.zeros(misalignment + size, dtype=torch.int32)[misalignment:]
        g_table = torch.zeros(size, dtype=torch.uint8)
        watermark = DeviceWatermark(torch.zeros(size, dtype=torch.int64), g_table, size, size, size)

        kernels.resolve_inputs(table, inputs, inputs, inputs, size)
        kernels.process_logits(table, rows, logits, torch.zeros(size, size, dtype=torch.uint8))
        kernels.apply_watermark(table, rows, logits, watermark)
        kernels.sample_rows(table, rows, logits, is_truncated=size == 1)
        kernels.store_drafts(table, rows, token_ids)
        kernels.accept(table, rows, token_ids, torch.zeros(size + 1, dtype=torch.int32))
        kernels.logprobs(logits, torch.zeros(size, 2, dtype=torch.int32), token_ids, num_top=size)


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def describe(kernel, options):
    ptx_lines = kernel.asm["ptx"].splitlines()
    ttgir = kernel.asm["ttgir"]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "binary_bytes": len(kernel.asm["cubin"]),
        "spilled_bytes": spilled_bytes(kernel),
        "tensor_cores": any("mma" in line and "sync.aligned" in line for line in ptx_lines),
        "bfloat16_tensor_cores": any("mma" in line and ".bf16.bf16" in line for line in ptx_lines),
        "constants": {name: value for name, value in options.items() if name.isupper()},
        "unpacking_fmas": sorted(set(re.findall(r"fma\.rn\.(\w+) \S+, pair, factor, addend", kernel.asm["ptx"]))),
        # Weights, scales, keys and values that are loaded straight to registers, and not ahead of their use. A single
        # row is the table of a high plane's shifts, which is loaded once.
        "blocking_loads": re.findall(
            r"tt\.load .* : tensor<(?!1x\d)([\dx]+x!tt.ptr<(?:b?f16|i16|i8)|\d+x1x!tt.ptr<i32)>", ttgir
        ),
        # Values that are computed in one register layout, and pass through shared memory into the tensor cores'.
        "staged_operands": re.findall(r"ttg\.local_alloc %\S+ : \(tensor<(?!1x)(\w+)", ttgir),
        # How many neighbouring inputs a thread holds. Another number would permute them between MMA instructions.
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", ttgir))),
    }


def main(architecture, shared_memory_bytes):
    fake_driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, WARP_SIZE),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(fake_driver)

    variants = {}
    original_run = JITFunction.run

    def compile_without_launching(function, *args, **options):
        options["warmup"] = True
        kernel = original_run(function, *args, **options)
        variants[kernel.hash] = describe(kernel, options)

    JITFunction.run = compile_without_launching

    kernels = CudaKernels(torch.device("cpu"))
    kernels.gpu = Gpu(num_sms=132, shared_memory_bytes=shared_memory_bytes, use_assembly=True)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        launch_matmul_kernels(kernels, dtype)
        launch_per_row_kernels(kernels, dtype)
        launch_attention_kernels(kernels, dtype)
    launch_every_format(kernels)
    launch_delta_net_kernels(kernels)
    launch_draft_head_kernels(kernels)
    launch_step_kernels(kernels)
    print(json.dumps(list(variants.values()), default=lambda each: asdict(each) if is_dataclass(each) else str(each)))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
