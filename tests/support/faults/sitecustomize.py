import os
import sys
import time

from tests.support.faults import SLOW_S, SLOW_TOKEN, UNLUCKY_PROMPT


def before(owner, name, act):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args: act(*args) or original(*args))


def fail(when, error):
    if when:
        raise error


def work_for(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


if "freetoken.scheduler" in sys.orig_argv:
    from freetoken.engine.model_runner import ModelRunner
    from freetoken.models.loading import ModelSource
    from freetoken.speculative.lookup import RequestLookup

    before(ModelSource, "load", lambda *args: fail(os.environ["FAULTS"] == "load", OSError("disk on\nfire")))
    before(RequestLookup, "propose", lambda _, request, draft: fail(request.cache_salt == "unlucky", KeyError()))
    before(
        ModelRunner,
        "forward",
        lambda _, spans: work_for(SLOW_S * any(s.token_ids[:2] == [SLOW_TOKEN] * 2 for s in spans)),
    )

if "freetoken.tokenizer" in sys.orig_argv:
    from freetoken.tokenizer.detokenize import IncrementalDetokenizer

    quoting = ValueError("".join(["SEC", "RET"]))
    before(
        IncrementalDetokenizer,
        "extend",
        lambda reply, _: fail(reply.usage.prompt_tokens == len(UNLUCKY_PROMPT), quoting),
    )
