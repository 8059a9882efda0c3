"""A request's `usage` and `timings`, summed over its choices.

`choices` holds `n` consecutive entries for each prompt, so `choices[::n]` counts every prompt once.
"""

from typing import Any

from freetoken.message import Usage


def total_usage(choices: list[Usage], n: int) -> dict[str, Any]:
    """Build OpenAI's `usage` object."""
    prompts = choices[::n]
    prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
    completion_tokens = sum(usage.completion_tokens for usage in choices)
    prediction_tokens = sum(usage.num_prediction_tokens for usage in choices)
    accepted_prediction_tokens = sum(usage.accepted_prediction_tokens for usage in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        "completion_tokens_details": {
            "reasoning_tokens": sum(usage.reasoning_tokens for usage in choices),
            "accepted_prediction_tokens": accepted_prediction_tokens,
            "rejected_prediction_tokens": prediction_tokens - accepted_prediction_tokens,
        },
    }


def timings(choices: list[Usage], n: int) -> dict[str, float]:
    """Build llama.cpp's `timings` object, which chat UIs already display."""
    prompts = choices[::n]
    prefill_tokens = sum(usage.prompt_tokens - usage.cached_tokens for usage in prompts)
    prefill_s = _union_length([(usage.started_at, usage.first_token_at) for usage in prompts])
    # A choice's first token comes from the prefill, so it does not count towards the decode rate.
    decode_tokens = sum(max(usage.completion_tokens - 1, 0) for usage in choices)
    decode_s = _union_length([(usage.first_token_at, usage.last_token_at) for usage in choices])
    return {
        "cache_n": sum(usage.cached_tokens for usage in prompts),
        "prompt_n": prefill_tokens,
        "prompt_ms": prefill_s * 1000,
        "prompt_per_second": prefill_tokens / prefill_s if prefill_s else 0.0,
        "predicted_n": sum(usage.completion_tokens for usage in choices),
        "predicted_ms": decode_s * 1000,
        "predicted_per_second": decode_tokens / decode_s if decode_s else 0.0,
        "draft_n": sum(usage.drafted for usage in choices),
        "draft_n_accepted": sum(usage.accepted for usage in choices),
    }


def _union_length(intervals: list[tuple[float, float]]) -> float:
    """The total time that at least one of the (start, end) intervals covers."""
    total = 0.0
    covered_until = 0.0
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total
