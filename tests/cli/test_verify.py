import json

import pytest
from typer.testing import CliRunner

from freetoken.cli import app
from freetoken.client import verify as checks
from freetoken.client.prompts import read_prompts
from freetoken.errors import StartupError
from tests.support.server import Server, free_port

# What transformers' assisted generation does: a penalty that keeps its own history is shown rejected tokens too.
FAULT = """
import sys

if "freetoken.scheduler" in sys.orig_argv:
    from freetoken.engine.request_state import RequestState
    from freetoken.sampling import processors

    make_penalty, verify = processors.presence_and_frequency_penalty, RequestState.verify

    def make_stateful_penalty(*args):
        def process(logits, output_ids):
            return penalize(logits, [*output_ids, *process.history])

        penalize, process.history = make_penalty(*args), []
        return process

    def careless_verify(self, draft_ids, sampled):
        token_ids = verify(self, draft_ids, sampled)
        for process in self._sampler._processors:
            getattr(process, "history", []).extend(draft_ids[len(token_ids) - 1 :] * 20)
        return token_ids

    processors.presence_and_frequency_penalty, RequestState.verify = make_stateful_penalty, careless_verify
"""


def verify(*args):
    return CliRunner().invoke(app, ["verify", *map(str, args)])


def only(monkeypatch, *controls):
    monkeypatch.setattr(checks, "CONTROLS", {name: checks.CONTROLS[name] for name in controls})


def test_every_row_is_identical_on_a_real_model(server):
    result = verify("--url", server.url, "--json", "--max-tokens", 20)
    rows = json.loads(result.stdout)["rows"]
    assert result.exit_code == 0
    assert [row["verdict"] for row in rows] == ["identical"] * 40
    assert all(0 < row["accepted"] < row["drafted"] and row["speedup"] > 0 for row in rows)


def test_it_catches_a_processor_that_advances_on_rejected_rows(tmp_path, smol, monkeypatch):
    only(monkeypatch, "none", "penalties")
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    with Server(tmp_path, smol, PYTHONPATH=str(tmp_path)) as server:
        result = verify("--url", server.wait_until_ready().url, "--max-tokens", 16)
    assert result.exit_code == 1
    assert "4 identical, 4 different" in result.stdout
    assert " token " in result.stdout


def test_a_server_that_never_drafts_shows_nothing(tmp_path, tiny_bytes, monkeypatch):
    only(monkeypatch, "none")
    (tmp_path / "prompts.txt").write_text("a b a b a b\n")
    with Server(tmp_path, tiny_bytes, "--drafter", "none") as server:
        result = verify("--url", f"{server.wait_until_ready().url}/v1/", "--prompts", tmp_path / "prompts.txt")
    assert result.exit_code == 2
    assert "4 showed nothing" in result.stdout


def test_drafts_that_are_all_accepted_show_nothing(server, monkeypatch):
    monkeypatch.setitem(checks.CONTROLS, "sure", {"logit_bias": {"260": 100}})
    for row in checks.Verifier(server.url, [" the" * 8], 16).rows("sure", "greedy"):
        assert (row.verdict, row.accepted, row.drafted) == ("showed nothing", 12, 12)


def test_an_absent_server_is_no_difference():
    assert verify("--url", f"http://127.0.0.1:{free_port()}").exit_code == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("p.txt", "café\n\nb\nc"), ("p.jsonl", '"café"\n{"prompt": "b"}\n\n{"turns": ["c", "d"]}\n')],
)
def test_prompt_files_are_read_however_they_were_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert read_prompts(tmp_path / name) == [(text, "p") for text in ("café", "b", "c")]


@pytest.mark.parametrize(
    ("content", "cause"), [(b" \n", "no prompts"), (b'"a"\n{', "line 2"), (b"{}", "no prompt"), (b"\xe9", "not UTF-8")]
)
def test_a_bad_prompt_file_is_explained(tmp_path, content, cause):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        read_prompts(tmp_path / "p.jsonl")
