from freetoken.runtime.heartbeat import StallWatch


def first_stall(beats, cpu_s, looks=1000):
    watch = StallWatch(timeout_s=10, period_s=1)
    return next((look for look in range(looks) if watch.stalled(beats(look), cpu_s(look))), None)


def test_a_process_that_beats_or_is_still_loading_is_left_alone():
    assert first_stall(lambda look: 1 + look // 5, lambda look: 0) is None
    assert first_stall(lambda look: 0, lambda look: 0) is None


def test_one_that_is_silent_and_idle_has_stalled_after_the_timeout():
    assert first_stall(lambda look: 1, lambda look: look * 0.001) == 10


def test_one_that_is_silent_but_working_gets_sixty_times_as_long():
    assert first_stall(lambda look: 1, lambda look: look * 0.1) == 600
    assert first_stall(lambda look: 1, lambda look: min(look, 50)) == 60
