"""Two replicas behind the real vllm-router, started with the flags that docker/ gives it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.server import Server, eventually, free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the router is installed only on Linux")

DOCKER = Path(__file__).parents[2] / "docker"
CHAT = "/v1/chat/completions"
# With tools, the router has no way to learn a prompt's tokens but /render.
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, endless):
    with (
        Server(tmp_path_factory.mktemp("replica"), endless) as first,
        Server(tmp_path_factory.mktemp("replica"), endless, "--threads", 2, "--drafter", "self") as second,
    ):
        yield [first.wait_until_ready(), second.wait_until_ready()]


@pytest.fixture(scope="module")
def router(replicas):
    program, *flags = json.loads(
        re.search(r'\["vllm-router".*', (DOCKER / "Dockerfile").read_text().replace("\\\n", ""))[0]
    )
    flags += yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["router"]["command"]
    urls, port = (replica.url for replica in replicas), free_port()
    flags = [next(urls) if flag.startswith("http://") else flag for flag in flags]
    flags += ["--host", "127.0.0.1", "--port", str(port), "--prometheus-port", str(free_port())]

    def ready():
        assert process.poll() is None
        try:
            return client.get("/readiness").json()["healthy_workers"] == 2
        except httpx.TransportError:
            return False

    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120)
    with subprocess.Popen([Path(sys.executable).with_name(program), *flags]) as process:
        try:
            eventually(ready)
            yield client
        finally:
            process.kill()


def ask(client, messages, **fields):
    response = client.post(CHAT, json={"messages": messages, "max_tokens": 8} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_conversation_stays_with_its_cache_though_the_other_replica_is_idle(router, replicas):
    def answered():
        return [replica.metrics().get(("freetoken_requests_total", "completed"), 0) for replica in replicas]

    def turn(messages):
        before, reply = answered(), ask(router, messages, tools=TOOLS)
        return [now - then for now, then in zip(answered(), before, strict=True)].index(1), reply["usage"]

    messages = [{"role": "user", "content": "Tell me of rivers. " * 40}]
    home, usage = turn(messages)
    endless = {"messages": messages, "tools": TOOLS, "ignore_eos": True, "stream": True}
    with router.stream("POST", CHAT, json=endless):
        assert eventually(lambda: replicas[home].load()[0])
        for number in range(3):
            stranger, _ = turn([{"role": "system", "content": f"{number} is new. " * 99}, *messages])
            messages += [{"role": "assistant", "content": "They flow."}, {"role": "user", "content": "Go on."}]
            earlier, (replica, usage) = usage["prompt_tokens"], turn(messages)
            assert (replica, stranger) == (home, 1 - home)
            assert usage["prompt_tokens_details"]["cached_tokens"] >= earlier // 16 * 16


def test_a_seed_gives_one_text_from_either_replica_and_through_the_router(router, replicas):
    messages, fields = [{"role": "user", "content": "Hi"}], {"temperature": 0.8, "max_tokens": 40, "speculation": 3}
    replies = [ask(client, messages, seed=7, **fields) for client in (router, *(each.http for each in replicas))]
    assert len({reply["choices"][0]["message"]["content"] for reply in replies}) == 1
    assert all(reply["timings"]["draft_n_accepted"] for reply in replies)
    assert ask(router, messages, seed=8, **fields)["choices"] != replies[0]["choices"]


def test_bad_requests_shut_no_replica_out(router):
    messages = [{"role": "user", "content": "Hi"}]
    for _ in range(8):
        assert router.post(CHAT, json={"messages": messages, "speculation": 99}).status_code == 400
    assert ask(router, messages)["choices"]


def test_the_manifests_flags_are_the_routers():
    from vllm_router.launch_router import parse_router_args

    _, deployment, *_ = yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
    parsed = parse_router_args(deployment["spec"]["template"]["spec"]["containers"][0]["args"])
    assert (parsed.service_discovery, parsed.selector) == (True, {"app": "freetoken"})


def test_requests_succeed_after_the_replica_with_their_cache_is_killed(router, replicas):
    messages = [{"role": "user", "content": "Tell me of mountains. " * 40}]
    before = [replica.metrics()["freetoken_prompt_tokens_total"] for replica in replicas]
    expected = ask(router, messages, seed=1)["choices"]
    (victim,) = (
        each for each, n in zip(replicas, before, strict=True) if each.metrics()["freetoken_prompt_tokens_total"] > n
    )
    victim.process.kill()
    victim.process.wait(30)
    assert [ask(router, messages, seed=1)["choices"] for _ in range(5)] == [expected] * 5
