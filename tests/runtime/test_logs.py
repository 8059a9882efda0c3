"""Background logging, in a process of its own whose stderr is a pipe."""

import re
import subprocess
import sys

NUM_LINES = 20_000  # more than the queue and the pipe hold together

SETUP = """
import logging, sys
from freetoken.runtime.logs import configure_logging

configure_logging(in_background=True)
log = logging.getLogger("freetoken.test")
"""

FLOOD = f"""
for number in range({NUM_LINES}):
    log.info("line %d", number)
"""


def start(script):
    pipe = subprocess.PIPE
    command = [sys.executable, "-c", SETUP + script]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, pipesize=4096)


def test_queued_lines_are_formatted_once_and_written_before_exit():
    script = r"""
log.info("100%% of %s", "caf\xe9 \udcff")
log.error("last")
"""
    with start(script) as process:
        _, stderr = process.communicate(timeout=60)
    timestamp = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert re.fullmatch(rf"{timestamp} INFO 100% of café \\udcff\n{timestamp} ERROR last\n", stderr)


def test_a_blocked_stderr_blocks_neither_logging_nor_exit():
    with start(FLOOD) as process:
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_dropped_lines_are_counted_once_stderr_is_read_again():
    script = """
print("flooded", flush=True)
logging.getLogger().handlers[0].queue.join()
log.info("recovered")
log.info("last")
"""
    with start(FLOOD + script) as process:
        try:
            assert process.stdout.readline() == "flooded\n"
            _, stderr = process.communicate(timeout=60)
        finally:
            process.kill()

    num_written = stderr.count(" INFO line ")
    num_dropped = sum(int(count) for count in re.findall(r"^\((\d+) lines were dropped\)$", stderr, re.MULTILINE))
    assert num_dropped > 0
    assert num_written + num_dropped == NUM_LINES
    recovered, last = stderr.splitlines()[-2:]
    assert recovered.endswith(" INFO recovered")
    assert last.endswith(" INFO last")
