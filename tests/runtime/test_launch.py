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
from tests.support.faults import injecting
from tests.support.models import save_tiny_llama
from tests.support.server import ENDLESS, Server, eventually, free_port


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


def test_ctrl_c_ends_streams_with_an_error_and_leaves_nothing_behind(tmp_path, endless):
    with Server(tmp_path, endless) as server:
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
def test_a_signal_while_loading_leaves_no_process(tmp_path, endless, number):
    with Server(tmp_path, endless) as server:
        children = eventually(lambda: len(server.children) == 2 and server.children)
        os.killpg(server.process.pid, number)
        server.process.wait(30)
        assert eventually(lambda: gone(children))
    assert "Traceback" not in server.log


def test_a_download_can_be_interrupted_and_health_answers_meanwhile(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        port, endpoint = free_port(), f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        silent_hub.settimeout(60)
        with Server(tmp_path, "some/model", "--port", port, HF_ENDPOINT=endpoint) as server, silent_hub.accept()[0]:
            assert httpx.get(f"http://127.0.0.1:{port}/health", timeout=60).status_code == 503
            children = server.children
            os.killpg(server.process.pid, signal.SIGINT)
            assert server.process.wait(30) == 0
    assert children
    assert gone(children)


@pytest.mark.parametrize("role", ["scheduler", "tokenizer"])
@pytest.mark.parametrize(("number", "fate"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "stalled")])
def test_a_child_that_dies_or_stalls_ends_requests_health_and_the_server(tmp_path, endless, role, number, fate):
    with Server(tmp_path, endless, "--stall-timeout", 2) as server:
        children, whole = server.wait_until_ready().children, server.send(**ENDLESS)
        event = last_event(server, lambda: server.child(role).send_signal(number))
        assert server.http.get("/health").status_code == 503
        assert f"{role} process has {fate}" in event["error"]["message"]
        assert whole.recv(99).startswith(b"HTTP/1.1 503")
        assert server.process.wait(30) == 1
    assert gone(children)
    assert "Traceback" not in server.log


def test_sigterm_lets_short_requests_finish_and_ends_the_rest_with_an_error(tmp_path, endless):
    with Server(tmp_path, endless, "--drain-timeout", 4) as server:
        scheduler = server.wait_until_ready().child("scheduler")
        half_sent = server.connect()
        half_sent.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        chat = {"input": "Hi", "messages": [{"role": "user", "content": "Hi"}], "stream": True, "ignore_eos": True}
        whole = server.send(**ENDLESS)
        others = [server.http.stream("POST", path, json=chat) for path in ("/v1/responses", "/v1/messages")]

        def drain():
            scheduler.suspend()
            with server.http.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}) as short:
                for process in (*server.children, server.process):  # as systemd does
                    process.terminate()
                eventually(lambda: server.http.get("/health").status_code == 503)
                assert server.post(prompt="Hi").status_code == 503
                scheduler.resume()
                assert short.read().endswith(b"[DONE]\n\n")

        with others[0] as responses, others[1] as messages:
            assert "shutting down" in last_event(server, drain)["error"]["message"]
            for stream in (responses, messages):
                assert stream.read().split(b"\n\n")[-2].startswith(b"event: error\n")
        assert whole.recv(99).startswith(b"HTTP/1.1 503")
        assert server.process.wait(30) == 0
    assert "Traceback" not in server.log


def test_no_child_outlives_a_killed_parent_and_a_restart_works_at_once(tmp_path, endless):
    with Server(tmp_path, endless, "--tokenizer-workers", 2) as server:
        children, busy = server.wait_until_ready().children, server.send(**ENDLESS, stream=True)
        busy.recv(99)
        server.process.kill()
        server.process.wait(30)
    with Server(tmp_path, endless, "--port", server.http.base_url.port) as again:
        assert eventually(lambda: gone(children), seconds=5)
        assert again.wait_until_ready().whole(prompt="Hi", max_tokens=1)


