"""Logging to standard error, for every process."""

import contextlib
import logging
import os
import queue
import time
import traceback
from logging.handlers import QueueHandler, QueueListener

from freetoken.errors import RequestError
from freetoken.message import ErrorMsg

log = logging.getLogger(__name__)

_MAX_QUEUED_RECORDS = 10_000
_FLUSH_TIMEOUT_S = 0.25
_STDERR_FD = 2


def configure_logging(in_background: bool = False) -> None:
    """With `in_background`, a thread does the writing, so that a full stderr pipe cannot block the process."""
    handler: logging.Handler
    if in_background:
        records: queue.Queue[logging.LogRecord] = queue.Queue(_MAX_QUEUED_RECORDS)
        handler = _DroppingQueueHandler(records)
        _StderrListener(records).start()  # a daemon thread; never stopped, because stop() would wait for stderr
    else:
        handler = logging.StreamHandler()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=[handler])
    logging.getLogger("freetoken").setLevel(logging.INFO)


def log_exception(logger: logging.Logger, what: str, error: BaseException) -> None:
    """Log an exception's type and traceback, but not its message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("%s: %s. Traceback:\n%s", what, type(error).__name__, frames)


def error_msg_for(uid: int, request_id: str, error: BaseException) -> ErrorMsg:
    """Build the message that fails a request, and log the error unless the client caused it."""
    if not isinstance(error, RequestError):
        log_exception(log, f"Request {request_id} failed", error)
        return ErrorMsg(uid, f"internal error ({type(error).__name__}); the server's log has the details")
    if error.status >= 500:
        log.error("Request %s failed: %s", request_id, error.message)
    return ErrorMsg(uid, error.message, error.param, error.code, error.status)


class _DroppingQueueHandler(QueueHandler):
    """Drops records while the queue is full, and reports their number with the next record that fits."""

    def __init__(self, records: queue.Queue[logging.LogRecord]) -> None:
        super().__init__(records)
        self._records = records
        self._num_dropped = 0

    def enqueue(self, record: logging.LogRecord) -> None:
        # `record` is QueueHandler's own copy, and its `msg` is the formatted line.
        if self._num_dropped:
            record.msg = f"({self._num_dropped} lines were dropped)\n{record.msg}"
        try:
            super().enqueue(record)
        except queue.Full:
            self._num_dropped += 1
        else:
            self._num_dropped = 0

    def flush(self) -> None:
        """`logging` calls this at exit. The wait is bounded, since stderr may be blocked for good."""
        deadline = time.monotonic() + _FLUSH_TIMEOUT_S
        while self._records.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)


class _StderrListener(QueueListener):
    """Writes to the file descriptor itself.

    A blocked StreamHandler would hold its own lock and that of sys.stderr, and Python takes both at exit.
    """

    def handle(self, record: logging.LogRecord) -> None:
        line = f"{record.msg}\n".encode(errors="backslashreplace")
        with contextlib.suppress(OSError):  # stderr is closed, so there is nowhere to report it
            os.write(_STDERR_FD, line)
