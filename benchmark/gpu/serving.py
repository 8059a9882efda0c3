"""Throughput over HTTP from three real servers: with drafts off, with no flags, and with drafts that are all wrong.

Without a GPU, the servers run on the CPU's own kernels.
"""

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmark.common import launch_server
from benchmark.gpu.checkpoint import UNRELATED_MODEL
from benchmark.gpu.size import DEVICE, HAS_GPU, BenchmarkSize
from benchmark.load import Case, run_case, warm_up

_STEP_SECONDS = "freetoken_step_seconds_total"
_GPU_BUSY_SECONDS = "freetoken_gpu_busy_seconds_total"


@dataclass(frozen=True)
class _Measurement:
    case: Case
    num_rounds: int = 1
    rate: str = "total_tok_s"  # the field of `LoadResult` that is compared
    plain: str | None = None  # the measurement that has the same streams without the case's options


def measure_serving(folder: Path, size: BenchmarkSize) -> Iterator[dict[str, Any]]:
    """Yields all the figures so far, by server and measurement, after each measurement."""
    speeds, controls, fixed_drafts = _plan_measurements(size)
    # Naming the drafter turns lookup off, which is right for up to 5% of a random model's reply and would hide a loss.
    wrong_drafter = ["--drafter", "model", "--draft-model", str(folder / UNRELATED_MODEL)]
    # The servers take turns, as each fills the GPU's memory. Fixed drafts come last, since they teach the planner.
    servers = {
        "drafts_off": (["--drafter", "none"], speeds | controls),
        "no_flags": ([], speeds | controls | fixed_drafts),
        "wrong_drafts": (wrong_drafter, speeds | fixed_drafts),
    }
    figures: dict[str, dict[str, Any]] = {}
    for server, (flags, measurements) in servers.items():
        with _serve(folder, size, flags) as (url, start_up):
            results = figures[server] = {"start_up": start_up}
            yield figures
            assert not HAS_GPU or any("triton kernels" in line for line in start_up["log"]), "Triton is not serving"

            for name, measurement in measurements.items():
                result = results[name] = _measure(url, measurement, size.vocab_size)
                rate = measurement.rate
                if server != "drafts_off" and name in figures["drafts_off"]:
                    result["vs_drafts_off"] = result[rate] / figures["drafts_off"][name][rate]
                if measurement.plain:
                    result["vs_plain"] = result[rate] / results[measurement.plain][rate]
                yield figures

    for server in ("no_flags", "wrong_drafts"):
        assert not HAS_GPU or figures[server]["fixed_drafts"]["drafted"], f"{server} verified no drafts"


def _plan_measurements(size: BenchmarkSize) -> tuple[dict[str, _Measurement], ...]:
    """Those of plain speed, those of sampling controls, and one that drafts whether or not the planner would."""
    few, many, most = size.stream_counts

    def streams(num_streams: int, *options: str) -> Case:
        return Case(num_streams, size.input_len, size.stream_output_len, options)

    # On an H100 a round of a short case takes about 2 s. The two long cases get one round, for lack of time.
    speeds = {
        "one_stream": _Measurement(streams(1), size.num_rounds),
        "one_stream_sampled": _Measurement(streams(1, "sample"), size.num_rounds),
        "few_streams": _Measurement(streams(few), size.num_rounds),
        "many_streams": _Measurement(streams(many), size.num_rounds),
        "most_streams": _Measurement(streams(most)),
        "long_prompt": _Measurement(Case(1, size.long_input_len, size.stream_output_len), rate="decode_tok_s"),
    }
    controls = {
        "logprobs": _Measurement(streams(many, "logprobs"), size.num_rounds, plain="many_streams"),
        "penalties": _Measurement(streams(many, "penalties"), size.num_rounds, plain="many_streams"),
    }
    return speeds, controls, {"fixed_drafts": _Measurement(streams(1, "draft4"))}


@contextlib.contextmanager
def _serve(folder: Path, size: BenchmarkSize, flags: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the server's URL, and the figures of its start-up. Prints its log if anything fails."""
    arguments = [str(folder), "--device", str(DEVICE), "--max-num-seqs", str(max(size.stream_counts)), *flags]
    log_path = folder / "server.log"
    start = time.perf_counter()
    try:
        with log_path.open("w") as log, launch_server(*arguments, log=log) as (url, _):
            yield url, {"seconds": round(time.perf_counter() - start, 1), "log": _start_up_lines(log_path)}
    except (Exception, SystemExit):  # the latter is from a server that did not start
        print(log_path.read_text(), flush=True)
        raise


def _start_up_lines(log_path: Path) -> list[str]:
    """A thread writes the log, so the line that ends start-up may come just after the server turns healthy."""
    while not re.search(r"Serving .*\n", log := log_path.read_text()):
        time.sleep(0.05)
    return re.findall(r"(?:Serving|The GPU kernels) .*", log)


def _measure(url: str, measurement: _Measurement, vocab_size: int) -> dict[str, Any]:
    """The figures of the round with the median rate. Each round has its own prompts, the same on every server."""
    warm_up(url, measurement.case, vocab_size)
    rounds = [_run_round(url, measurement.case, vocab_size, seed) for seed in range(measurement.num_rounds)]
    by_rate = sorted(rounds, key=lambda figures: figures[measurement.rate])
    return {
        "case": str(measurement.case),
        **by_rate[len(rounds) // 2],
        "tok_s_by_round": [figures[measurement.rate] for figures in rounds],
    }


def _run_round(url: str, case: Case, vocab_size: int, seed: int) -> dict[str, Any]:
    before = _read_metrics(url)
    result = run_case(url, case, vocab_size, seed)
    after = _read_metrics(url)
    step_seconds = after.get(_STEP_SECONDS, 0) - before.get(_STEP_SECONDS, 0)
    gpu_busy_seconds = after.get(_GPU_BUSY_SECONDS, 0) - before.get(_GPU_BUSY_SECONDS, 0)
    return asdict(result) | {
        "step_seconds": round(step_seconds, 3) if step_seconds else None,
        "gpu_idle_share": 1 - gpu_busy_seconds / step_seconds if gpu_busy_seconds else None,  # a CPU counts none
    }


def _read_metrics(url: str) -> dict[str, float]:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").raise_for_status().text)
    return {sample.name: sample.value for family in families for sample in family.samples}