def test_a_log_that_nobody_reads_stops_nothing(endless):
    command = [sys.executable, "-m", "freetoken", "serve", endless, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pipesize=4096) as process:
        try:
            url = next(line for line in process.stderr if "Serving" in line).split(" at ")[1].split()[0]
            with httpx.Client(timeout=30) as client:
                for _ in range(100):
                    assert client.post(f"{url}/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).is_success
        finally:
            process.terminate()
        assert process.wait(30) == 0


def test_flags_come_from_the_environment_too(tmp_path, endless):
    env = {"FREETOKEN_MODEL": str(endless), "FREETOKEN_SERVED_MODEL_NAME": "pet", "FREETOKEN_MAX_MODEL_LEN": "40"}
    with Server(tmp_path, "--drafter", "none", **env) as server:
        reply = server.wait_until_ready().whole(model="pet", **ENDLESS, logit_bias={"260": 100})
        assert (reply["model"], reply["usage"]["total_tokens"], reply["timings"]["draft_n"]) == ("pet", 40, 0)
        refusal = server.post(model="other", prompt="Hi")
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (404, "model_not_found")


def assert_fails_in_one_line(tmp_path, args, cause, **env):
    with Server(tmp_path, *args, **env) as server:
        assert server.process.wait(120) == 1
    (error,) = [line for line in server.log.splitlines() if " INFO " not in line]
    assert cause in error


def test_start_up_failures_are_one_line(tmp_path, endless, tiny):
    assert_fails_in_one_line(tmp_path, ["/no/such/folder"], "neither a folder nor a model")
    assert_fails_in_one_line(tmp_path, [endless, "--max-model-len", 10**6], "more than the model's")
    assert_fails_in_one_line(tmp_path, [tiny, "--tokenizer-workers", 2], "tokenizer")
    assert_fails_in_one_line(tmp_path, [endless, "--kv-cache-tokens", 10**13], "not enough memory")
    assert_fails_in_one_line(
        tmp_path, [endless], "loading the model failed: OSError: disk on fire", **injecting("load")
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_fails_in_one_line(tmp_path, [endless, "--port", taken.getsockname()[1]], "already in use")


def test_a_draft_model_serves_if_its_vocabulary_is_only_padded_differently(tmp_path, endless):
    draft = save_tiny_llama(tmp_path / "draft", vocab_size=49216)
    AutoTokenizer.from_pretrained(endless).save_pretrained(draft)
    with Server(tmp_path, endless, "--draft-model", draft, "--drafter", "model", "--quantization", "int8") as server:
        reply = server.wait_until_ready().whole(prompt="Hi", logit_bias={"260": 100})
    assert reply["timings"]["draft_n_accepted"] == 12
    assert "(int8, " in server.log


def test_a_draft_model_with_other_tokens_is_refused_with_the_first_of_them(tmp_path, endless):
    draft, tokenizer = save_tiny_llama(tmp_path / "draft", vocab_size=49216), AutoTokenizer.from_pretrained(endless)
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(draft)
    cause = "49152, is missing in the model but '<extra>' in the draft model"
    assert_fails_in_one_line(tmp_path, [endless, "--draft-model", draft, "--max-model-len", 99], cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--drafter none --draft-tokens 3", "needs a drafter"),
        ("--drafter model", "needs --draft-model"),
        ("--drafter lookup --draft-model x", "would not use it"),
        ("--drafter self --quantization int4", "no faster"),
        ("--allowed-origins example.com", "like https://"),
        ("--api-key=", "must not be empty"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(flags, cause):
    result = CliRunner().invoke(app, ["serve", "/no/such/folder", "--port", "0", *flags.split()])
    assert result.exit_code == 2
    assert cause in result.stderr


def test_the_front_end_imports_no_torch():
    code = "import sys, freetoken.cli, freetoken.runtime.launch, freetoken.server.app; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fastapi" in modules
    assert "torch" not in modules


def test_a_child_whose_folder_went_with_its_parent_ends_quietly(tmp_path):
    never_watching = "import threading; threading.Thread.start = lambda _: None"
    child = "from freetoken.runtime.child import run_child; run_child(lambda _, post: open(post.heartbeat))"
    code = f"{never_watching}; {child}"
    command = [sys.executable, "-c", code, "{}", "child", tmp_path / "gone"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")
