"""Runs a batch of requests through an engine in this process, and collects their replies."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from freetoken.engine.build import Engine
from freetoken.message import DetokenizeMsg, ErrorMsg, GenerateMsg, TextMsg
from freetoken.tokenizer.detokenize import IncrementalDetokenizer


@dataclass
class Job:
    """One choice of one prompt, and its output so far."""

    request: GenerateMsg
    reply: IncrementalDetokenizer
    token_ids: list[int] = field(default_factory=list)
    pieces: list[TextMsg] = field(default_factory=list)
    error: str | None = None

    def add_output(self, msg: DetokenizeMsg | ErrorMsg) -> None:
        if isinstance(msg, ErrorMsg):
            self.error = msg.message
            msg = DetokenizeMsg(msg.uid, [], finished=True, finish_reason="abort")  # keeps the text so far
        self.token_ids += msg.token_ids
        self.pieces.append(self.reply.extend(msg))


def run_batch(engine: Engine, jobs: list[Job], is_cancelled: Callable[[], bool]) -> Iterator[int]:
    """Yields the number of jobs that each step has finished. However this ends, it leaves the engine empty."""
    scheduler = engine.scheduler
    pending = deque(jobs)
    started: dict[int, Job] = {}
    try:
        while (pending or started) and not is_cancelled():
            messages = []
            # A request's sampler can be large, so the engine gets only as many as it could start at once.
            while pending and len(scheduler.waiting) < scheduler.config.max_num_seqs:
                job = pending.popleft()
                started[job.request.uid] = job
                messages += engine.add_request(job.request)
            messages += engine.step()

            num_finished = 0
            for msg in messages:
                assert isinstance(msg, DetokenizeMsg | ErrorMsg)
                job = started[msg.uid]
                job.add_output(msg)
                if job.reply.finish_reason:
                    engine.abort_request(msg.uid)  # in case a stop string ended it, which the engine cannot see
                    del started[msg.uid]
                    num_finished += 1
            yield num_finished
    finally:
        for uid in started:
            engine.abort_request(uid)
