"""The cost of a model step by its number of rows, and decoding against the rate at which memory can be read."""

import argparse
import contextlib
import ctypes
import mmap
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from rich.progress import track

from benchmark.common import ratios, report
from freetoken.engine.model_runner import ModelRunner
from freetoken.kernels.cpu import CpuKernels
from freetoken.kv_cache.sequence import StateSpan, TokenSpan, pages_for
from freetoken.models.loading import ModelSource
from freetoken.runtime.host import default_num_threads
from freetoken.runtime.hub import find_model
from freetoken.settings import DEFAULT_MODEL

ROWS = (1, 2, 4, 8, 16)


def memory_readers(size: int, threads: int) -> list[Callable[[], object]]:
    """Each reads `size` bytes on huge pages once, in a way of its own, compiled for this machine."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(__file__).with_name("read_rate.cpp")
        built = f"{scratch}/read_rate.so"
        flags = ["-std=c++17", "-O3", "-march=native", "-pthread", "-shared", "-fPIC"]
        subprocess.run([os.getenv("CXX", "c++"), *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = (ctypes.c_char * size).from_buffer(memory)
    ctypes.memset(buffer, 1, size)
    return [partial(library.read_all, way, threads, buffer, ctypes.c_size_t(size)) for way in range(library.ways())]


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--isa", help="avx512_bf16, avx512, avx2 or portable; by default the fastest")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--context", type=int, default=128, help="tokens before the step")
    parser.add_argument("--rounds", type=int, default=41)
    args = parser.parse_args()

    torch.set_num_threads(1)
    threads = default_num_threads()
    length = args.context + max(ROWS)
    kernels = CpuKernels(threads, args.isa)
    source = ModelSource(find_model(args.model), "auto", args.quantization)
    decoder = source.load(kernels, length)
    pages = list(range(pages_for(length)))
    runner = ModelRunner(decoder, decoder.new_kv_cache(len(pages)), length)
    runner.forward([TokenSpan(list(range(length)), 0, pages, 1)])
    weight_bytes = int(source.config.num_active_params * source.footprint.bytes_per_active_weight)

    readers = memory_readers(weight_bytes, threads)
    samples = defaultdict(list)
    read_ms = defaultdict(list)
    for _ in track(range(args.rounds), "Timing", auto_refresh=False):
        time.sleep(0.005)  # our threads spin for a moment after a step
        for way, reader in enumerate(readers):
            read_ms[way].append(milliseconds(reader))
        for rows in ROWS:
            step = partial(
                runner.forward, [TokenSpan(list(range(rows)), args.context, pages, rows, state=StateSpan(0, 0))]
            )
            samples[f"{rows}-row step, ms"].append(milliseconds(step))

    samples["memory read rate, GB/s"] = [weight_bytes / ms / 1e6 for ms in min(read_ms.values(), key=median)]
    one_row_ms = samples["1-row step, ms"]
    weight_read_rates = [weight_bytes / ms / 1e6 for ms in one_row_ms]
    samples["1 row reads weights at, GB/s"] = weight_read_rates
    samples["  as a share of the read rate"] = ratios(weight_read_rates, samples["memory read rate, GB/s"])
    for rows in ROWS[1:]:
        samples[f"cost of {rows} rows against 1"] = ratios(samples[f"{rows}-row step, ms"], one_row_ms)
    print(f"{args.model}, {source.footprint.formats[0]}, {kernels.name}, {threads} threads")
    report(samples)


if __name__ == "__main__":
    main()
