"""Driving a scheduler without sockets."""

import random
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

import torch
from msgspec.structs import replace

from freetoken.engine.build import build_scheduler
from freetoken.message import GenerateMsg, SamplingParams
from freetoken.sampling.sampler import SamplingSetup
from freetoken.scheduler.scheduler import Limits, Scheduler
from freetoken.settings import EngineSettings
from freetoken.speculative.cost_model import StepCost
from freetoken.speculative.drafter import Guess
from freetoken.speculative.speculator import Speculator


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


def request(uid, prompt, negative=(), prediction=(), **params):
    return GenerateMsg(
        uid, list(prompt), SamplingParams(**{"temperature": 0.0} | params), list(negative), tuple(prediction)
    )


def run(scheduler, *requests):
    """Results in the order of the requests."""
    results = defaultdict(Result)
    for msg in requests:
        scheduler.add(msg)
    while scheduler.busy:
        for msg in scheduler.step():
            result = results[msg.uid]
            assert result.finish_reason is None, "a message came after the terminal one"
            result.tokens += msg.token_ids
            result.logprobs += msg.logprobs
            result.prompt_logprobs += msg.prompt_logprobs
            result.finish_reason = msg.finish_reason
            result.steps.append(msg)
    scheduler.pool.check_empty()
    return [results[msg.uid] for msg in requests]


def real_scheduler(folder, kernels=None, speculator=None, **settings):
    settings = {"device": "cpu", "drafter": "none", "threads": 1, "kv_cache_tokens": 4096} | settings
    scheduler, ready = build_scheduler(EngineSettings(model=str(folder), **settings), kernels)
    assert (kernels.name if kernels else "cpu-") in ready.summary
    scheduler.speculator = speculator or scheduler.speculator
    return scheduler


_plain_scheduler = cache(real_scheduler)


def each_alone(folder, watermark, requests):
    """With no drafts, and under new salts, so that nothing comes from a cache."""
    salted = (replace(msg, params=replace(msg.params, cache_salt=uuid.uuid4().hex)) for msg in requests)
    return [run(_plain_scheduler(folder, watermark=watermark), msg)[0] for msg in salted]


class ScriptedModel:
    """After position p it is sure of `script[p + 1]`, whatever it was fed."""

    def __init__(self, script):
        self.script = script
        self.batches = []

    def __call__(self, spans):
        self.batches.append([span._replace(pages=list(span.pages)) for span in spans])
        ends = [span.start + len(span.tokens) + 1 for span in spans]
        rows = [self.script[end - span.logits : end] for span, end in zip(spans, ends, strict=True)]
        return [torch.eye(16)[row] * 50 for row in rows]

    def copy_page(self, source, target):
        assert source != target


def scripted_scheduler(kernels, script, speculator=None, eos=(), **limits):
    model = ScriptedModel(script + [0] * 200)
    limits = Limits(**{"context": 128, "pages": 32, "requests": 8, "rows": 64} | limits)
    scheduler = Scheduler(model, SamplingSetup(kernels, frozenset(eos)), limits)
    scheduler.speculator = speculator
    return scheduler, model


class FunctionDrafter:
    def __init__(self, function, chance=0.9):
        self.function = function
        self.chance = chance

    def guess(self, query, draft):
        return [Guess(token, self.chance) for token in self.function(query)[len(draft) :]]

    def forget(self, uid):
        pass


def drafting(guess, length=32):
    return Speculator([FunctionDrafter(guess)], StepCost({64: 1.0}), length=length)


def fix_costs(scheduler, target=None, draft=None):
    """In place of the measured ones, which would vary by run. By default, drafting pays."""
    scheduler.speculator.planner.cost = StepCost(target or {1: 20, 64: 40})
    if scheduler.speculator.model:
        scheduler.speculator.model.cost = StepCost(draft or {1: 1, 64: 2})
    return scheduler


def oracle(requests, results, right, length, vocab):
    """Drafts from the known answers, each token being right with chance `right` and otherwise wrong."""
    texts = {msg.uid: msg.prompt_ids + result.tokens for msg, result in zip(requests, results, strict=True)}
    rng = random.Random(0)

    def guess(query):
        truth = texts[query.uid][len(query.tokens) :]
        return [token if rng.random() < right else (token + rng.randrange(1, vocab)) % vocab for token in truth]

    return drafting(guess, length)
