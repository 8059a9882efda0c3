import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from benchmark.chart import draw
from freetoken.cli import app

TEXT_CHUNKS = [{"choices": [{"delta": {"content": "a\u2028b"}}]}] * 4
USAGE_CHUNK = {"choices": [], "usage": {"completion_tokens": 7}}


def bench(*args):
    return CliRunner().invoke(app, ["bench", *map(str, args)])


@pytest.fixture
def peer():
    """A mock server that rejects `cache_salt`, streams `chunks`, and records each request's model and key in `seen`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "cache_salt" in body:
                return self.answer(400, "unknown field")
            http.seen.append((body["model"], self.headers["Authorization"]))
            events = [json.dumps(chunk, ensure_ascii=False) for chunk in http.chunks] + ["[DONE]"]
            self.answer(200, "".join(f"data: {event}\r\n\r\n" for event in events), "text/event-stream")

        def answer(self, status, text, content_type="application/json"):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.url = f"http://127.0.0.1:{http.server_port}"
        http.chunks = [*TEXT_CHUNKS, USAGE_CHUNK]
        http.seen = []
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield http
        http.shutdown()


def test_servers_are_compared_at_each_concurrency(server, peer, caplog):
    servers = ["--url", f"ours={server.url}", "--url", f"{peer.url}/v1", "--api-key", "k"]
    result = bench(*servers, "--per-task", 1, "--max-tokens", 12, "--concurrency", 1, "--concurrency", 3, "--json")
    ours, theirs, ours_concurrent, theirs_concurrent = json.loads(result.stdout)["results"]

    assert ours["server"] == "ours"
    assert ours["requests"] == 5
    assert ours["tokens"] == 60
    assert ours_concurrent["concurrency"] == 3
    assert list(ours["decode_tok_s_by_task"]) == ["chat", "code", "math", "summary", "edit"]
    assert ours["tokens_per_step"] > 1
    assert 0 < ours["first_token_s"]["p50"] < ours["latency_s"]["p50"] <= ours["latency_s"]["p99"]

    assert theirs["tokens"] == 35
    assert theirs["tokens_per_step"] == 2  # 6 tokens in the 3 chunks after the first
    assert theirs_concurrent["requests"] == 6
    assert peer.seen == [("theirs", "Bearer k")] * (1 + 5 + 6)  # the warm-up, and the two concurrencies
    assert caplog.text.count("refuses cache_salt") == 1


def test_server_and_task_names_are_not_read_as_markup(peer, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"category": "[/b] :star:", "turns": ["a"]}\n"b"\n')
    result = bench("--url", f"[red]x={peer.url}", "--url", peer.url, "--prompts", tmp_path / "p.jsonl")
    assert result.exit_code == 0
    for text in ("[red]x", "[/b] :star:", "2 requests, 1 at a time", "8 requests, 4 at a time"):
        assert text in result.stdout
    assert re.search(r"\(\d+\.\d\dx\)", result.stdout)


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [(TEXT_CHUNKS, "ends with its usage"), ([{"choices": [3]}], "ends with its usage"), ([{"error": "died"}], "died")],
)
def test_a_stream_that_cannot_be_counted_is_explained(peer, caplog, chunks, cause):
    peer.chunks = chunks
    assert bench("--url", peer.url).exit_code == 1
    assert cause in caplog.text


def test_the_charts_bars_are_to_scale():
    svg = draw("title", {"ours": {"chat": 60}, "theirs": {"chat": 30}})
    bars = svg.findall("rect[@x='90'][@height='13']")
    assert [int(bar.get("width")) for bar in bars] == [580, 290]
