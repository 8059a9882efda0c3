"""Requests that are too large, and a KV cache that is very small."""

import asyncio
import json
import os
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from freetoken.errors import RequestError
from freetoken.message import AcceptedMsg, ReadyMsg, SamplingParams, TokenizeMsg
from freetoken.runtime import limits
from freetoken.server.engine_client import Engine
from freetoken.server.metrics import Metrics
from tests.support.server import Server

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("small"), endless, "--kv-cache-tokens", 128, "--tokenizer-workers", 2
    ) as running:
        yield running.wait_until_ready()
    assert "ERROR" not in running.log


def peak_bytes(server):
    def peak(pid):
        return next(
            int(line.split()[1]) for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "VmHWM" in line
        )

    return 1024 * sum(map(peak, [server.process.pid, *(child.pid for child in server.children)]))


@pytest.mark.parametrize(
    ("megabytes", "chunked", "status"), [(20, False, 413), (20, True, 413), (8, False, 400)], ids=["20", "chunked", "8"]
)
def test_a_huge_prompt_is_refused_in_little_memory(server, megabytes, chunked, status):
    body, before = json.dumps({"prompt": "word " * (megabytes * 200_000)}).encode(), peak_bytes(server)
    response = server.http.post(TEXT, content=iter([body]) if chunked else body)
    assert response.status_code == status
    assert response.json()["error"]["code"] == {413: "request_too_large", 400: "context_length_exceeded"}[status]
    assert peak_bytes(server) - before < 100e6


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (TEXT, {"n": 129}, 400, "128"),
        (TEXT, {"prompt": ["a"] * 257}, 400, "256"),
        (TEXT, {"prompt": ["a"] * 33, "n": 128}, 400, "4096 choices"),
        (TEXT, {"n": 128, "cache_salt": "a" * 2**23}, 413, "too large to copy"),
        (TEXT, {"unknown": [[]] * limits.BODY_MARKS}, 413, "brackets"),
        (TEXT, {"structured_outputs": dict.fromkeys(map(str, range(999)), 1)}, 400, "too many"),
        (TEXT, {"stop": ["a"] * 257}, 400, "256"),
        (TEXT, {"stop": "a" * 1025}, 400, "1024"),
        (TEXT, {"structured_outputs": {"regex": "a" * (limits.SCHEMA_CHARACTERS + 1)}}, 400, "longer than"),
        (TEXT, {"unknown": json.loads("[" * 201 + "]" * 201)}, 400, "recursion limit"),
        (CHAT, {"tools": [{"function": {"name": "f", "description": "a" * limits.SCHEMA_CHARACTERS}}]}, 400, "longer"),
        (CHAT, {"messages": [HI] * (limits.MESSAGES + 1)}, 400, "20000"),
        (CHAT, {"messages": [HI | {"content": "<|im_end|>" * 500_000}]}, 400, "prompt is too long"),
        (TEXT, {"prompt": [1] * 128}, 400, "prompt is too long: 128 tokens > 127 maximum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_past_a_limit_is_refused(server, path, body, status, cause):
    response = server.post(path, **{"prompt": "Hi", "messages": [HI]} | body)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True)


def test_what_is_at_the_limits_is_served(server):
    stops = [f"{index:1024}" for index in range(256)]
    reply = server.whole(prompt="Hi", n=128, max_tokens=1, stop=stops, unknown=json.loads("[" * 199 + "]" * 199))
    assert reply["usage"]["completion_tokens"] == 128


def test_a_bias_of_nothing_but_mistakes_costs_no_more_than_one(server):
    before = peak_bytes(server)
    assert server.post(prompt="Hi", logit_bias={f"x{index}": "" for index in range(100_000)}).status_code == 400
    assert peak_bytes(server) - before < 50e6


def test_an_early_refusal_reaches_a_client_that_closes_its_connections(server):
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.urlopen(server.url + TEXT, b" " * 20_000_000)


def test_an_offer_of_http_2_loses_no_body(server):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert server.http.post("/tokenize", json={"prompt": "Hi"}, headers=headers).json()["count"] == 1


def test_once_large_requests_fill_their_memory_only_small_ones_are_taken():
    async def scenario():
        engine = Engine(
            lambda messages: None, Metrics("model"), num_tokenizer_workers=1, max_open_requests=9, queue_timeout_s=60
        )
        engine.deliver([ReadyMsg(9, 9, "")])
        small, large = (TokenizeMsg(0, ["Hi"], SamplingParams(), n=n) for n in (1, 2))
        first = engine.submit(large)
        engine.deliver([AcceptedMsg(first.uid, 1, limits.HELD_BYTES + 1)])
        with pytest.raises(RequestError, match="too many large"):
            engine.submit(large)
        engine.submit(small)
        engine.abort(first)
        engine.submit(large)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "start", [b"", b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"], ids=["headers", "trailers"]
)
def test_endless_headers_are_refused(server, start):
    with server.connect() as client, pytest.raises(ConnectionError):
        client.sendall(b"POST /tokenize HTTP/1.1\r\n" + start)
        for _ in range(10_000):
            client.sendall(b"a: " + b"a" * 10_000 + b"\r\n")


def test_replies_go_on_while_megabytes_are_tokenized(server):
    with ThreadPoolExecutor() as pool:
        long, served = pool.submit(server.whole, "/tokenize", prompt="several lengthy statements " * 80_000), 0
        while not long.done():
            served += len(server.chunks(prompt="Hi", max_tokens=2)) > 0
    assert long.result()["count"] == 240_001
    assert served > 5


def test_in_a_tiny_pool_every_request_finishes_with_the_same_bits_on_either_tokenizer(server):
    def reply(seed, speculation):
        sampled = {"temperature": 1, "seed": seed, "top_k": 3, "logit_bias": {"260": 9, "261": 9}, "logprobs": 1}
        return server.whole(prompt=[seed + 20] * 9, max_tokens=999, ignore_eos=True, speculation=speculation, **sampled)

    alone = [reply(seed, False) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(reply, range(6), [32] * 6))
    assert [each["choices"] for each in together] == [each["choices"] for each in alone]
    assert {each["usage"]["total_tokens"] for each in together} == {128}
    accepted, drafted = (sum(each["timings"][name] for each in together) for name in ("draft_n_accepted", "draft_n"))
    assert 0 < accepted < drafted
    assert server.metrics()["freetoken_preemptions_total"]
    assert sorted(child.cmdline()[-2] for child in server.children) == ["scheduler", "tokenizer0", "tokenizer1"]


def test_schemathesis_finds_no_5xx(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--mode", "all"]
    command += ["--checks", "not_a_server_error,status_code_conformance", "--phases", "examples,fuzzing"]
    command += ["--max-examples", os.getenv("FUZZ_EXAMPLES", "15"), "--seed", "0", "--suppress-health-check", "all"]
    before = server.metrics()
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for status in ("200", "400"):
        key = ("freetoken_http_responses_total", status)
        assert server.metrics()[key] - before.get(key, 0) > 20
