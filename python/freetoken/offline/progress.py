"""A batch's progress bar. Away from a terminal or a notebook, it is one line at the end."""

import contextlib
import time
from collections.abc import Callable, Iterator
from copy import copy

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from freetoken.message import Totals


@contextlib.contextmanager
def progress_bar(totals: Totals, choices: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call after each step, with the number of choices that it ended."""
    before, start = copy(totals), time.perf_counter()
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True), "{task.description}"
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("", total=choices)

    def advance(ended: int) -> None:
        rate = (totals.committed - before.committed) / (time.perf_counter() - start)
        drafts = f"{totals.accepted - before.accepted} of {totals.drafted - before.drafted} drafts accepted"
        bar.update(task, advance=ended, description=f"{rate:.1f} tok/s, {drafts}")

    with bar if shown else contextlib.nullcontext():
        yield advance
