"""`freetoken verify`."""

import json
from collections import Counter
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from freetoken.cli.failure import one_line_failures
from freetoken.settings import DEFAULT_URL

if TYPE_CHECKING:
    from freetoken.client.verify import Row


def verify(
    url: Annotated[str, Option(help="The server to check.")] = DEFAULT_URL,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="One prompt a line, or JSON Lines.")] = None,
    max_tokens: Annotated[int, Option(min=2, help="The length of each reply.")] = 32,
    api_key: Annotated[str | None, Option(help="If the server demands one.")] = None,
    as_json: Annotated[bool, Option("--json", envvar="FREETOKEN_JSON", help="Print JSON, not a table.")] = False,
) -> None:
    """Check that a running server gives the same answers with speculation on and off.

    Exits with 1 on any difference, and with 2 if nothing could be checked.
    """
    from rich.console import Console
    from rich.progress import track

    from freetoken.client.prompts import read_prompts
    from freetoken.client.verify import CONTROLS, DECODINGS, PROMPTS, Verifier

    with one_line_failures(status=2):
        texts = [each.text for each in read_prompts(prompts)] if prompts else PROMPTS
        verifier = Verifier(url, texts, max_tokens, api_key)
        console = Console(stderr=True)
        cases = track(list(product(CONTROLS, DECODINGS)), "Verifying", console=console, disable=not console.is_terminal)
        rows = [row for case in cases for row in verifier.rows(*case)]

    verdicts = Counter(row.verdict for row in rows)
    if as_json:
        print(json.dumps({"model": verifier.model, "verdicts": verdicts, "rows": list(map(asdict, rows))}, indent=2))
    else:
        _print_table(rows)
        print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
        if verdicts["showed nothing"]:
            hint = "Try more --max-tokens, or --prompts." if any(row.drafted for row in rows) else "Is the drafter on?"
            print(f"A row shows nothing unless drafts were both accepted and rejected. {hint}")
    raise typer.Exit(1 if verdicts["different"] else 0 if verdicts["identical"] else 2)


def _print_table(rows: "list[Row]") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("control", "decoding", "batch", "result", "accepted", "speed-up", box=None)
    for row in rows:
        result: str = row.verdict
        if at := row.difference:
            what = f"{at.expected!a} became {at.got!a}" if at.expected or at.got else "same tokens, another reply"
            result = f"prompt {at.prompt}, choice {at.choice}, token {at.token}: {what}"
        style = {"identical": "green", "different": "red", "showed nothing": "yellow"}[row.verdict]
        batch, accepted = "batched" if row.batched else "alone", f"{row.accepted}/{row.drafted}"
        table.add_row(row.control, row.decoding, batch, Text(result, style), accepted, f"{row.speedup:.2f}x")
    Console().print(table)
