"""Drafts only affect speed, so a drafter's exception fails no request."""

import logging
from types import TracebackType

from freetoken.runtime.logs import log_exception

log = logging.getLogger(__name__)


class DrafterGuard:
    """A context manager that counts, logs and suppresses exceptions."""

    def __init__(self) -> None:
        self.num_failures = 0

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        self.num_failures += 1
        # Only failures 1, 2, 4, 8 and so on are logged, so that a broken drafter cannot flood the log.
        if self.num_failures.bit_count() == 1:
            summary = f"A drafter failed (failure {self.num_failures}), and the step goes on without drafts"
            log_exception(log, summary, error)
        return True
