"""The report of `freetoken verify --reference`."""

import json
from dataclasses import asdict

from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from freetoken.client.reference import TOLERANCES, ReferenceVerifier, Row, summarize

_VERDICT_COLOURS = {"agrees": "green", "different": "red"}


def report_agreement(verifier: ReferenceVerifier, precision: str, as_json: bool) -> bool:
    """Run the comparison and print it. Returns whether the server agrees with the reference."""
    console = Console(stderr=True)
    prompts = track(verifier.prompts, "Comparing", console=console, disable=not console.is_terminal)
    tolerance = TOLERANCES[precision]
    rows = summarize((token for prompt in prompts for token in verifier.score(prompt)), tolerance)
    agrees = all(row.verdict == "agrees" for row in rows)

    if as_json:
        report = {
            "model": verifier.model,
            "reference": verifier.reference,
            "precision": precision,
            "tolerance": tolerance,
            "sliding_window": verifier.sliding_window,
            "verdict": "agrees" if agrees else "different",
            "rows": [asdict(row) for row in rows],
        }
        print(json.dumps(report, indent=2))
        return agrees

    print(f"Logprobs of the served {verifier.model}, against transformers' for {verifier.reference} in float32:")
    _print_table(rows)
    _print_verdict(max(row.mean_difference for row in rows), precision)
    if verifier.sliding_window and verifier.sliding_window >= max(row.context for row in rows):
        print(f"No prompt passed the sliding window of {verifier.sliding_window} tokens, so that is not checked.")
    return agrees


def _print_table(rows: list[Row]) -> None:
    table = Table("prompts", "phase", "context", "tokens", "mean diff", "max diff", "same top", "result", box=None)
    for row in rows:
        table.add_row(
            Text(row.task),
            row.phase,
            str(row.context),
            str(row.tokens),
            f"{row.mean_difference:.2g}",
            f"{row.max_difference:.2g}",
            f"{row.same_top_token:.0%}",
            Text(row.verdict, _VERDICT_COLOURS[row.verdict]),
        )
    Console().print(table)


def _print_verdict(difference: float, precision: str) -> None:
    tolerance = TOLERANCES[precision]
    allowance = f"the {tolerance} that {precision}'s rounding may cause"
    if difference <= tolerance:
        print(f"Agrees: the largest mean difference, {difference:.2g}, is within {allowance}.")
        if precision in ("int8", "int4"):
            print("Quantization can hide a fault: check a server without --quantization too.")
        return

    print(f"Different: the largest mean difference, {difference:.2g}, exceeds {allowance}.")
    explaining = [name for name, limit in TOLERANCES.items() if difference <= limit]
    if explaining:
        print(f"A server in {explaining[0]} or coarser could differ that much. If this one is, give its --precision.")
    if explaining and precision != "float32":
        print("To rule out rounding, serve with --dtype float32 and check with --precision float32.")
    else:
        print(f"If the server has these weights in {precision}, its implementation is wrong.")
