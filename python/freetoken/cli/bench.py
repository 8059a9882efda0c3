"""`freetoken bench`."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from freetoken.cli.failure import one_line_failures
from freetoken.settings import DEFAULT_URL

if TYPE_CHECKING:
    from freetoken.client.bench import Figures


def bench(
    url: Annotated[
        list[str] | None, Option(metavar="[NAME=]URL", show_default=DEFAULT_URL, help="A server. Repeat it to compare.")
    ] = None,
    prompts: Annotated[
        list[Path] | None, Option(metavar="FILE", help="One prompt a line, or Spec-Bench's JSON Lines. Repeatable.")
    ] = None,
    per_task: Annotated[int, Option(min=1, help="Prompts to take from each category.")] = 2,
    concurrency: Annotated[
        list[int] | None, Option(min=1, max=1024, show_default="1 and 4", help="Streams at once. Repeatable.")
    ] = None,
    max_tokens: Annotated[int, Option(min=2, help="The most in a reply.")] = 128,
    temperature: Annotated[float, Option(min=0, max=2, help="0 is greedy.")] = 0,
    model: Annotated[str | None, Option(show_default="each server's first", help="The model to ask for.")] = None,
    api_key: Annotated[str | None, Option(help="Sent to every server.")] = None,
    as_json: Annotated[bool, Option("--json", envvar="FREETOKEN_JSON", help="Print JSON, not tables.")] = False,
) -> None:
    """Time OpenAI-compatible servers side by side."""
    from rich.console import Console
    from rich.progress import Progress

    from freetoken.client.bench import OWN_PROMPTS, Contestant, race, spread, workload
    from freetoken.client.connection import Connection
    from freetoken.client.prompts import read_prompts

    fields = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "seed": 1}
    levels, console = list(dict.fromkeys(concurrency or [1, 4])), Console(stderr=True)
    with one_line_failures(status=1), Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        chosen = spread([each for path in prompts or [OWN_PROMPTS] for each in read_prompts(path)], per_task)
        servers = [Contestant(name, Connection(at, api_key), fields) for name, at in map(_named, url or [DEFAULT_URL])]
        task = bar.add_task("Timing", total=len(servers) * sum(len(workload(chosen, level)) for level in levels))
        results = [list(race(servers, chosen, level, lambda: bar.advance(task))) for level in levels]

    if as_json:
        rows = [asdict(each) for level in results for each in level]
        print(json.dumps({"max_tokens": max_tokens, "temperature": temperature, "results": rows}, indent=2))
    else:
        _print_tables(results)


def _named(server: str) -> tuple[str, str]:
    match = re.fullmatch(r"([^=/]+)=(.+)", server)
    return (match[1], match[2]) if match else (re.sub(r"^\w+://([^/@]*@)?", "", server), server)


def _print_tables(results: "list[list[Figures]]") -> None:
    """One for each concurrency, with a column for each server. Ratios are to the last."""
    from rich.console import Console
    from rich.table import Column, Table

    def rates(values: list[float]) -> list[str]:
        *others, last = values
        return [f"{value:.1f}" + (f" ({value / last:.2f}x)" if last else "") for value in others] + [f"{last:.1f}"]

    def times(percentiles: dict[str, float]) -> str:
        return " ".join(f"{seconds:.2f}" for seconds in percentiles.values())

    console = Console(markup=False, emoji=False, highlight=False)
    for level in results:
        title = f"{level[0].requests} requests, {level[0].concurrency} at a time"
        table = Table(title, *(Column(each.server, justify="right", overflow="fold") for each in level), box=None)
        table.add_row("total tok/s", *rates([each.total_tok_s for each in level]))
        table.add_row("decode tok/s", *rates([each.decode_tok_s for each in level]))
        for task in level[0].decode_tok_s_by_task if level[0].concurrency == 1 else ():
            table.add_row(f"  {task}", *rates([each.decode_tok_s_by_task.get(task, 0) for each in level]))
        table.add_row("tokens per step", *(f"{each.tokens_per_step:.2f}" for each in level))
        table.add_row("first token, s: p50 p90 p99", *(times(each.first_token_s) for each in level))
        table.add_row("whole reply, s: p50 p90 p99", *(times(each.latency_s) for each in level))
        console.print(table, "")
