"""Showing how far loading has come."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

log = logging.getLogger(__name__)


@contextlib.contextmanager
def loading_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances it. It draws a bar on a terminal, and anywhere else logs at every 25%."""
    console = rich.console.Console(stderr=True)
    bar = rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal)
    task_id = bar.add_task(description, total=total)

    def advance(amount: int) -> None:
        task = bar.tasks[0]
        quarters_before = task.percentage // 25
        bar.advance(task_id, amount)
        if not console.is_terminal and task.percentage // 25 > quarters_before:
            log.info("%s: %d%%", description, task.percentage)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance
