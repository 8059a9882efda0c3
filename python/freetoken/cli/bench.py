"""`freetoken bench`."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from freetoken.cli.failure import exit_on_error
from freetoken.settings import DEFAULT_URL

if TYPE_CHECKING:
    from freetoken.client.bench import BenchmarkResult


def bench(
    url: Annotated[
        list[str] | None, Option(metavar="[NAME=]URL", show_default=DEFAULT_URL, help="A server. Repeat it to compare.")
    ] = None,
    prompts: Annotated[
        list[Path] | None, Option(metavar="FILE", help="One prompt a line, or Spec-Bench's JSON Lines. Repeatable.")
    ] = None,
    per_task: Annotated[int, Option(min=1, help="Prompts to take from each category.")] = 2,
    concurrency: Annotated[
        list[int] | None, Option(min=1, max=1024, show_default="1 and 4", help="Concurrent requests. Repeatable.")
    ] = None,
    max_tokens: Annotated[int, Option(min=2, help="The most tokens in a reply.")] = 128,
    temperature: Annotated[float, Option(min=0, max=2, help="0 is greedy.")] = 0,
    model: Annotated[str | None, Option(show_default="each server's first", help="The model to ask for.")] = None,
    api_key: Annotated[str | None, Option(help="Sent to every server.")] = None,
    as_json: Annotated[bool, Option("--json", envvar="FREETOKEN_JSON", help="Print JSON, not tables.")] = False,
) -> None:
    """Time OpenAI-compatible servers side by side."""
    from rich.console import Console
    from rich.progress import Progress

    from freetoken.client.bench import DEFAULT_PROMPTS_FILE, Endpoint, run_benchmark, select_prompts, workload
    from freetoken.client.connection import Connection
    from freetoken.client.prompts import read_prompts

    fields = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "seed": 1}
    concurrencies = list(dict.fromkeys(concurrency or [1, 4]))  # in order, without duplicates
    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with exit_on_error(exit_code=1), progress:
        all_prompts = []
        for path in prompts or [DEFAULT_PROMPTS_FILE]:
            all_prompts += read_prompts(path)
        selected = select_prompts(all_prompts, per_task)

        endpoints = []
        for argument in url or [DEFAULT_URL]:
            name, server_url = _parse_url_argument(argument)
            endpoints.append(Endpoint(name, Connection(server_url, api_key), fields))

        requests_per_endpoint = sum(len(workload(selected, level)) for level in concurrencies)
        task = progress.add_task("Timing", total=len(endpoints) * requests_per_endpoint)
        results_by_concurrency = [
            run_benchmark(endpoints, selected, level, on_reply=lambda: progress.advance(task))
            for level in concurrencies
        ]

    if as_json:
        rows = [asdict(result) for results in results_by_concurrency for result in results]
        print(json.dumps({"max_tokens": max_tokens, "temperature": temperature, "results": rows}, indent=2))
    else:
        for results in results_by_concurrency:
            _print_table(results)


def _parse_url_argument(argument: str) -> tuple[str, str]:
    """Split `[NAME=]URL`. The default name is the URL without its scheme and credentials."""
    match = re.fullmatch(r"([^=/]+)=(.+)", argument)
    if match:
        return match[1], match[2]
    return re.sub(r"^\w+://([^/@]*@)?", "", argument), argument


def _print_table(results: "list[BenchmarkResult]") -> None:
    """Print the results at one concurrency, with a column for each server."""
    from rich.console import Console
    from rich.table import Column, Table

    first = results[0]
    columns = [Column(result.server, justify="right", overflow="fold") for result in results]
    table = Table(f"{first.requests} requests, {first.concurrency} at a time", *columns, box=None)
    table.add_row("total tok/s", *_format_rates([result.total_tok_s for result in results]))
    table.add_row("decode tok/s", *_format_rates([result.decode_tok_s for result in results]))
    if first.concurrency == 1:
        for task in first.decode_tok_s_by_task:
            rates = [result.decode_tok_s_by_task.get(task, 0) for result in results]
            table.add_row(f"  {task}", *_format_rates(rates))
    table.add_row("tokens per step", *(f"{result.tokens_per_step:.2f}" for result in results))
    table.add_row("first token, s: p50 p90 p99", *(_format_percentiles(result.first_token_s) for result in results))
    table.add_row("whole reply, s: p50 p90 p99", *(_format_percentiles(result.latency_s) for result in results))
    # Server and task names come from the user, so Rich must not read them as markup.
    Console(markup=False, emoji=False, highlight=False).print(table, "")


def _format_rates(rates: list[float]) -> list[str]:
    """The last server is the baseline, and each of the others also shows its ratio to it."""
    baseline = rates[-1]
    cells = []
    for rate in rates[:-1]:
        ratio = f" ({rate / baseline:.2f}x)" if baseline else ""
        cells.append(f"{rate:.1f}{ratio}")
    cells.append(f"{baseline:.1f}")
    return cells


def _format_percentiles(percentiles: dict[str, float]) -> str:
    return " ".join(f"{seconds:.2f}" for seconds in percentiles.values())
