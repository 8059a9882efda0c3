import pytest

from freetoken.client.bench import RequestTiming, select_prompts, summarize, workload
from freetoken.client.prompts import Prompt


def test_decode_figures_leave_out_the_first_token():
    timings = [
        RequestTiming("a", num_tokens=11, num_steps=6, first_text_s=1, last_text_s=2, latency_s=2),
        RequestTiming("a", num_tokens=31, num_steps=11, first_text_s=3, last_text_s=4, latency_s=4),
        RequestTiming("b", num_tokens=81, num_steps=26, first_text_s=2, last_text_s=3, latency_s=3),
        RequestTiming("c", num_tokens=1, num_steps=1, first_text_s=2, last_text_s=2, latency_s=3),
    ]
    result = summarize("server", 1, timings, elapsed_s=12.4)
    assert result.decode_tok_s_by_task == {"a": 20, "b": 80}
    assert result.decode_tok_s == pytest.approx(40)
    assert result.total_tok_s == pytest.approx(10)
    assert result.tokens_per_step == 3
    assert result.first_token_s["p50"] == 2
    assert result.latency_s["p50"] == 3


def test_prompts_are_evenly_spaced_and_the_tasks_are_interleaved():
    prompts = [Prompt(f"a{index}", "a") for index in range(4)] + [Prompt("b0", "b")]
    assert [prompt.text for prompt in select_prompts(prompts, per_task=2)] == ["a0", "b0", "a2"]


@pytest.mark.parametrize(("concurrency", "expected"), [(1, "abc"), (2, "abca"), (4, "abcabcab")])
def test_prompts_repeat_until_every_stream_has_two(concurrency, expected):
    prompts = [Prompt(text, "task") for text in "abc"]
    assert "".join(prompt.text for prompt in workload(prompts, concurrency)) == expected
