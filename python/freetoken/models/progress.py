"""How far loading has got."""

import logging

import rich.console
import rich.progress

log = logging.getLogger(__name__)


class Progress:
    """A bar on a terminal, and a line for each quarter in a log file."""

    def __init__(self, description: str, total: int) -> None:
        console = rich.console.Console(stderr=True)
        self._bar = rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task(description, total=total)

    def start(self) -> None:
        self._bar.start()

    def advance(self, amount: int) -> None:
        task = self._bar.tasks[0]
        before = task.percentage
        self._bar.advance(self._task, amount)
        if self._bar.disable and task.percentage // 25 > before // 25:
            log.info("%s: %d%%", task.description, task.percentage)

    def stop(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
