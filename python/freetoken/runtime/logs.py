"""What every process writes to standard error."""

import contextlib
import logging
import os
import queue
import threading
import time
import traceback

from freetoken.errors import RequestError
from freetoken.message import ErrorMsg

log = logging.getLogger(__name__)


def configure_logging(in_background: bool = False) -> None:
    handler = _Background() if in_background else logging.StreamHandler()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=[handler])
    logging.getLogger("freetoken").setLevel(logging.INFO)


def log_failure(logger: logging.Logger, what: str, error: BaseException) -> None:
    """With the exception's type and traceback, but not its message, which may quote a prompt."""
    logger.error(
        "%s: %s. Traceback:\n%s", what, type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip()
    )


def failure(uid: int, request_id: str, error: BaseException) -> ErrorMsg:
    """The message that ends a request. Unless the client was at fault, the log hears of it too."""
    if not isinstance(error, RequestError):
        log_failure(log, f"Request {request_id} failed", error)
        return ErrorMsg(uid, f"internal error ({type(error).__name__}); the server's log has the details")
    if error.status >= 500:
        log.error("Request %s failed: %s", request_id, error.message)
    return ErrorMsg(uid, error.message, error.param, error.code, error.status)


class _Background(logging.Handler):
    """Drops lines if nobody reads them, where a full pipe would otherwise stop the process."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(10_000)
        self._dropped = 0
        threading.Thread(target=self._write, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            note = f"({self._dropped} lines were dropped)\n" if self._dropped else ""
            self._lines.put_nowait(f"{note}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        deadline = time.monotonic() + 0.25
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write(self) -> None:
        while True:
            line = self._lines.get().encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                os.write(2, line)  # not through sys.stderr, whose lock would then be held at exit
            self._lines.task_done()
