"""Load a server with concurrent streaming completions of random token ids, and print a line of JSON for each case.

Responses are read with httptools on one event loop, and only a stream's last chunk is parsed as JSON. httpx spends so
long on each chunk that it would be the bottleneck at hundreds of streams.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import time
import uuid
from dataclasses import asdict, dataclass, replace
from statistics import median
from typing import Any, Self

import httptools
import httpx
import uvloop

# The request fields that each option of a case adds.
OPTIONS: dict[str, dict[str, Any]] = {
    "sample": {"temperature": 0.8, "top_p": 0.9, "top_k": 0, "min_p": 0},  # servers differ in the last two defaults
    "logprobs": {"logprobs": 5},
    "penalties": {"presence_penalty": 0.5, "repetition_penalty": 1.1},
    "off": {"speculation": False},
    "draft4": {"speculation": 4},
}
_WARM_UP_TOKENS = 16  # of a prompt, and of a reply
_READ_SIZE = 1 << 16


class LoadError(Exception):
    """The server refused a request, or did not finish its reply."""


@dataclass(frozen=True)
class Case:
    """Streams that all start at once. They are greedy unless an option says otherwise."""

    num_streams: int
    input_len: int
    output_len: int
    options: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """From STREAMSxPROMPTxREPLY[,OPTION...], such as `16x64x256,sample`."""
        sizes, *options = text.split(",")
        if not re.fullmatch(r"[1-9]\d*x[1-9]\d*x[1-9]\d*", sizes):
            raise argparse.ArgumentTypeError(f"{sizes} is not three positive numbers, like 16x64x256")
        for option in options:
            if option not in OPTIONS:
                raise argparse.ArgumentTypeError(f"{option} is not one of {', '.join(OPTIONS)}")
        num_streams, input_len, output_len = map(int, sizes.split("x"))
        return cls(num_streams, input_len, output_len, tuple(options))

    def __str__(self) -> str:
        return ",".join([f"{self.num_streams}x{self.input_len}x{self.output_len}", *self.options])


@dataclass(frozen=True)
class LoadResult:
    seconds: float
    total_tok_s: float  # output tokens of all streams, over the wall time with prefill included
    decode_tok_s: float  # of the median stream, after its first token
    first_token_ms: float  # of the median stream
    accepted: int  # draft tokens of all streams
    drafted: int
    client_cpu_share: float  # of one core; near 1, the rates are this client's and not the server's


@dataclass(frozen=True)
class _Reply:
    num_tokens: int
    first_token_s: float
    decode_tok_s: float
    accepted: int
    drafted: int


def run_case(url: str, case: Case, vocab_size: int, seed: int = 0) -> LoadResult:
    """`seed` decides the prompts and the sampling noise, so two servers can be given the same work."""
    server = httpx.URL(url)
    rng = random.Random(seed)
    requests = [_encode_request(server, _request_body(case, vocab_size, rng)) for _ in range(case.num_streams)]

    async def stream_all() -> list[_Reply]:
        return await asyncio.gather(*(_stream(server, request) for request in requests))

    start = time.perf_counter()
    cpu_start = time.process_time()
    replies = uvloop.run(stream_all())
    seconds = time.perf_counter() - start
    cpu_seconds = time.process_time() - cpu_start

    for reply in replies:
        if reply.num_tokens != case.output_len:
            raise LoadError(f"a reply has {reply.num_tokens} tokens, not {case.output_len}")
    return LoadResult(
        seconds=round(seconds, 3),
        total_tok_s=round(case.num_streams * case.output_len / seconds, 1),
        decode_tok_s=round(median(reply.decode_tok_s for reply in replies), 1),
        first_token_ms=round(1000 * median(reply.first_token_s for reply in replies), 1),
        accepted=sum(reply.accepted for reply in replies),
        drafted=sum(reply.drafted for reply in replies),
        client_cpu_share=round(cpu_seconds / seconds, 2),
    )


def warm_up(url: str, case: Case, vocab_size: int) -> None:
    """Run a short form of the case, so that whatever the server compiles on first use is not timed."""
    input_len = min(case.input_len, _WARM_UP_TOKENS)
    output_len = min(case.output_len, _WARM_UP_TOKENS)
    run_case(url, replace(case, input_len=input_len, output_len=output_len), vocab_size)


def _request_body(case: Case, vocab_size: int, rng: random.Random) -> dict[str, Any]:
    body = {
        "prompt": rng.choices(range(vocab_size), k=case.input_len),
        "max_tokens": case.output_len,
        "temperature": 0,
        "seed": rng.getrandbits(31),
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        "cache_salt": uuid.uuid4().hex,  # so that no request gains from an earlier one's prefix or reply
        "cache_prompt": False,  # the same, for llama-server
    }
    for option in case.options:
        body |= OPTIONS[option]
    return body


def _encode_request(server: httpx.URL, body: dict[str, Any]) -> bytes:
    content = json.dumps(body)
    lines = [
        "POST /v1/completions HTTP/1.1",
        f"Host: {server.netloc.decode()}",
        "Content-Type: application/json",
        f"Content-Length: {len(content)}",
        "",
        content,
    ]
    return "\r\n".join(lines).encode()


class _EventStream:
    """httptools' callbacks for one response. They time its chunks, and keep only the last."""

    def __init__(self) -> None:
        self.is_complete = False
        self.first_chunk_at: float | None = None
        self.last_chunk_at = 0.0
        self.last_chunk = b"{}"
        self.unparsed = b""  # the start of the next event, or the whole body of a refusal

    def on_body(self, data: bytes) -> None:
        *events, self.unparsed = (self.unparsed + data).split(b"\n\n")
        for event in events:
            if event.startswith(b"data: {"):  # neither a keep-alive comment nor [DONE]
                self.last_chunk = event.removeprefix(b"data: ")
                self.last_chunk_at = time.perf_counter()
                if self.first_chunk_at is None:
                    self.first_chunk_at = self.last_chunk_at

    def on_message_complete(self) -> None:
        self.is_complete = True


