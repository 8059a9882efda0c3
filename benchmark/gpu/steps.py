"""Our steps against the GPU's copy rate and cuBLAS, and transformers as the baseline."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F

from benchmark.common import seconds_per_token
from benchmark.gpu.size import DEVICE, DTYPE, HAS_GPU, KERNELS, BenchmarkSize
from freetoken.engine.async_executor import AsyncExecutor
from freetoken.engine.core import EngineCore
from freetoken.engine.model_runner import AsyncModelRunner
from freetoken.kernels.step import RequestTable
from freetoken.kv_cache.sequence import TokenSpan, pages_for
from freetoken.message import GenerateMsg, SamplingParams
from freetoken.models.loading import ModelSource
from freetoken.models.recipes import RECIPES, RecipeName
from freetoken.sampling.device_sampler import DeviceSampler
from freetoken.scheduler.config import SchedulerConfig
from freetoken.scheduler.scheduler import Scheduler

_MIN_RUNNER_ROWS = 4  # fewer would leave a runner's inputs unaligned, and so time other kernel variants than a server's


def median_seconds(action: Callable[[], object], rounds: int) -> float:
    """The median, until the GPU is done, after a round that warms it up."""
    times = []
    for _ in range(rounds + HAS_GPU):
        start = time.perf_counter()
        action()
        if HAS_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[-rounds:])


def time_steps(folder: Path, size: BenchmarkSize) -> dict[str, Any]:
    context = size.input_len + size.output_len + size.prefill_len
    pages = list(range(pages_for(context)))
    weight_bytes = ModelSource(folder).config.num_active_params * DTYPE.itemsize
    copy_rate = _copy_rate(min(weight_bytes, 2 << 30), size.num_repeats)
    table = RequestTable.allocate(1, context, size.vocab_size, DEVICE)

    def time_step(runner: AsyncModelRunner, start: int, num_rows: int, num_logits: int) -> float:
        """On an idle GPU, so it includes the host's time to queue the pass, which the engine would overlap."""
        span = TokenSpan(list(range(num_rows)), start, pages, num_logits)
        return median_seconds(partial(runner.launch, [], [span]), size.num_repeats)

    def load_runner(recipe: RecipeName | None, max_rows: int) -> AsyncModelRunner:
        decoder = ModelSource(folder, recipe=recipe).load(KERNELS, context)
        return AsyncModelRunner(decoder, decoder.new_kv_cache(len(pages)), max_rows, 1, KERNELS, table)

    quantized = {
        recipe: 1000 * time_step(load_runner(recipe, _MIN_RUNNER_ROWS), size.input_len, 1, 1) for recipe in RECIPES
    }
    runner = load_runner(None, size.prefill_len)
    prefill = time_step(runner, 0, size.prefill_len, 1)
    by_rows = {rows: time_step(runner, size.input_len, rows, rows) for rows in size.batch_sizes}
    config = SchedulerConfig(context, len(pages), max_num_seqs=1, max_num_batched_tokens=size.prefill_len)
    engine = EngineCore(Scheduler(config), AsyncExecutor(runner, DeviceSampler(KERNELS, table)))

    def time_decode(temperature: float) -> float:
        sampling = SamplingParams(temperature=temperature, top_p=0.9, max_tokens=size.output_len)
        return seconds_per_token(engine, GenerateMsg(0, list(range(size.input_len)), sampling))

    sampled_token_s = time_decode(0.8)
    greedy_token_s = time_decode(0)
    matmuls = _time_matmuls(size)
    return {
        "copy_rate_gb_s": copy_rate / 1e9,
        "decode_tok_s": 1 / greedy_token_s,
        "decode_tok_s_with_top_p": 1 / sampled_token_s,
        "decode_share_of_copy_rate": weight_bytes / greedy_token_s / copy_rate,
        "step_ms_by_rows": {rows: each * 1000 for rows, each in by_rows.items()},
        "cost_of_8_rows": by_rows[8] / by_rows[1],
        "quantized_step_ms": quantized,
        "prefill_tok_s": size.prefill_len / prefill,
        "prefill_matmul_ms": matmuls,
        "prefill_share_of_cublas": sum(each["cublas"] for each in matmuls.values()) / 1000 / prefill,
    }


def _copy_rate(size: int, rounds: int) -> float:
    """Bytes read plus bytes written, in a second."""
    source, target = torch.ones(2, size, dtype=torch.uint8, device=DEVICE)
    return 2 * size / median_seconds(lambda: target.copy_(source), rounds)


def _time_matmuls(size: BenchmarkSize) -> dict[str, dict[str, float]]:
    """Milliseconds for each of a layer's four matmuls in a prefill, summed over all layers."""

    def time_ours_and_cublas(outputs: int, inputs: int) -> dict[str, float]:
        x = torch.randn(size.prefill_len, inputs, dtype=DTYPE, device=DEVICE)
        weights = torch.randn(outputs, inputs, dtype=DTYPE, device=DEVICE)
        ours = partial(KERNELS.matmul, x, KERNELS.pack(weights), torch.empty(len(x), outputs, device=DEVICE))
        return {"ours": over_layers(ours), "cublas": over_layers(partial(F.linear, x, weights))}

    def over_layers(matmul: Callable[[], object]) -> float:
        return 1000 * median_seconds(lambda: [matmul() for _ in range(size.num_layers)], size.num_repeats)

    return {
        "qkv": time_ours_and_cublas((size.num_heads + 2 * size.num_kv_heads) * size.head_dim, size.hidden_size),
        "attention_out": time_ours_and_cublas(size.hidden_size, size.hidden_size),
        "gate_up": time_ours_and_cublas(2 * size.intermediate_size, size.hidden_size),
        "down": time_ours_and_cublas(size.hidden_size, size.intermediate_size),
    }


def time_transformers(folder: Path, size: BenchmarkSize) -> dict[str, float]:
    from transformers import AutoModelForCausalLM  # slow to import, and most stages do without it

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE)
    model.to(DEVICE)

    def generate(prompt: int, reply: int) -> float:
        ids = torch.arange(prompt, device=DEVICE)[None]
        return median_seconds(
            partial(model.generate, ids, do_sample=False, min_new_tokens=reply, max_new_tokens=reply), 3
        )

    return {
        "decode_tok_s": (size.output_len - 1)
        / (generate(size.input_len, size.output_len) - generate(size.input_len, 1)),
        "prefill_tok_s": size.prefill_len / generate(size.prefill_len, 1),
    }
