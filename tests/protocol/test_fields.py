"""Request fields, parsed and converted without a server."""

import json
import shutil

import pytest

from freetoken.errors import RequestError
from freetoken.models.generation import load_generation_config
from freetoken.protocol.body import parse_body
from freetoken.protocol.chat import ChatCompletionRequest
from freetoken.protocol.completions import CompletionRequest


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
    request = parse_body(json.dumps({"prompt": "Hi"} | body).encode(), CompletionRequest)
    params = request.to_engine(load_generation_config(tmp_path, 131).sampling_defaults).params
    assert (params.temperature, params.top_k, params.top_p, params.repetition_penalty) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {f"x{index}": "" for index in range(1000)}},
        {"stop_token_ids": ["x"] * 1000},
        {"tools": ["x"] * 1000},
        {"structured_outputs": {"choice": [0] * 1000}},
        {"structured_outputs": {f"x{index}": 0 for index in range(1000)}},
    ],
    ids=["logit_bias", "stop_token_ids", "tools", "choice", "unknown constraints"],
)
def test_validation_stops_at_the_first_bad_item(fields):
    """An error object for each item of a large body would take hundreds of megabytes."""
    raw = json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields).encode()
    with pytest.raises(RequestError) as error:
        parse_body(raw, ChatCompletionRequest)
    assert error.value.__cause__.error_count() <= 2  # a dict entry has a key and a value
