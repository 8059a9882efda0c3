from freetoken.message import Usage
from freetoken.protocol.usage import timings


def test_decode_time_counts_overlapping_choices_once():
    decode_intervals = [(10, 12), (11, 13), (20, 22)]  # together they cover 5 seconds
    choices = [
        Usage(prompt_tokens=5, completion_tokens=11, started_at=first - 1, first_token_at=first, last_token_at=last)
        for first, last in decode_intervals
    ]
    assert timings(choices, n=3)["predicted_per_second"] == 30 / 5
