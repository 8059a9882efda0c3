"""Taking many choices through a scheduler, and reading their replies."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from freetoken.message import DetokenizeMsg, ErrorMsg, GenerateMsg, TextMsg
from freetoken.scheduler.scheduler import Scheduler
from freetoken.tokenizer.detokenize import Reply


@dataclass
class Job:
    """One choice, and what has come of it."""

    request: GenerateMsg
    reply: Reply
    token_ids: list[int] = field(default_factory=list)
    pieces: list[TextMsg] = field(default_factory=list)
    error: str | None = None

    def take(self, msg: DetokenizeMsg | ErrorMsg) -> None:
        if isinstance(msg, ErrorMsg):
            self.error, msg = msg.message, DetokenizeMsg(msg.uid, [], finished=True, finish_reason="abort")
        self.token_ids += msg.token_ids
        self.pieces.append(self.reply.extend(msg))


def run_batch(scheduler: Scheduler, jobs: list[Job], cancelled: Callable[[], bool]) -> Iterator[int]:
    """Yields how many jobs each step has ended. However this ends, it leaves the scheduler empty."""
    queue, begun = deque(jobs), dict[int, Job]()
    try:
        while (queue or begun) and not cancelled():
            messages = []
            while queue and len(scheduler.waiting) < scheduler.limits.requests:  # a request's sampler can be large
                job = queue.popleft()
                begun[job.request.uid] = job
                messages += scheduler.add(job.request)
            before = len(begun)
            for msg in messages + scheduler.step():
                assert isinstance(msg, DetokenizeMsg | ErrorMsg)
                begun[msg.uid].take(msg)
                if begun[msg.uid].reply.finish_reason:
                    scheduler.abort(msg.uid)  # in case a stop string ended it
                    del begun[msg.uid]
            yield before - len(begun)
    finally:
        for uid in begun:
            scheduler.abort(uid)