async def _stream(server: httpx.URL, request: bytes) -> _Reply:
    response = _EventStream()
    parser = httptools.HttpResponseParser(response)
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection(server.host, server.port or 80)
    with contextlib.closing(writer):
        writer.write(request)
        while not response.is_complete and (data := await reader.read(_READ_SIZE)):
            parser.feed_data(data)

    if response.first_chunk_at is None:
        raise LoadError(f"no stream, but status {parser.get_status_code()}: {response.unparsed.decode()}")
    chunk = json.loads(response.last_chunk)
    if not chunk.get("usage"):
        raise LoadError(f"a stream ended without its usage, at {chunk}")
    num_tokens = chunk["usage"]["completion_tokens"]
    decode_s = response.last_chunk_at - response.first_chunk_at
    timings = chunk.get("timings", {})
    return _Reply(
        num_tokens=num_tokens,
        first_token_s=response.first_chunk_at - start,
        decode_tok_s=(num_tokens - 1) / decode_s if decode_s else 0.0,
        accepted=timings.get("draft_n_accepted", 0),
        drafted=timings.get("draft_n", 0),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.load", description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument(
        "cases",
        nargs="+",
        type=Case.parse,
        metavar="CASE",
        help=f"STREAMSxPROMPTxREPLY[,OPTION...], such as 16x64x256,sample. The options are {', '.join(OPTIONS)}.",
    )
    parser.add_argument("--vocab-size", type=int, default=1000, help="prompts are of token ids below this")
    args = parser.parse_args()
    if not args.url.startswith("http://"):
        parser.error("the URL must begin with http://")

    try:
        for case in args.cases:
            warm_up(args.url, case, args.vocab_size)
            result = run_case(args.url, case, args.vocab_size)
            print(json.dumps({"case": str(case), **asdict(result)}), flush=True)
    except (LoadError, OSError) as error:
        raise SystemExit(f"{args.url}: {error}") from None


if __name__ == "__main__":
    main()
