"""Our steps against the card's copy rate and cuBLAS, and transformers as the baseline."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F

from benchmark.common import seconds_per_token
from benchmark.gpu.size import DEVICE, DTYPE, KERNELS, ON_CARD, Size
from freetoken.engine.core import EngineCore
from freetoken.engine.executor import Executor
from freetoken.engine.model_runner import ModelRunner
from freetoken.kv_cache.sequence import TokenSpan, pages_for
from freetoken.message import GenerateMsg, SamplingParams
from freetoken.models.loading import ModelSource
from freetoken.sampling.sampler import SamplingContext
from freetoken.scheduler.config import SchedulerConfig
from freetoken.scheduler.scheduler import Scheduler


def seconds(action: Callable[[], object], rounds: int) -> float:
    """The median, until the card is done, after a round that warms it up."""
    times = []
    for _ in range(rounds + ON_CARD):
        start = time.perf_counter()
        action()
        if ON_CARD:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[-rounds:])


def time_steps(folder: Path, size: Size) -> dict[str, Any]:
    source, context = ModelSource(folder), size.prompt + size.reply + size.prefill
    weight_bytes, pages = source.config.matmul_weights * DTYPE.itemsize, list(range(pages_for(context)))
    copy_rate = _copy_rate(min(weight_bytes, 2 << 30), size.rounds)

    def step(runner: ModelRunner, start: int, rows: int, logits: int) -> float:
        return seconds(partial(runner.forward, [TokenSpan(list(range(rows)), start, pages, logits)]), size.rounds)

    def load(bits: int | None, rows: int) -> ModelRunner:
        decoder = ModelSource(folder, bits=bits).load(KERNELS, context)
        return ModelRunner(decoder, decoder.new_cache(len(pages)), rows)

    quantized = {f"int{bits}": step(load(bits, 1), size.prompt, 1, 1) * 1000 for bits in (8, 4)}
    runner = load(None, size.prefill)
    prefill = step(runner, 0, size.prefill, 1)
    by_rows = {rows: step(runner, size.prompt, rows, rows) for rows in size.rows}
    config = SchedulerConfig(context, len(pages), max_num_seqs=1, max_num_batched_tokens=size.prefill)
    engine = EngineCore(Scheduler(config), Executor(runner, SamplingContext(KERNELS)))

    def decode(temperature: float) -> float:
        sampling = SamplingParams(temperature=temperature, top_p=0.9, max_tokens=size.reply)
        return seconds_per_token(engine, GenerateMsg(0, list(range(size.prompt)), sampling))

    sampled, token, matmuls = decode(0.8), decode(0), _time_matmuls(size)
    return {
        "copy_rate_gb_s": copy_rate / 1e9,
        "decode_tok_s": 1 / token,
        "decode_tok_s_with_top_p": 1 / sampled,
        "decode_share_of_copy_rate": weight_bytes / token / copy_rate,
        "step_ms_by_rows": {rows: each * 1000 for rows, each in by_rows.items()},
        "cost_of_8_rows": by_rows[8] / by_rows[1],
        "quantized_step_ms": quantized,
        "prefill_tok_s": size.prefill / prefill,
        "prefill_matmul_ms": matmuls,
        "prefill_share_of_cublas": sum(each["cublas"] for each in matmuls.values()) / 1000 / prefill,
    }


def _copy_rate(size: int, rounds: int) -> float:
    """Bytes read plus bytes written, in a second."""
    source, target = torch.ones(2, size, dtype=torch.uint8, device=DEVICE)
    return 2 * size / seconds(lambda: target.copy_(source), rounds)


def _time_matmuls(size: Size) -> dict[str, dict[str, float]]:
    """Milliseconds for each of a layer's, over all layers."""

    def both(outputs: int, inputs: int) -> dict[str, float]:
        x, weights = (torch.randn(rows, inputs, dtype=DTYPE, device=DEVICE) for rows in (size.prefill, outputs))
        ours = partial(KERNELS.matmul, x, KERNELS.pack(weights), torch.empty(len(x), outputs, device=DEVICE))
        return {"ours": over_layers(ours), "cublas": over_layers(partial(F.linear, x, weights))}

    def over_layers(matmul: Callable[[], object]) -> float:
        return 1000 * seconds(lambda: [matmul() for _ in range(size.layers)], size.rounds)

    return {
        "qkv": both((size.heads + 2 * size.kv_heads) * size.head_dim, size.hidden),
        "attention_out": both(size.hidden, size.hidden),
        "gate_up": both(2 * size.inner, size.hidden),
        "down": both(size.hidden, size.inner),
    }


def time_transformers(folder: Path, size: Size) -> dict[str, float]:
    from transformers import AutoModelForCausalLM  # slow to import, and most stages do without it

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE)
    model.to(DEVICE)

    def generate(prompt: int, reply: int) -> float:
        ids = torch.arange(prompt, device=DEVICE)[None]
        return seconds(partial(model.generate, ids, do_sample=False, min_new_tokens=reply, max_new_tokens=reply), 3)

    return {
        "decode_tok_s": (size.reply - 1) / (generate(size.prompt, size.reply) - generate(size.prompt, 1)),
        "prefill_tok_s": size.prefill / generate(size.prefill, 1),
    }
