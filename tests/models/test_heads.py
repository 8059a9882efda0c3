"""Each head's logits in a running engine are those of its reference. A miswired head would only be slow."""

import itertools
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from tests.support.engine import fix_costs
from tests.support.head_references import DRAFT_LENGTHS, MAX_DRAFT_LENGTH, NUM_ANCHORS, load_references
from tests.support.heads import HEADS
from tests.support.requests import request, run
from tests.support.scripted_head import ScriptedHead, head_engine

TOLERANCE = 2e-3


@dataclass
class Case:
    """A request that goes on from the first `num_tokens` of a reference's text, by default its prompt."""

    reference: object
    num_tokens: int | None = None
    params: dict | None = None

    def request(self, uid):
        prompt = self.reference.text[: self.num_tokens or len(self.reference.prompt)]
        max_tokens = len(self.reference.text) - len(prompt)
        return request(uid, prompt, **{"max_tokens": max_tokens, "speculation": MAX_DRAFT_LENGTH} | (self.params or {}))


class Checker:
    def __init__(self, name, settings, kernels, **limits):
        self.drafts_blocks = name.startswith("dflash")
        with mock.patch("freetoken.models.heads.source.head_recipe", return_value=None):
            self.engine = fix_costs(head_engine(settings, kernels, dtype="float32", **limits))
        self.head = ScriptedHead(self.engine)

    def check(self, *cases):
        """Runs them together. Returns their results, and for each how many rows of each round were compared."""
        self.head.expect({uid: case.reference.text for uid, case in enumerate(cases)})
        requests = [case.request(uid) for uid, case in enumerate(cases)]
        results = run(self.engine, *requests)
        num_compared = []
        for case, msg, result in zip(cases, requests, results, strict=True):
            assert msg.prompt_ids + result.tokens == case.reference.text
            assert result.accepted
            assert result.rejected
            num_compared.append([self._compare(case.reference, each) for each in self.head.rounds[msg.uid]])
            assert sum(num_compared[-1]) >= 10
        return results, num_compared

    def _compare(self, reference, drafted):
        anchor_index = drafted.anchor - len(reference.prompt)
        # A block's logits depend on its length and on no draft token. Other heads' logits do the reverse.
        length = len(drafted.logits) if self.drafts_blocks else MAX_DRAFT_LENGTH
        if anchor_index >= NUM_ANCHORS or length not in DRAFT_LENGTHS:
            return 0
        indices = [index for index in drafted.logits if self.drafts_blocks or index <= drafted.num_right]
        indices = [index for index in indices if index < length]
        actual = torch.stack([drafted.logits[index] for index in indices])
        expected = reference.logits[length][anchor_index, indices]
        torch.testing.assert_close(
            actual.masked_fill(expected.isnan(), torch.nan),
            expected,
            atol=TOLERANCE,
            rtol=0,
            equal_nan=True,
            msg=lambda difference: f"in the draft after position {drafted.anchor}: {difference}",
        )
        return len(indices)


@pytest.fixture(scope="module", params=HEADS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def settings(name, saved_head):
    return saved_head(name)


@pytest.fixture(scope="module")
def references(name, settings):
    return load_references(name, settings)


@pytest.fixture(scope="module")
def checker(name, settings, each_executor):
    """Its steps are smaller than the long prompt, and its cache has room for two long sequences, but not for three."""
    return Checker(name, settings, each_executor, max_num_batched_tokens=19, kv_cache_tokens=208)


_salts = map(str, itertools.count())


def salted(**params):
    return {"cache_salt": next(_salts)} | params


def test_after_chunked_prefill_and_after_accepted_and_rejected_drafts(checker, references):
    for reference in references:
        (result,), (num_compared,) = checker.check(Case(reference, params=salted()))
        assert [len(step.token_ids) - 1 for step in result.steps[1:6]] == [4, 2, 3, 0, 4]
        assert min(num_compared[:3] + num_compared[4:5]) >= 3


def test_after_a_hit_that_ends_at_the_last_prompt_token(checker, references):
    """The page was filled by drafts, and the one row that is computed needs the hidden state before it."""
    params = salted()
    checker.check(Case(references[0], params=params))
    for _ in range(2):  # a window or a recurrent state is kept for a length once a request has missed it
        (result,), (num_compared,) = checker.check(Case(references[0], 49, params))
        assert num_compared[0] >= 3
    assert result.steps[0].cached_tokens == 48


def test_after_a_hit_on_pages_that_another_token_followed(checker, references):
    params = salted()
    prompt = references[0].prompt
    for change in (1, 2):  # a recurrent state is kept where two prompts have parted
        run(checker.engine, request(0, [*prompt[:32], prompt[32] + change], max_tokens=3, **params))
    (result,), (num_compared,) = checker.check(Case(references[0], params=params))
    assert result.steps[0].cached_tokens == 32
    assert num_compared[0] >= 3


def test_a_batch_of_long_and_short_drafts(checker, references):
    long, short = references
    checker.check(
        Case(short, params=salted(speculation=2)), Case(long, params=salted()), Case(short, 4, params=salted())
    )


def test_guidance(checker, references):
    """So little that the reply is the same, though the unconditional sequence runs beside it."""
    long, short = references
    guidance = salted(guidance_scale=1.00001, negative=range(20, 27))
    checker.check(Case(long, params=guidance), Case(short, params=salted(speculation=2)))


def test_preemption(checker, references):
    totals = checker.engine.scheduler.totals
    num_preemptions = totals.preemptions
    checker.check(*(Case(references[0], num_tokens, salted()) for num_tokens in (45, 46, 47)))
    assert totals.preemptions > num_preemptions


def test_drafts_that_the_planner_mixes_with_lookup_and_a_prediction(name, settings, references, each_executor):
    """The head sits out steps that accept many tokens, and drafts leave the batch between its passes."""
    if name.startswith("dflash"):
        pytest.skip("its logits depend on the length that the planner chooses")
    checker = Checker(name, settings, each_executor, drafter="auto")
    long, short = references
    copied = Case(long, params=salted(speculation=None, prediction=long.text[45:56]))
    checker.check(copied, Case(short, params=salted(speculation=None)))
