from freetoken.runtime.heartbeat import Heartbeat, StallDetector


def first_stalled_second(num_beats, cpu_s):
    """Polls once a second with a timeout of 10 s. Both arguments are functions of the time."""
    detector = StallDetector(timeout_s=10, poll_interval_s=1)
    for second in range(1000):
        if detector.poll(num_beats(second), cpu_s(second)):
            return second
    return None


def test_beats_are_visible_through_another_mapping_of_the_file(tmp_path):
    supervisor_side = Heartbeat(tmp_path / "heartbeat")
    child_side = Heartbeat(tmp_path / "heartbeat")
    assert supervisor_side.count == 0
    child_side.beat()
    child_side.beat()
    assert supervisor_side.count == 2


def test_a_process_that_beats_never_stalls():
    assert first_stalled_second(num_beats=lambda t: 1 + t // 5, cpu_s=lambda t: 0) is None


def test_a_process_that_is_still_loading_never_stalls():
    assert first_stalled_second(num_beats=lambda t: 0, cpu_s=lambda t: 0) is None


def test_an_idle_process_without_beats_stalls_after_the_timeout():
    assert first_stalled_second(num_beats=lambda t: 1, cpu_s=lambda t: t * 0.001) == 10


def test_a_busy_process_without_beats_gets_sixty_times_as_long():
    assert first_stalled_second(num_beats=lambda t: 1, cpu_s=lambda t: t * 0.1) == 600


def test_the_timeout_starts_when_a_busy_process_goes_idle():
    assert first_stalled_second(num_beats=lambda t: 1, cpu_s=lambda t: min(t, 50)) == 60
