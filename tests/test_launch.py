"""Starting and stopping real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from freetoken.cli import app
from tests.support.models import save_tiny_llama
from tests.support.server import Server, eventually

ENDLESS = {"prompt": "Hi", "max_tokens": 10**6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smol):
    """A reply without max_tokens would take this model many minutes."""
    folder = save_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=49152, max_position_embeddings=500_000)
    AutoTokenizer.from_pretrained(smol).save_pretrained(folder)
    return folder


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def last_event(server, interrupt):
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        lines = response.iter_lines()
        next(lines)
        interrupt()
        return json.loads([line for line in lines if line][-1].removeprefix("data: "))


def test_ctrl_c_ends_streams_with_an_error_and_leaves_nothing_behind(tmp_path, folder):
    with Server(tmp_path, folder) as server:
        children = server.wait_until_ready().children
        assert sorted(child.cmdline()[3] for child in children) == ["freetoken.scheduler", "freetoken.tokenizer"]
        sockets = Path(children[0].cmdline()[-1])
        assert sockets.stat().st_mode & 0o077 == 0
        event = last_event(server, lambda: os.killpg(server.process.pid, signal.SIGINT))
        assert "shutting down" in event["error"]["message"]
        assert server.process.wait(30) == 0
    assert gone(children)
    assert not sockets.exists()
    assert "Traceback" not in server.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_while_loading_leaves_no_process(tmp_path, folder, number):
    with Server(tmp_path, folder) as server:
        children = eventually(lambda: len(server.children) == 2 and server.children)
        os.killpg(server.process.pid, number)
        server.process.wait(30)
        assert eventually(lambda: gone(children))
    assert "Traceback" not in server.log


def test_a_download_can_be_interrupted_and_health_answers_meanwhile(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub, socket.create_server(("127.0.0.1", 0)) as spare:
        port, endpoint = spare.getsockname()[1], f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        spare.close()
        silent_hub.settimeout(60)
        with Server(tmp_path, "some/model", "--port", port, HF_ENDPOINT=endpoint) as server, silent_hub.accept()[0]:
            assert httpx.get(f"http://127.0.0.1:{port}/health", timeout=60).status_code == 503
            children = server.children
            os.killpg(server.process.pid, signal.SIGINT)
            assert server.process.wait(30) == 0
    assert children
    assert gone(children)


def test_a_dead_scheduler_ends_streams_and_the_server(tmp_path, folder):
    with Server(tmp_path, folder) as server:
        children = server.wait_until_ready().children
        scheduler = next(child for child in children if "freetoken.scheduler" in child.cmdline())
        assert "scheduler process has died" in last_event(server, scheduler.kill)["error"]["message"]
        assert server.process.wait(30) == 1
    assert gone(children)


def test_a_client_that_leaves_gives_up_its_seat(tmp_path, folder):
    with Server(tmp_path, folder, "--max-num-seqs", 1, "--kv-cache-tokens", 500_000) as server:
        server.wait_until_ready()
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            next(response.iter_lines())
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=ENDLESS, timeout=0.5)
        assert server.whole(prompt="Hi", max_tokens=2)["usage"]["completion_tokens"] == 2
    assert "Traceback" not in server.log


def test_flags_come_from_the_environment_too(tmp_path, folder):
    env = {"FREETOKEN_MODEL": str(folder), "FREETOKEN_SERVED_MODEL_NAME": "pet", "FREETOKEN_MAX_MODEL_LEN": "40"}
    with Server(tmp_path, "--drafter", "none", **env) as server:
        reply = server.wait_until_ready().whole(model="pet", **ENDLESS, logit_bias={"260": 100})
        assert (reply["model"], reply["usage"]["total_tokens"], reply["timings"]["draft_n"]) == ("pet", 40, 0)
        refusal = server.post(model="other", prompt="Hi")
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (404, "model_not_found")


def assert_fails_in_one_line(tmp_path, args, cause):
    with Server(tmp_path, *args) as server:
        assert server.process.wait(120) == 1
    (error,) = [line for line in server.log.splitlines() if " INFO " not in line]
    assert cause in error


def test_start_up_failures_are_one_line(tmp_path, folder, tiny):
    assert_fails_in_one_line(tmp_path, ["/no/such/folder"], "neither a folder nor a model")
    assert_fails_in_one_line(tmp_path, [folder, "--max-model-len", 10**6], "more than the model's")
    assert_fails_in_one_line(tmp_path, [tiny], "tokenizer")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_fails_in_one_line(tmp_path, [folder, "--port", taken.getsockname()[1]], "already in use")


def test_a_draft_model_serves_if_its_vocabulary_is_only_padded_differently(tmp_path, folder):
    draft = save_tiny_llama(tmp_path / "draft", vocab_size=49216)
    AutoTokenizer.from_pretrained(folder).save_pretrained(draft)
    with Server(tmp_path, folder, "--draft-model", draft, "--drafter", "model", "--quantization", "int8") as server:
        reply = server.wait_until_ready().whole(prompt="Hi", logit_bias={"260": 100})
    assert reply["timings"]["draft_n_accepted"] == 12
    assert "(int8, " in server.log


def test_a_draft_model_with_other_tokens_is_refused_with_the_first_of_them(tmp_path, folder):
    draft, tokenizer = save_tiny_llama(tmp_path / "draft", vocab_size=49216), AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(draft)
    cause = "49152, is missing in the model but '<extra>' in the draft model"
    assert_fails_in_one_line(tmp_path, [folder, "--draft-model", draft, "--max-model-len", 99], cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--drafter none --draft-tokens 3", "needs a drafter"),
        ("--drafter model", "needs --draft-model"),
        ("--drafter lookup --draft-model x", "would not use it"),
        ("--drafter self --quantization int4", "no faster"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(flags, cause):
    result = CliRunner().invoke(app, ["serve", "/no/such/folder", "--port", "0", *flags.split()])
    assert result.exit_code == 2
    assert cause in result.stderr


def test_the_front_end_imports_no_torch():
    code = "import sys, freetoken.cli, freetoken.launch, freetoken.server.app; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fastapi" in modules
    assert "torch" not in modules
