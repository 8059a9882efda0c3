"""The speculative step that docs/architecture.md works through."""

from transformers import AutoTokenizer

from tests.support.engine import real_engine
from tests.support.requests import request


def test_the_step_has_the_documented_tokens_rows_and_pages(smol):
    prompt = AutoTokenizer.from_pretrained(smol).encode(
        "The capital of France is Paris. The capital of Italy is Rome. The"
    )
    engine = real_engine(smol, drafter="lookup", draft_tokens=4)
    engine.add_request(request(0, prompt))
    assert [msg.token_ids for msg in engine.step()] == [[3575]]

    forward = engine.executor.runner.forward
    passes = []

    def recorded_forward(spans):
        passes.append([(span.token_ids, span.start, list(span.pages)) for span in spans])
        return forward(spans)

    engine.executor.runner.forward = recorded_forward
    (msg,) = engine.step()
    assert passes == [[([3575, 282, 7158, 314, 7268], 15, [0, 1])]]
    assert (msg.token_ids, msg.drafted, msg.accepted_sources) == ([282, 7476], 4, ["lookup"])
    sequence = engine.scheduler.requests[0].sequence
    assert (len(sequence.token_ids), sequence.num_computed_tokens) == (18, 17)
    assert (sequence.pages, sequence.num_cached_pages) == ([0, 1], 1)
