"""One budget of memory, shared between cache groups with the sizes of real models."""

import pytest

from freetoken.engine.cache_sizer import CacheCosts, CacheSizer
from freetoken.errors import StartupError
from freetoken.kv_cache import PAGE_SIZE
from freetoken.settings import EngineSettings

GEMMA4_26B = CacheCosts(bytes_per_token=20480, window_bytes_per_token=204800, sliding_window=1024)
QWEN3_5_35B = CacheCosts(bytes_per_token=20480, state_slot_bytes=99_000_000)
MISTRAL_7B = CacheCosts(bytes_per_token=0, window_bytes_per_token=131072, sliding_window=4096, has_only_windows=True)


def fit(costs, free_gb, **flags):
    sizer = CacheSizer(EngineSettings(model="any", **flags), 262144, on_gpu=True, fills_device=True)
    return sizer.fit(int(free_gb * 1e9), costs, take_all=True)


@pytest.mark.parametrize("free_gb", [1, 4, 20, 60])
@pytest.mark.parametrize("costs", [GEMMA4_26B, QWEN3_5_35B, MISTRAL_7B])
def test_the_groups_together_fit_the_budget_and_leave_little_of_it(costs, free_gb):
    assert 0.98 * free_gb <= costs.total_bytes(fit(costs, free_gb)) / 1e9 <= free_gb


def test_windows_that_free_their_pages_buy_a_longer_context():
    assert fit(GEMMA4_26B, 12).max_model_len == 262144 > 4 * 12e9 / (20480 + 204800)


def test_states_take_at_most_half_and_no_more_than_the_running_requests_can_use():
    tight = fit(QWEN3_5_35B, 4)
    assert (tight.num_state_slots, tight.max_num_seqs) == (20, 13)
    assert fit(QWEN3_5_35B, 60, max_num_seqs=4).num_state_slots == 20


@pytest.mark.parametrize("costs", [GEMMA4_26B, QWEN3_5_35B])
@pytest.mark.parametrize("flag", ["max_model_len", "kv_cache_tokens"])
def test_a_context_that_was_asked_for_comes_before_room_for_many_requests(costs, flag):
    assert fit(costs, 7).max_model_len < 250_000
    assert fit(costs, 7, **{flag: 250_000}).max_model_len == 250_000


@pytest.mark.parametrize("draft_bytes_per_token", [0, 4096])
def test_a_model_with_only_windows_gives_them_the_whole_cache(draft_bytes_per_token):
    config = fit(MISTRAL_7B._replace(bytes_per_token=draft_bytes_per_token), 60, max_num_seqs=4)
    assert config.num_window_pages == config.num_pages > 440_000 // PAGE_SIZE


def test_a_cache_of_a_given_size_has_no_more_window_pages_than_that():
    assert fit(GEMMA4_26B, 20, kv_cache_tokens=4096).num_window_pages * PAGE_SIZE == 4096


def test_states_that_do_not_fit_are_refused():
    with pytest.raises(StartupError, match="not enough memory"):
        fit(QWEN3_5_35B, 0.15)
