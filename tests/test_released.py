"""Everything that a release has made public still exists.

released.json lists the names. A release adds to it, and nothing is ever taken out of it.
"""

import codecs
import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest
import typer.main
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer
from typer.testing import CliRunner

import freetoken
from freetoken.cli import app
from freetoken.client import verify as verifier
from freetoken.client.prompts import read_prompts
from freetoken.message import DetokenizeMsg
from freetoken.settings import EngineSettings
from freetoken.tokenizer.detokenize import DetokenizeManager
from freetoken.tokenizer.load import load_for
from tests.support.models import WATERMARK
from tests.support.server import free_port

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())

CHAT = {"messages": [{"role": "user", "content": "Say a b a b a b"}], "max_tokens": 4}
TEXT = {"prompt": "a b a b a b a b", "max_tokens": 8}
TRACED = {"speculation_trace": True, "stream_options": {"include_usage": True}}
CALL = {"max_tokens": 40, "logit_bias": {"2": 100}}  # EOS, as soon as the grammar allows it
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
FUNCTION = {"name": "f", "parameters": SCHEMA}
# Requests whose replies, whole and streamed, have every field between them.
GENERATING = {
    "/v1/chat/completions": [
        CHAT | TRACED | {"logprobs": True, "top_logprobs": 1, "prediction": {"type": "content", "content": "a b"}},
        CHAT | CALL | {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
    ],
    "/v1/completions": [TEXT | TRACED | {"logprobs": 1, "echo": True}],
    "/v1/responses": [
        {"input": "Hi", "max_output_tokens": 4},
        {"input": "Hi", "tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"} | CALL,
    ],
    "/v1/messages": [
        CHAT,
        CHAT | CALL | {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
    ],
}
CONVERTING = {
    **{f"{path}/render": bodies[0] for path, bodies in GENERATING.items()},
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": TEXT,
    "/detokenize": {"tokens": [100]},
}


def missing(released, present):
    return sorted(set(released) - set(present))


def schema_fields(schema, definitions, prefix=""):
    """Dotted paths, such as `messages.role`, and each value of an enumeration, such as `messages.role=user`."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{prefix.removesuffix('.')}={value}"
    for name, child in schema.get("properties", {}).items():
        yield prefix + name
        yield from schema_fields(child, definitions, f"{prefix}{name}.")
    for child in [*schema.get("anyOf", []), *schema.get("oneOf", []), *filter(None, [schema.get("items")])]:
        yield from schema_fields(child, definitions, prefix)


def request_fields(server):
    document = server.http.get("/openapi.json").json()
    bodies = {path: item["post"]["requestBody"] for path, item in document["paths"].items() if "post" in item}
    return {
        path: set(schema_fields(body["content"]["application/json"]["schema"], document["components"]["schemas"]))
        for path, body in bodies.items()
    }


def json_fields(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from json_fields(item, prefix)
    elif isinstance(value, dict) and prefix != "choices.logprobs.top_logprobs.":  # those keys are tokens
        for name, child in value.items():
            yield prefix + name
            yield from json_fields(child, f"{prefix}{name}.")


def reply_fields(server):
    replies = {path: server.whole(path, **body) for path, body in CONVERTING.items()}
    replies["/v1/models"] = server.http.get("/v1/models").json()
    for path, bodies in GENERATING.items():
        replies[path] = [server.whole(path, **body) for body in bodies]
        lines = [line for body in bodies for line in server.post(path, stream=True, **body).iter_lines()]
        replies[f"{path} streamed"] = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        replies[f"{path} refused"] = server.post(path, top_p=2, **bodies[0]).json()
    return {name: set(json_fields(reply)) for name, reply in replies.items()}


def metric_samples(server):
    """Such as `freetoken_requests_total{outcome}`. Some appear only once a request has had drafts."""
    server.whole(**TEXT)
    server.whole(**TEXT)
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {f"{sample.name}{{{','.join(sample.labels)}}}" for family in families for sample in family.samples}


def command_named(name):
    return typer.main.get_command(app).commands[name]


def flags_of(command):
    """Each flag, and each of its choices as in `--drafter=none`, as --help lists them."""
    context = command.make_context(command.name, [], resilient_parsing=True)
    for flag, choices in re.findall(r"^  (--[\w-]+)(?: <(\S+\|\S+)>)?", command.get_help(context), re.MULTILINE):
        if flag != "--help":
            yield flag
            yield from (f"{flag}={choice}" for choice in choices.split("|") if choice)


@pytest.mark.parametrize("route", RELEASED["routes"])
def test_routes(server, route):
    method, path = route.split()
    bodies = CONVERTING | {name: examples[0] for name, examples in GENERATING.items()}
    body = bodies.get(path) or bodies.get(f"/v1{path}") or bodies.get(path.removeprefix("/v1"))
    assert server.http.request(method, path, json=body).status_code == 200


def test_request_fields(server):
    present = request_fields(server)
    for path, released in RELEASED["request fields"].items():
        assert not missing(released, present[path]), path


def test_reply_fields(server):
    present = reply_fields(server)
    for name, released in RELEASED["reply fields"].items():
        assert not missing(released, present[name]), name


def test_metrics(server):
    assert not missing(RELEASED["metrics"], metric_samples(server))


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_flags_and_their_environment_variables(name, monkeypatch):
    command, released = command_named(name), RELEASED["flags"][name]
    assert not missing(released, flags_of(command))
    context = command.make_context(name, [], resilient_parsing=True)
    for flag in (flag for flag in released if "=" not in flag):
        monkeypatch.setenv("FREETOKEN_" + flag.removeprefix("--").replace("-", "_").upper(), flag)
        (option,) = (parameter for parameter in command.params if flag in parameter.opts)
        assert option.resolve_envvar_value(context) == flag


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"freetoken {freetoken.__version__}\n"


@pytest.mark.parametrize(
    ("verdicts", "exit_code"),
    [(["identical", "showed nothing"], 0), (["identical", "different"], 1), (["showed nothing"], 2)],
)
def test_the_exit_codes_of_verify(server, monkeypatch, verdicts, exit_code):
    (row, *_) = verifier.Verifier(server.url, ["a b a b"], 2).rows("none", "greedy")
    rows = [dataclasses.replace(row, verdict=verdict) for verdict in verdicts]
    monkeypatch.setattr(verifier.Verifier, "rows", lambda *args: rows)
    result = CliRunner().invoke(app, ["verify", "--url", server.url, "--json"])
    assert result.exit_code == exit_code
    assert json.loads(result.stdout)["verdicts"].keys() == set(verdicts)


def test_verify_exits_with_2_when_it_cannot_run():
    assert CliRunner().invoke(app, ["verify", "--url", f"http://127.0.0.1:{free_port()}"]).exit_code == 2


def test_llm_and_completion(tiny_bytes):
    assert list(inspect.signature(freetoken.LLM).parameters) == ["model", "settings"]
    assert list(inspect.signature(freetoken.LLM.generate).parameters)[1:4] == ["prompts", "each", "progress"]
    assert list(inspect.signature(freetoken.LLM.chat).parameters)[1:4] == ["messages", "each", "progress"]
    fields = [field.name for field in dataclasses.fields(freetoken.Completion)]
    assert fields[: len(RELEASED["Completion"])] == RELEASED["Completion"]

    settings = RELEASED["LLM settings"] | {"device": "cpu", "threads": 1}
    llm = freetoken.LLM(model=tiny_bytes, **settings)
    (completion,) = llm.generate(prompts="Hi", each=[{"ignore_eos": True}], progress=False, max_tokens=3)
    assert isinstance(completion, freetoken.Completion)
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")


def test_the_detokenizer(smol):
    manager = DetokenizeManager(tokenizer=AutoTokenizer.from_pretrained(smol))
    messages = [DetokenizeMsg(uid=1, token_ids=[19556], finished=False), DetokenizeMsg(1, [905, 28], True)]
    assert manager.detokenize(msgs=messages) == ["Hello", " world,"]


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be"), (codecs.BOM_UTF8, "utf-8")],
)
def test_files_with_a_byte_order_mark(tmp_path, smol, server, mark, encoding):
    def save(name, text):
        (tmp_path / name).write_bytes(mark + text.replace("\n", "\r\n").encode(encoding))
        return str(tmp_path / name)

    def run(*arguments, stdin=None):
        result = CliRunner().invoke(app, list(arguments), input=stdin)
        assert result.exit_code == 0
        return result.stdout

    text = "Un café près du vieux port,\nà sept heures du matin."
    assert [prompt.text for prompt in read_prompts(Path(save("prompts.txt", text)))] == text.split("\n")

    template = "é\n{{ messages[0].content }}"
    tokenizer, _ = load_for(EngineSettings(model=str(smol), chat_template=save("chat.jinja", template)))
    assert tokenizer.chat_template == template

    (tmp_path / "plain.json").write_text(json.dumps(WATERMARK))
    expected = run("detect", "--model", str(smol), "--watermark", str(tmp_path / "plain.json"), stdin=text)
    detect = ("detect", "--model", str(smol), "--watermark", save("mark.json", json.dumps(WATERMARK, indent=1)))
    assert run(*detect, save("text.txt", text)) == expected
    assert run(*detect, stdin=mark + text.encode(encoding)) == expected

    chat = ("chat", "--url", server.url, "--temperature", "0", "--max-tokens", "8")
    assert run(*chat, stdin=mark + text.encode(encoding)) == run(*chat, stdin=text)
