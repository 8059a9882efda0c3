"""Runs a real `freetoken serve` on a free loopback port."""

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
from httpx_sse import EventSource
from prometheus_client.parser import text_string_to_metric_families

# A completion that runs until it is aborted.
ENDLESS = {"prompt": "Hi", "max_tokens": 10**6, "ignore_eos": True}


def eventually(condition, seconds=120):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def sse_events(response):
    """The server-sent events of a response, without its comments."""
    return list(EventSource(response).iter_sse())


def sse_json(response):
    """The JSON payload of each server-sent event, without OpenAI's final [DONE]."""
    return [event.json() for event in sse_events(response) if event.data != "[DONE]"]


class Server:
    """Writes its log to `folder`. `args` are command-line arguments, and `env` are environment variables."""

    def __init__(self, folder, *args, program=(sys.executable, "-m", "freetoken"), **env):
        self._log_path = folder / "server.log"
        with self._log_path.open("w") as log:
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
        return self._log_path.read_text()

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

    def metric_samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metrics(self):
        """Each sample's value, under its name and also under the tuple (name, *label values)."""
        values = {}
        for sample in self.metric_samples():
            values[sample.name] = sample.value
            values[sample.name, *sample.labels.values()] = sample.value
        return values

    def metric_by_label(self, name):
        """The values of a metric that has one label, keyed by that label's value."""
        values = {}
        for sample in self.metric_samples():
            if sample.name == name:
                (label_value,) = sample.labels.values()
                values[label_value] = sample.value
        return values

    def queue_lengths(self):
        """The numbers of running and of waiting sequences."""
        metrics = self.metrics()
        return metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]

    def connect(self):
        """Open a raw socket. Its receive buffer is small, so the server soon notices when it is not read."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(("127.0.0.1", self.http.base_url.port))
        return client

    def send_raw(self, times=1, **body):
        """Send a completion request `times` times on one raw socket, and return the socket without reading it."""
        content = json.dumps(body).encode()
        request = b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content)
        client = self.connect()
        client.sendall(request * times)
        return client

    def post(self, path="/v1/completions", **body):
        """By default the request is greedy, drafts four tokens per step, and shares no cache with any other."""
        defaults = {"temperature": 0, "speculation": 4, "cache_salt": uuid.uuid4().hex}
        return self.http.post(path, json=defaults | body)

    def post_json(self, path="/v1/completions", **body):
        """The JSON response of a request that must succeed."""
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream_chunks(self, path="/v1/completions", **body):
        """The chunks of an OpenAI-style stream that must succeed."""
        response = self.post(path, stream=True, **body)
        assert response.text.endswith("\n\ndata: [DONE]\n\n")
        return [event.json() for event in sse_events(response)[:-1]]
