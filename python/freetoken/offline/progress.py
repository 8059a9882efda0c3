"""A batch's progress bar. Outside a terminal or a notebook, it prints one line at the end."""

import contextlib
import time
from collections.abc import Callable, Iterator
from copy import copy

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from freetoken.message import Totals


@contextlib.contextmanager
def progress_bar(totals: Totals, num_choices: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call after each step, with the number of choices that finished in it.

    `totals` are the scheduler's live counters, which include earlier batches.
    """
    initial = copy(totals)
    start = time.perf_counter()
    bar = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        "{task.description}",
        console=Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=num_choices)

    def advance(num_finished: int) -> None:
        tokens_per_s = (totals.committed - initial.committed) / (time.perf_counter() - start)
        num_drafted = totals.drafted - initial.drafted
        num_accepted = totals.accepted - initial.accepted
        description = f"{tokens_per_s:.1f} tok/s, {num_accepted} of {num_drafted} drafts accepted"
        bar.update(task, advance=num_finished, description=description)

    with bar if shown else contextlib.nullcontext():
        yield advance
