"""One request's trouble is its own, and so is one client's."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import server as support
from tests.support.faults import SLOW_TOKEN, UNLUCKY_PROMPT, injecting
from tests.support.server import Server, eventually

POISON = 666
ENDLESS = support.ENDLESS | {"logit_bias": {POISON: -100}}  # or it would sample that in the end, and fail
TEMPLATE = "{% for m in messages %}{{ 1 / 0 if m.content == 'boom' else m.content }}{% endfor %}"
REPEATING = {"prompt": "Hi", "logit_bias": {"260": 100}, "max_tokens": 20}


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    folder = shutil.copytree(endless, tmp_path_factory.mktemp("faulty") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(weights, folder / "model.safetensors")
    (folder / "own.jinja").write_text(TEMPLATE)
    flags = ["--max-num-seqs", 2, "--max-queue", 1, "--queue-timeout", 5, "--client-timeout", 2, "--stall-timeout", 2]
    flags += ["--kv-cache-tokens", 500_000, "--chat-template", folder / "own.jinja", "--drafter", "lookup"]
    with Server(folder, folder, *flags, **injecting("requests")) as running:
        yield running.wait_until_ready()


@pytest.fixture(autouse=True)
def all_is_given_back(server):
    yield
    eventually(lambda: server.load() == (0, 0) and server.metrics()["vllm:kv_cache_usage_perc"] == 0, seconds=30)
    assert server.whole(**REPEATING)["timings"]["draft_n_accepted"]
    errors = [line for line in server.log.splitlines() if " ERROR " in line]
    assert all(re.search("not finite|failed: ValueError|A drafter failed", line) for line in errors)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "boom"}]}, 400, "division by zero"),
        ("/v1/completions", {"prompt": [1, POISON, 2]}, 500, "not finite"),
        ("/v1/completions", {"prompt": UNLUCKY_PROMPT, "max_tokens": 10**6}, 500, "ValueError"),
        (
            "/v1/completions",
            {"prompt": "Hi", "structured_outputs": {"grammar": 'start: "a" <[49151]> /[a&&b]/'}},
            400,
            "grammar",
        ),
    ],
    ids=["template", "logits", "detokenizer", "grammar"],
)
def test_an_exception_fails_its_request_and_spares_the_one_beside_it(server, path, body, status, cause):
    with server.send(**ENDLESS):
        eventually(lambda: server.load() == (1, 0))
        response = server.post(path, **body)
        assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True)
        committed = eventually(lambda: server.load() == (1, 0) and server.metrics())["freetoken_committed_tokens_total"]
        assert eventually(lambda: server.metrics()["freetoken_committed_tokens_total"] > committed + 99, seconds=30)
    if status == 500:
        assert eventually(lambda: f"Request {response.headers['x-request-id']} failed" in server.log)
    assert "SECRET" not in server.log


def test_a_drafter_that_throws_is_logged_and_the_reply_is_the_same(server):
    lucky, unlucky = (server.whole(**REPEATING, logprobs=2, cache_salt=salt) for salt in ("lucky", "unlucky"))
    assert unlucky["choices"] == lucky["choices"]
    assert unlucky["timings"]["draft_n"] == 0 < lucky["timings"]["draft_n_accepted"]
    assert server.metrics()["freetoken_drafter_failures_total"] > 8
    assert eventually(lambda: 0 < server.log.count("A drafter failed") < 8)


def test_a_slow_prefill_is_no_stall_and_its_stream_has_comments_meanwhile(server):
    text = server.post(prompt=[SLOW_TOKEN] * 3, stream=True).text
    assert text.startswith(": keep-alive\n\n")
    assert text.endswith("[DONE]\n\n")


def test_a_laptops_sleep_is_no_stall(server):
    everything = [psutil.Process(server.process.pid), *server.children]
    with server.send(**ENDLESS):
        for process in everything:
            process.suspend()
        time.sleep(3)
        for process in everything:  # the watcher wakes first
            process.resume()
            time.sleep(0.2)
        assert server.http.get("/health").is_success


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_whether_decoding_prefilling_or_queued(server, stream):
    before = server.metrics()
    clients = []
    for prompt, load in [("Hi", (1, 0)), ([5] * 400_000, (2, 0)), ("Hi", (2, 1))]:
        clients.append(
            server.send(
                **ENDLESS | {"prompt": prompt, "stream": stream, "speculation": False, "logit_bias": {"0": 100}}
            )
        )
        eventually(lambda: server.load() == load)  # noqa: B023
    for load in [(2, 0), (1, 0), (0, 0)]:
        clients.pop().close()
        eventually(lambda: server.load() == load, seconds=4)  # noqa: B023
    after = eventually(
        lambda: (
            (m := server.metrics())["freetoken_cut_off_tokens_total"] > before["freetoken_cut_off_tokens_total"] and m
        )
    )
    assert after["freetoken_requests_total", "cut_off"] - before.get(("freetoken_requests_total", "cut_off"), 0) == 3
    assert after["freetoken_generated_tokens_total"] == before["freetoken_generated_tokens_total"]


def test_so_does_one_that_had_pipelined_its_requests(server):
    with server.send(times=2, **ENDLESS):
        eventually(lambda: server.load() == (1, 0))


def test_a_client_that_stops_reading_is_dropped(server):
    with server.send(**ENDLESS, stream=True, logprobs=20):
        eventually(lambda: server.load() == (1, 0))
        eventually(lambda: server.load() == (0, 0), seconds=30)


@pytest.mark.parametrize(
    "start", [b"", b"POST /v1/comp", b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9999\r\n\r\n{"], ids=len
)
def test_so_is_one_that_never_finishes_its_request_however_it_trickles(server, start):
    with server.connect() as client, pytest.raises(ConnectionError):
        client.sendall(start)
        for _ in range(100):
            time.sleep(0.2)
            client.sendall(b"l" if start else b"\r\n")


def test_a_full_queue_and_a_long_wait_are_429s_and_a_queued_stream_has_comments(server):
    with server.send(**ENDLESS), server.send(**ENDLESS), ThreadPoolExecutor() as pool:
        eventually(lambda: server.load() == (2, 0))
        queued = pool.submit(server.post, prompt="Hi", n=2, stream=True)
        eventually(lambda: server.load() == (2, 2))
        refusal = server.post(prompt="Hi")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert refusal.json()["error"]["code"] == "queue_full"
        comment, *_, last, _ = queued.result().text.split("\n\n")
        assert (comment, json.loads(last[6:])["error"]["code"]) == (": keep-alive", "queue_timeout")
        late = server.post(prompt="Hi")
        assert (late.status_code, late.headers["retry-after"], late.json()["error"]["code"]) == (
            429,
            "1",
            "queue_timeout",
        )
