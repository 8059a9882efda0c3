"""Checks at full size that drafts change no bit."""

from collections import defaultdict
from pathlib import Path

from benchmark.gpu.size import HAS_GPU, KERNELS, BenchmarkSize
from freetoken.engine.build import Engine, build_engine
from freetoken.message import DetokenizeMsg, GenerateMsg, Logprobs, SamplingParams, Totals
from freetoken.settings import EngineSettings

Replies = dict[int, list[tuple[int, Logprobs]]]


def _run(engine: Engine, *requests: GenerateMsg) -> Replies:
    replies: Replies = defaultdict(list)
    for request in requests:
        engine.add_request(request)
    while engine.has_unfinished_requests:
        for msg in engine.step():
            assert isinstance(msg, DetokenizeMsg), msg
            replies[msg.uid] += zip(msg.token_ids, msg.logprobs, strict=True)
    return replies


def check_exactness(folder: Path, size: BenchmarkSize) -> dict[str, dict[str, int]]:
    """A greedy and a sampled reply, each alone without drafts, against both in one batch with drafts.

    The drafts are the 4-bit copy's at a fixed length, the planner's choice, and last a prediction with mistakes, which
    is drafted on the host and is sure to be both accepted and rejected.
    """
    settings = EngineSettings(model=str(folder), max_num_batched_tokens=size.prefill_len)
    engine, _ = build_engine(settings, KERNELS)
    prompts = [
        [(7 * n + index * index) % 256 for index in range(n)] for n in (size.input_len, 5 * size.prefill_len // 2)
    ]

    def request(uid: int, speculation: int | None, prediction: tuple[int, ...] = ()) -> GenerateMsg:
        sampling = SamplingParams(
            temperature=0.8 * uid,
            top_p=0.9,
            presence_penalty=0.5 * uid,
            seed=1,
            max_tokens=size.output_len,
            ignore_eos=True,
            logprobs=2,
            speculation=speculation,
            cache_salt=str(speculation),
        )
        return GenerateMsg(uid, prompts[uid], sampling, prediction_ids=prediction)

    plain = _run(engine, request(0, 0)) | _run(engine, request(1, 0))
    assert not engine.scheduler.totals.drafted
    # Every fourth predicted token is made wrong, by flipping its lowest bit.
    predictions = {uid: tuple(token ^ (i % 4 == 3) for i, (token, _) in enumerate(plain[uid])) for uid in plain}

    def run_batched(speculation: int | None) -> dict[str, int]:
        totals = engine.scheduler.totals = Totals()
        replies = _run(engine, *(request(uid, speculation, predictions[uid]) for uid in plain))
        assert replies == plain, f"with speculation {speculation}, drafts or the batch changed a reply"
        assert not totals.drafter_failures, f"with speculation {speculation}, a drafter raised an exception"
        assert totals.drafted or not (speculation or HAS_GPU), "nothing was drafted"  # in the interpreter, nothing pays
        return {"drafted": totals.drafted, "accepted": totals.accepted}

    counts = {"self": run_batched(4), "planned": run_batched(None)}
    assert engine.executor.speculator and engine.executor.speculator.model_drafter
    engine.executor.speculator.model_drafter = None  # it would overrule the predictions
    counts["predicted"] = predicted = run_batched(3)
    assert 0 < predicted["accepted"] < predicted["drafted"], f"drafts were not both accepted and rejected: {predicted}"
    return counts
