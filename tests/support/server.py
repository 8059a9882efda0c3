"""A real `freetoken serve`, on a free loopback port."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import uuid

import anthropic
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

ENDLESS = {"prompt": "Hi", "max_tokens": 10**6, "ignore_eos": True}


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


class Server:
    def __init__(self, folder, *args, program=(sys.executable, "-m", "freetoken"), **env):
        self._log = folder / "server.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*program, "serve", "--port", "0", "--device", "cpu", *map(str, args)],
                stdout=log,
                stderr=log,
                env=os.environ | {"FREETOKEN_THREADS": "1"} | env,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(30)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, role):
        return next(child for child in self.children if f"freetoken.{role}" in child.cmdline())

    def wait_until_ready(self):
        eventually(lambda: "Serving" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"Serving .* at (\S+)", self.log)[1]
        self.http = httpx.Client(base_url=self.url, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)
        return self

    def metrics(self):
        """By name, and by the name and a label's value."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        labelled = {(each.name, *each.labels.values()): each.value for each in samples}
        return {each.name: each.value for each in samples} | labelled

    def load(self):
        """Choices running and waiting."""
        metrics = self.metrics()
        return metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]

    def connect(self):
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(("127.0.0.1", self.http.base_url.port))
        return client

    def send(self, times=1, **body):
        """A completion on a bare socket, which reads nothing until it is told to."""
        client, content = self.connect(), json.dumps(body).encode()
        client.sendall(
            b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content) * times
        )
        return client

    def post(self, path="/v1/completions", **body):
        """Greedy, with four drafts a step and nothing cached, unless the body says otherwise."""
        return self.http.post(path, json={"temperature": 0, "speculation": 4, "cache_salt": uuid.uuid4().hex} | body)

    def whole(self, path="/v1/completions", **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, path="/v1/completions", **body):
        *events, done, rest = self.post(path, stream=True, **body).text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]
