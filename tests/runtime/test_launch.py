"""Starting and stopping real processes."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from httpx_sse import EventSource
from transformers import AutoTokenizer
from typer.testing import CliRunner

from freetoken.cli import app
from freetoken.client.connection import iter_chunks
from tests.support.faults import injecting
from tests.support.models import save_tiny_model
from tests.support.server import ENDLESS, Server, eventually, free_port


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def all_exited(processes):
    assert processes
    return all(has_exited(process) for process in processes)


def last_chunk_after(server, interrupt):
    """Call `interrupt` once an endless stream has begun, and return the chunk that ends the stream."""
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        chunks = iter_chunks(response)
        next(chunks)
        interrupt()
        return list(chunks)[-1]


def test_ctrl_c_ends_streams_with_an_error_and_leaves_nothing_behind(tmp_path, long_context_model):
    with Server(tmp_path, long_context_model) as server:
        children = server.wait_until_ready().children
        assert sorted(child.cmdline()[3] for child in children) == ["freetoken.scheduler", "freetoken.tokenizer"]
        socket_folder = Path(children[0].cmdline()[-1])
        assert socket_folder.stat().st_mode & 0o077 == 0
        chunk = last_chunk_after(server, lambda: os.killpg(server.process.pid, signal.SIGINT))
        assert "shutting down" in chunk["error"]["message"]
        assert server.process.wait(30) == 0
    assert all_exited(children)
    assert not socket_folder.exists()
    assert "Traceback" not in server.log


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_while_loading_leaves_no_process(tmp_path, long_context_model, signum):
    with Server(tmp_path, long_context_model) as server:
        eventually(lambda: len(server.children) == 2)
        children = server.children
        os.killpg(server.process.pid, signum)
        server.process.wait(30)
        assert eventually(lambda: all_exited(children))
    assert "Traceback" not in server.log


def test_a_download_can_be_interrupted_and_health_answers_meanwhile(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        port = free_port()
        endpoint = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        silent_hub.settimeout(60)
        with Server(tmp_path, "some/model", "--port", port, HF_ENDPOINT=endpoint) as server, silent_hub.accept()[0]:
            assert httpx.get(f"http://127.0.0.1:{port}/health", timeout=60).status_code == 503
            children = server.children
            os.killpg(server.process.pid, signal.SIGINT)
            assert server.process.wait(30) == 0
    assert all_exited(children)


@pytest.mark.parametrize("role", ["scheduler", "tokenizer"])
@pytest.mark.parametrize(("signum", "outcome"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "stalled")])
def test_a_child_that_dies_or_stalls_ends_requests_health_and_the_server(
    tmp_path, long_context_model, role, signum, outcome
):
    with Server(tmp_path, long_context_model, "--stall-timeout", 2) as server:
        children = server.wait_until_ready().children
        non_streaming = server.send_raw(**ENDLESS)
        chunk = last_chunk_after(server, lambda: server.child(role).send_signal(signum))
        assert server.http.get("/health").status_code == 503
        assert f"{role} process has {outcome}" in chunk["error"]["message"]
        assert non_streaming.recv(99).startswith(b"HTTP/1.1 503")
        assert server.process.wait(30) == 1
    assert all_exited(children)
    assert "Traceback" not in server.log


def test_sigterm_lets_short_requests_finish_and_ends_the_rest_with_an_error(tmp_path, long_context_model):
    with Server(tmp_path, long_context_model, "--drain-timeout", 4) as server:
        scheduler = server.wait_until_ready().child("scheduler")
        half_sent = server.connect()
        half_sent.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        chat = {"input": "Hi", "messages": [{"role": "user", "content": "Hi"}], "stream": True, "ignore_eos": True}
        non_streaming = server.send_raw(**ENDLESS)

        def drain():
            scheduler.suspend()  # so that the short request is still open when SIGTERM arrives
            with server.http.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}) as short:
                for process in (*server.children, server.process):  # as systemd does
                    process.terminate()
                eventually(lambda: server.http.get("/health").status_code == 503)
                assert server.post(prompt="Hi").status_code == 503
                scheduler.resume()
                assert short.read().endswith(b"[DONE]\n\n")

        with (
            server.http.stream("POST", "/v1/responses", json=chat) as responses,
            server.http.stream("POST", "/v1/messages", json=chat) as messages,
        ):
            assert "shutting down" in last_chunk_after(server, drain)["error"]["message"]
            for stream in (responses, messages):
                events = list(EventSource(stream).iter_sse())
                assert events[-1].event == "error"
        assert non_streaming.recv(99).startswith(b"HTTP/1.1 503")
        assert server.process.wait(30) == 0
    assert "Traceback" not in server.log


def test_no_child_outlives_a_killed_parent_and_a_restart_works_at_once(tmp_path, long_context_model):
    with Server(tmp_path, long_context_model, "--tokenizer-workers", 2) as server:
        children = server.wait_until_ready().children
        open_stream = server.send_raw(**ENDLESS, stream=True)
        open_stream.recv(99)
        server.process.kill()
        server.process.wait(30)
    with Server(tmp_path, long_context_model, "--port", server.http.base_url.port) as restarted:
        assert eventually(lambda: all_exited(children), seconds=5)
        assert restarted.wait_until_ready().post_json(prompt="Hi", max_tokens=1)


def test_an_unread_stderr_pipe_blocks_neither_requests_nor_shutdown(long_context_model):
    command = [sys.executable, "-m", "freetoken", "serve", long_context_model, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pipesize=4096) as process:
        try:
            ready_line = next(line for line in process.stderr if "Serving" in line)
            url = re.search(r" at (\S+)", ready_line)[1]
            with httpx.Client(timeout=30) as client:
                for _ in range(100):
                    assert client.post(f"{url}/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).is_success
        finally:
            process.terminate()
        assert process.wait(30) == 0


def test_flags_come_from_the_environment_too(tmp_path, long_context_model):
    env = {
        "FREETOKEN_MODEL": str(long_context_model),
        "FREETOKEN_SERVED_MODEL_NAME": "pet",
        "FREETOKEN_MAX_MODEL_LEN": "40",
    }
    with Server(tmp_path, "--drafter", "none", **env) as server:
        reply = server.wait_until_ready().post_json(model="pet", **ENDLESS, logit_bias={"260": 100})
        assert reply["model"] == "pet"
        assert reply["usage"]["total_tokens"] == 40
        assert reply["timings"]["draft_n"] == 0

        refusal = server.post(model="other", prompt="Hi")
        assert refusal.status_code == 404
        assert refusal.json()["error"]["code"] == "model_not_found"


def assert_fails_in_one_line(tmp_path, args, cause, **env):
    with Server(tmp_path, *args, **env) as server:
        assert server.process.wait(120) == 1
    (error,) = [line for line in server.log.splitlines() if " INFO " not in line]
    assert cause in error


def test_start_up_failures_are_one_line(tmp_path, long_context_model, tiny):
    assert_fails_in_one_line(tmp_path, ["/no/such/folder"], "neither a folder nor a model")
    assert_fails_in_one_line(tmp_path, [long_context_model, "--max-model-len", 10**6], "more than the model's")
    assert_fails_in_one_line(tmp_path, [tiny, "--tokenizer-workers", 2], "tokenizer")
    assert_fails_in_one_line(tmp_path, [long_context_model, "--kv-cache-tokens", 10**13], "not enough memory")
    assert_fails_in_one_line(
        tmp_path, [long_context_model], "loading the model failed: OSError: disk on fire", **injecting("load")
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_fails_in_one_line(tmp_path, [long_context_model, "--port", taken.getsockname()[1]], "already in use")


def test_a_draft_model_serves_if_its_vocabulary_is_only_padded_differently(tmp_path, long_context_model):
    draft = save_tiny_model(tmp_path / "draft", vocab_size=49216)
    AutoTokenizer.from_pretrained(long_context_model).save_pretrained(draft)
    with Server(
        tmp_path, long_context_model, "--draft-model", draft, "--drafter", "model", "--quantization", "int8"
    ) as server:
        reply = server.wait_until_ready().post_json(prompt="Hi", logit_bias={"260": 100})
    assert reply["timings"]["draft_n_accepted"] == 12
    assert "(int8, " in server.log


def test_a_draft_model_with_other_tokens_is_refused_with_the_first_mismatch(tmp_path, long_context_model):
    draft = save_tiny_model(tmp_path / "draft", vocab_size=49216)
    tokenizer = AutoTokenizer.from_pretrained(long_context_model)
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(draft)
    cause = "49152, is missing in the model but '<extra>' in the draft model"
    assert_fails_in_one_line(tmp_path, [long_context_model, "--draft-model", draft, "--max-model-len", 99], cause)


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


def test_an_orphaned_child_whose_folder_is_deleted_exits_without_a_traceback(tmp_path):
    code = """
import threading
from freetoken.runtime.child import run_child

threading.Thread.start = lambda self: None  # or else the thread that watches the parent could exit first
run_child(lambda settings, post: open(post.heartbeat))
"""
    command = [sys.executable, "-c", code, "{}", "child", tmp_path / "gone"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    assert result.returncode == 1
    assert result.stderr == b""
