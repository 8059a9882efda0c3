"""A request's counts and rates, from those of its choices: `n` in a row for each prompt, which is counted once."""

from typing import Any

from freetoken.message import Usage


def total_usage(choices: list[Usage], n: int) -> dict[str, Any]:
    prompt, completion = (
        sum(each.prompt_tokens for each in choices[::n]),
        sum(each.completion_tokens for each in choices),
    )
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in choices[::n])},
        "completion_tokens_details": {
            "reasoning_tokens": sum(each.reasoning_tokens for each in choices),
            "accepted_prediction_tokens": sum(each.predicted_well for each in choices),
            "rejected_prediction_tokens": sum(each.predicted - each.predicted_well for each in choices),
        },
    }


def timings(choices: list[Usage], n: int) -> dict[str, float]:
    """In llama.cpp's spelling, which chat UIs already show."""
    prompts = choices[::n]
    prefilled = sum(each.prompt_tokens - each.cached_tokens for each in prompts)
    prefill_s = _covered([(each.started_at, each.first_token_at) for each in prompts])
    decoded = sum(max(each.completion_tokens - 1, 0) for each in choices)
    decode_s = _covered([(each.first_token_at, each.last_token_at) for each in choices])
    return {
        "cache_n": sum(each.cached_tokens for each in prompts),
        "prompt_n": prefilled,
        "prompt_ms": prefill_s * 1000,
        "prompt_per_second": prefilled / prefill_s if prefill_s else 0.0,
        "predicted_n": sum(each.completion_tokens for each in choices),
        "predicted_ms": decode_s * 1000,
        "predicted_per_second": decoded / decode_s if decode_s else 0.0,
        "draft_n": sum(each.drafted for each in choices),
        "draft_n_accepted": sum(each.accepted for each in choices),
    }


def _covered(spells: list[tuple[float, float]]) -> float:
    """The time during which at least one was under way."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spells):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
