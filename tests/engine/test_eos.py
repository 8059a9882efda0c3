"""An EOS id counts in the same way whether a config names it or only the tokenizer does."""

import shutil

import httpx
import pytest

from freetoken import LLM
from tests.support.models import edit_json
from tests.support.server import Server

TOKENIZER_EOS = 256
CONFIG_EOS = 257
# The model wants the tokenizer's EOS and never the config's. The grammar could go on for ever.
WANTS_TO_STOP = {"max_tokens": 20, "temperature": 0, "logit_bias": {TOKENIZER_EOS: 100, CONFIG_EOS: -100}}
GRAMMAR = {"structured_outputs": {"regex": "abc+"}}


@pytest.fixture(scope="module", params=[CONFIG_EOS, None], ids=["another in the config", "none in the config"])
def folder(request, tiny_bytes, tmp_path_factory):
    folder = shutil.copytree(tiny_bytes, tmp_path_factory.mktemp("eos") / "model")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=request.param)
    return folder


def test_in_process(folder):
    llm = LLM(folder, device="cpu")

    def generate(**options):
        (completion,) = llm.generate("a", **WANTS_TO_STOP, **options, progress=False)
        return len(completion.token_ids), completion.finish_reason

    assert generate() == (1, "stop")
    assert generate(min_tokens=4) == (5, "stop")
    assert generate(ignore_eos=True) == (20, "length")
    assert generate(**GRAMMAR) == generate(**GRAMMAR, ignore_eos=True) == (4, "stop")


def test_through_a_server(folder, tmp_path):
    with Server(tmp_path, str(folder)) as server:
        server.wait_until_ready()
        reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", **WANTS_TO_STOP, **GRAMMAR}, timeout=60)
    (choice,) = reply.json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("abc", "stop")
