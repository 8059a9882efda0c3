"""`python -m tests.support.compile 80`: compile what the back end would launch on such a card, and list it as JSON."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from freetoken.kernels.cuda import attention, matmul
from freetoken.kernels.cuda.backend import CudaKernels
from freetoken.kernels.interface import ForwardBatch, RowToSample


def launch_model_kernels(kernels, dtype):
    for bits in (None, 8, 4):
        matrix = kernels.pack(torch.zeros(128, 1024, dtype=dtype), bits=bits)
        kernels.embed(torch.zeros(1, dtype=torch.int32), matrix, torch.zeros(1, 1024))
        for tile in matmul.TILES:
            kernels.matmul(torch.zeros(tile.rows, 1024), matrix, torch.zeros(tile.rows, 128), accumulate=True)
        for rows in (1, matmul.TILES[-1].rows) if dtype == torch.bfloat16 else (1,):
            chosen = torch.zeros(rows, 1, dtype=torch.int32)
            kernels.moe_matmul(torch.zeros(rows, 1024), matrix, chosen, torch.zeros(rows, 128))
    kernels.topk_softmax(torch.zeros(1, 128), True, torch.zeros(1, 8, dtype=torch.int32), torch.zeros(1, 8))
    kernels.moe_sum(torch.zeros(8, 2048), torch.zeros(1, 8), torch.zeros(1, 2048))
    kernels.affine(torch.zeros(1, 2048), 1.0, torch.zeros(2048))
    kernels.qk_norm(torch.zeros(1, 512), torch.zeros(3, 128), 1e-5)
    kernels.rms_norm(torch.zeros(1, 640), torch.zeros(640), 1e-5, torch.zeros(1, 640), accumulate=True)
    kernels.rms_norm(torch.zeros(1, 4096), torch.zeros(4096), 1e-5, torch.zeros(1, 4096, dtype=dtype))
    for gelu in (False, True):
        kernels.glu(torch.zeros(1, 2048), torch.zeros(1, 1024, dtype=dtype), gelu)
    for group, head_dim in [(3, 64), (4, 128), (2, 256)]:
        for rows in (1, attention.SPREAD_ROWS + 1):
            index, qkv = torch.zeros(rows, dtype=torch.int32), torch.zeros(rows, 2 * (group + 2) * head_dim)
            batch, cache = (
                ForwardBatch(index, index, index, index[None, :1].repeat(1, 64)),
                kernels.new_kv_layer(1, 2, head_dim, dtype),
            )
            kernels.rope_and_cache(qkv, torch.zeros(1, head_dim), batch, cache)
            kernels.attention(qkv, batch, cache, 1.0, torch.zeros(rows, 2 * group * head_dim, dtype=dtype))


def launch_sampling_kernels(kernels):
    logits = torch.zeros(49152)
    kernels.truncate(logits, 5, 0.9, 0.1)
    kernels.tournament(logits, torch.zeros(2, len(logits), dtype=torch.uint8))
    kernels.sample([RowToSample(logits)])


def main(architecture):
    target, run, compiled = GPUTarget("cuda", architecture, 32), JITFunction.run, {}
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)

    def compile_only(function, *args, **options):
        kernel = run(function, *args, **options | {"warmup": True})
        ptx = kernel.asm["ptx"]
        compiled[kernel.hash] = {
            "name": kernel.name,
            "shared_bytes": kernel.metadata.shared,
            "binary_bytes": len(kernel.asm["cubin"]),
            "bfloat16_tensor_cores": any("mma" in line and ".bf16.bf16" in line for line in ptx.splitlines()),
        }

    JITFunction.run = compile_only
    torch.empty = torch.zeros  # nothing will write the results that are read back
    kernels = CudaKernels(torch.device("cpu"))
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        launch_model_kernels(kernels, dtype)
    launch_sampling_kernels(kernels)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]))
