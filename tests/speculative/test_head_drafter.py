"""When the planner runs a head, and over which tokens."""

import pytest

from freetoken.models.heads import lm_head
from tests.support.engine import fix_costs, real_engine
from tests.support.head_pairs import random_prompt, save_pair
from tests.support.heads import VOCAB
from tests.support.requests import request, run
from tests.support.scripted_head import head_engine


def record_passes(engine):
    """Returns a list that gets the logits of each pass."""
    head = engine.executor.runner.decoder.draft_head
    compute_logits, passes = head.compute_logits, []

    def record(hidden_states):
        passes.append(compute_logits(hidden_states))
        return passes[-1].clone()

    head.compute_logits = record
    return passes


@pytest.mark.parametrize("name", ["mtp", "dflash"])
def test_a_right_head_drafts_new_text_and_leaves_a_copy_to_the_prediction(tmp_path, each_executor, name):
    pair = save_pair(name, tmp_path)
    draft_model = pair.head and str(pair.head)
    engine = real_engine(pair.target, each_executor, drafter="auto", draft_model=draft_model)
    fix_costs(engine, target={1: 1000, 64: 1500}, draft={1: 100, 64: 150})
    passes = record_passes(engine)
    fields = {"max_tokens": 200, "temperature": 1.0, "seed": 1}

    (new,) = run(engine, request(0, random_prompt(40, seed=0), cache_salt="new", **fields))
    sources = [source for step in new.steps for source in step.accepted_sources]
    assert sources.count(name) > 120

    passes.clear()
    (copy,) = run(engine, request(0, random_prompt(40, seed=0), cache_salt="copy", prediction=new.tokens, **fields))
    sources = [source for step in copy.steps for source in step.accepted_sources]
    assert copy == new
    assert sources.count("prediction") > 150
    assert len(passes) < 25


@pytest.mark.parametrize("name", ["eagle3_speculators", "dflash"])
def test_a_wrong_head_is_seldom_run_and_the_log_says_so_once(saved_head, each_executor, caplog, name):
    engine = head_engine(saved_head(name), each_executor)
    fix_costs(engine, target={1: 1000, 64: 7300}, draft={1: 200, 64: 1460})
    passes = record_passes(engine)
    results = [run(engine, request(0, [seed, 5, 9], max_tokens=200))[0] for seed in range(5)]
    assert sum(result.rejected for result in results)
    assert len(passes) < 0.1 * 5 * 200
    assert caplog.text.count("head is not paying") == 1


@pytest.mark.parametrize(("quantization", "ranges"), [(None, (0, 1, 2)), ("int8", (0, 2))])
def test_a_pass_computes_the_first_range_of_ids_and_those_that_its_text_uses_enough(
    saved_head, cpu, monkeypatch, quantization, ranges
):
    """One token in 170 pays for its range only if the target's passes read many bytes."""
    monkeypatch.setattr(lm_head, "_IDS_PER_RANGE", 32)
    monkeypatch.setattr(lm_head, "NUM_REFINED_LOGITS", 1)  # each brings its neighbours along
    engine = head_engine(saved_head("mtp"), cpu, draft_tokens=1, quantization=quantization)
    passes = record_passes(engine)
    only_token = {"logit_bias": {70: 100}}
    run(engine, request(0, [40] + [70] * 169, max_tokens=4, **only_token))
    assert passes
    for logits in passes:
        assert logits[0].isfinite().tolist() == [token_id // 32 in ranges for token_id in range(VOCAB)]
