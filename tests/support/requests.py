"""Making requests, and running them through an engine without sockets. Nothing here may import torch."""

from collections import defaultdict
from dataclasses import dataclass, field

from freetoken.message import GenerateMsg, SamplingParams


@dataclass
class Result:
    """Equal results have the same tokens and the same logprobs, to the last bit."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    steps: list = field(default_factory=list, compare=False)

    @property
    def accepted(self):
        return sum(len(step.token_ids) - 1 for step in self.steps)

    @property
    def rejected(self):
        return sum(step.drafted for step in self.steps) - self.accepted

    def add(self, msg):
        assert self.finish_reason is None, "a message came after the terminal one"
        self.tokens += msg.token_ids
        self.logprobs += msg.logprobs
        self.prompt_logprobs += msg.prompt_logprobs
        self.finish_reason = msg.finish_reason
        self.steps.append(msg)


def request(uid, prompt, negative=(), prediction=(), **params):
    """Greedy unless it says otherwise."""
    params = SamplingParams(**{"temperature": 0.0} | params)
    return GenerateMsg(uid, list(prompt), params, list(negative), tuple(prediction))


def run(engine, *requests):
    """Results in the order of the requests."""
    results = defaultdict(Result)
    for msg in requests:
        assert engine.add_request(msg) == []
    while engine.has_unfinished_requests:
        for msg in engine.step():
            results[msg.uid].add(msg)
    engine.scheduler.pool.assert_no_leaks()
    return [results[msg.uid] for msg in requests]
