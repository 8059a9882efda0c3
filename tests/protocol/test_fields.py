import json
import shutil

import pytest

from freetoken.message import Usage
from freetoken.models.generation import load_generation_config
from freetoken.protocol.body import parse_body
from freetoken.protocol.completions import CompletionBody
from freetoken.protocol.usage import timings


@pytest.mark.parametrize(
    ("generation", "body", "expected"),
    [
        ({}, {}, (1, 0, 1, 1)),
        (
            {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1},
            {"top_p": None},
            (0.6, 20, 0.9, 1.1),
        ),
        ({"temperature": 0.6, "top_k": 20, "top_p": None}, {"temperature": 0, "top_k": 0}, (0, 0, 1, 1)),
        ({"do_sample": False, "temperature": 0.6}, {}, (0, 0, 1, 1)),
    ],
)
def test_unset_values_come_from_the_generation_config(tiny, tmp_path, generation, body, expected):
    shutil.copy(tiny / "config.json", tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    request = parse_body(json.dumps({"prompt": "Hi"} | body).encode(), CompletionBody)
    params = request.to_engine(load_generation_config(tmp_path, 131).sampling_defaults).params
    assert (params.temperature, params.top_k, params.top_p, params.repetition_penalty) == expected


def test_choices_that_overlap_share_their_time_and_queued_ones_add_theirs():
    choices = [Usage(5, 0, 11, 0, 0, first - 1, first, last) for first, last in [(10, 12), (11, 13), (20, 22)]]
    assert timings(choices, n=3)["predicted_per_second"] == 30 / 5
