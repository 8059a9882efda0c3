import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from benchmark.chart import draw
from freetoken.cli import app
from freetoken.client.bench import OWN_PROMPTS, Figures, Timing, spread
from freetoken.client.prompts import read_prompts

TEXT = [{"choices": [{"delta": {"content": "a\u2028b"}}]}] * 4
USAGE = {"choices": [], "usage": {"completion_tokens": 7}}


def bench(*args):
    return CliRunner().invoke(app, ["bench", *map(str, args)])


@pytest.fixture
def peer():
    """A strict server that knows only OpenAI's fields."""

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
        http.url, http.chunks, http.seen = f"http://127.0.0.1:{http.server_port}", [*TEXT, USAGE], []
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield http
        http.shutdown()


def test_servers_are_compared_at_each_concurrency(server, peer, caplog):
    servers = ["--url", f"ours={server.url}", "--url", f"{peer.url}/v1", "--api-key", "k"]
    result = bench(*servers, "--per-task", 1, "--max-tokens", 12, "--concurrency", 1, "--concurrency", 3, "--json")
    ours, theirs, ours_busy, theirs_busy = json.loads(result.stdout)["results"]
    assert (ours["server"], ours["requests"], ours["tokens"], ours_busy["concurrency"]) == ("ours", 5, 60, 3)
    assert list(ours["decode_tok_s_by_task"]) == ["chat", "code", "math", "summary", "edit"]
    assert ours["tokens_per_step"] > 1
    assert 0 < ours["first_token_s"]["p50"] < ours["latency_s"]["p50"] <= ours["latency_s"]["p99"]
    assert (theirs["tokens"], theirs["tokens_per_step"], theirs_busy["requests"]) == (35, 2, 6)
    assert peer.seen == [("theirs", "Bearer k")] * 12
    assert caplog.text.count("refuses cache_salt") == 1


def test_names_from_users_stay_text_in_the_table(peer, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"category": "[/b] :star:", "turns": ["a"]}\n"b"\n')
    result = bench("--url", f"[red]x={peer.url}", "--url", peer.url, "--prompts", tmp_path / "p.jsonl")
    assert result.exit_code == 0
    for text in ("[red]x", "[/b] :star:", "2 requests, 1 at a time", "8 requests, 4 at a time", "x)"):
        assert text in result.stdout


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [(TEXT, "ends with its usage"), ([{"choices": [3]}], "ends with its usage"), ([{"error": "died"}], "died")],
)
def test_a_stream_that_cannot_be_counted_is_explained(peer, caplog, chunks, cause):
    peer.chunks = chunks
    assert bench("--url", peer.url).exit_code == 1
    assert cause in caplog.text


def test_rates_leave_out_the_first_token():
    timings = [Timing("a", 11, 6, 1, 2, 2), Timing("a", 31, 11, 3, 4, 4), Timing("b", 81, 26, 2, 3, 3)]
    figures = Figures.of("x", 1, [*timings, Timing("c", 1, 1, 2, 2, 3)], seconds=12.4)
    assert figures.decode_tok_s_by_task == {"a": 20, "b": 80}
    assert (figures.decode_tok_s, figures.total_tok_s, figures.tokens_per_step) == pytest.approx((40, 10, 3))
    assert (figures.first_token_s["p50"], figures.latency_s["p50"]) == (2, 3)


def test_prompts_are_taken_evenly_and_the_tasks_take_turns():
    own = read_prompts(OWN_PROMPTS)
    assert spread(own[:5], 2) == [own[0], own[4], own[2]]


def test_the_charts_bars_are_to_scale():
    bars = draw("title", {"ours": {"chat": 60}, "theirs": {"chat": 30}}).findall("rect[@x='90'][@height='13']")
    assert [int(bar.get("width")) for bar in bars] == [580, 290]
