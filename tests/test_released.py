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
from transformers import AutoTokenizer
from typer.testing import CliRunner

import freetoken
from freetoken.cli import app
from freetoken.client import verify as verifier
from freetoken.client.prompts import read_prompts
from freetoken.errors import RequestError
from freetoken.message import DetokenizeMsg, SamplingDefaults
from freetoken.protocol.body import parse_body
from freetoken.protocol.registry import GENERATION_APIS
from freetoken.protocol.tokenize import TokenizeRequest
from freetoken.settings import EngineSettings
from freetoken.tokenizer.detokenize import DetokenizeManager
from freetoken.tokenizer.load import load_tokenizer_and_template
from tests.support.models import WATERMARK
from tests.support.scripted import save_scripted_model
from tests.support.server import Server, free_port, sse_json
from tests.support.templates import HERMES_CALL, template

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())

CHAT = {"messages": [{"role": "user", "content": "Say a b a b a b"}], "max_tokens": 4}
TEXT = {"prompt": "a b a b a b a b", "max_tokens": 8}
INPUT = {"input": "Hi", "max_output_tokens": 4}
TRACED = {"speculation_trace": True, "stream_options": {"include_usage": True}}
EARLY_EOS = {"max_tokens": 40, "logit_bias": {"2": 100}}  # EOS is sampled as soon as it is allowed
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
FUNCTION = {"name": "f", "parameters": SCHEMA}

# Together, the responses to these requests have every released field and value, apart from those of reasoning.
GENERATION_REQUESTS = {
    "/v1/chat/completions": [
        CHAT | TRACED | {"logprobs": True, "top_logprobs": 1, "prediction": {"type": "content", "content": "a b"}},
        CHAT | EARLY_EOS | {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
        CHAT | EARLY_EOS,
    ],
    "/v1/completions": [TEXT | TRACED | {"logprobs": 1, "echo": True}, TEXT | EARLY_EOS],
    "/v1/responses": [
        INPUT,
        EARLY_EOS | {"input": "Hi", "tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"},
    ],
    "/v1/messages": [
        CHAT,
        CHAT | EARLY_EOS | {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
        CHAT | EARLY_EOS,
        CHAT | {"logit_bias": {"260": 100}, "stop_sequences": [" the"]},
    ],
}
REASONING_REQUESTS = {"/v1/chat/completions": CHAT | TRACED, "/v1/responses": INPUT, "/v1/messages": CHAT}
TOKENIZER_REQUESTS = {
    **{f"{path}/render": bodies[0] for path, bodies in GENERATION_REQUESTS.items()},
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": TEXT,
    "/detokenize": {"tokens": [100]},
}
# The cases in released.json are added to these.
BASE_REQUESTS = {
    "/v1/chat/completions": {"messages": CHAT["messages"], "tools": [{"function": FUNCTION}]},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi", "tools": [FUNCTION]},
    "/v1/messages": {"messages": CHAT["messages"], "tools": [FUNCTION]},
    "/tokenize": {"prompt": "Hi"},
}
# The response fields whose values are released names too.
ENUM_FIELDS = {"type", "object", "role", "status", "finish_reason", "stop_reason", "reason", "code"}


@pytest.fixture(scope="module")
def reasoning_server(tmp_path_factory):
    """Serves a model that always reasons before it answers."""
    script = ["<think>", "Hmm", "</think>", "Yes"]
    chat_template = template(HERMES_CALL, opening="1{# </think> #}")
    folder = save_scripted_model(tmp_path_factory.mktemp("reasoning"), {"1": script}, chat_template)
    with Server(folder, folder) as server:
        yield server.wait_until_ready()


def missing(released, present):
    return sorted(set(released) - set(present))


def schema_fields(schema, definitions, prefix=""):
    """Yield dotted paths, such as `messages.role`, and each value of an enum, such as `messages.role=user`."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    for value in values:
        yield f"{prefix.removesuffix('.')}={value}"
    for name, child in schema.get("properties", {}).items():
        yield prefix + name
        yield from schema_fields(child, definitions, f"{prefix}{name}.")
    for child in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from schema_fields(child, definitions, prefix)
    if "items" in schema:
        yield from schema_fields(schema["items"], definitions, prefix)


def json_fields(value, prefix=""):
    """Like `schema_fields`, but for a JSON value."""
    if prefix == "choices.logprobs.top_logprobs.":  # in a completion, these keys are tokens
        return
    if isinstance(value, list):
        for item in value:
            yield from json_fields(item, prefix)
    elif isinstance(value, dict):
        for name, child in value.items():
            yield prefix + name
            if name in ENUM_FIELDS and isinstance(child, str):
                yield f"{prefix}{name}={child}"
            yield from json_fields(child, f"{prefix}{name}.")


def collect_replies(server, reasoning_server):
    """Responses, under the keys that "reply fields" has in released.json."""
    replies = {path: server.post_json(path, **body) for path, body in TOKENIZER_REQUESTS.items()}
    for path in ("/v1/models", "/v1/models/any", "/health"):
        replies[path] = server.http.get(path).json()
    for path, bodies in GENERATION_REQUESTS.items():
        replies[path] = [server.post_json(path, **body) for body in bodies]
        replies[f"{path} streamed"] = [sse_json(server.post(path, stream=True, **body)) for body in bodies]
        replies[f"{path} refused"] = server.post(path, top_p=2, **bodies[0]).json()
    for path, body in REASONING_REQUESTS.items():
        replies[f"{path} with reasoning"] = reasoning_server.post_json(path, **body)
        replies[f"{path} streamed with reasoning"] = sse_json(reasoning_server.post(path, stream=True, **body))
    replies["/v1/completions too long"] = server.post(prompt=" a" * 9000).json()
    return replies


def to_engine_request(path, fields):
    """What the engine is sent for the route's base request with `fields` added."""
    raw = json.dumps(BASE_REQUESTS[path] | fields).encode()
    if path == "/tokenize":
        return parse_body(raw, TokenizeRequest).to_engine()
    (api,) = (api for api in GENERATION_APIS if api.path == path)
    return parse_body(raw, api).to_engine(SamplingDefaults())


def request_cases(section):
    """The (path, case) pairs of a section of released.json. The cases under "*" apply to every generation API."""
    pairs = []
    for key, cases in RELEASED[section].items():
        paths = list(GENERATION_REQUESTS) if key == "*" else [key]
        pairs += [(path, case) for path in paths for case in cases]
    return pairs


def command_named(name):
    return typer.main.get_command(app).commands[name]


def flags_of(command):
    """Yield each flag that --help lists, and each of its choices, as in `--drafter=none`."""
    context = command.make_context(command.name, [], resilient_parsing=True)
    for flag, choices in re.findall(r"^  (--[\w-]+)(?: <(\S+\|\S+)>)?", command.get_help(context), re.MULTILINE):
        if flag != "--help":
            yield flag
            yield from (f"{flag}={choice}" for choice in choices.split("|") if choice)


@pytest.mark.parametrize("route", RELEASED["routes"])
def test_routes(server, route):
    method, path = route.split()
    bodies = TOKENIZER_REQUESTS | {name: examples[0] for name, examples in GENERATION_REQUESTS.items()}
    body = bodies.get(path) or bodies.get(f"/v1{path}") or bodies.get(path.removeprefix("/v1"))
    assert server.http.request(method, path, json=body).status_code == 200


def test_request_fields(server):
    document = server.http.get("/openapi.json").json()
    for path, released in RELEASED["request fields"].items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert not missing(released, schema_fields(schema, document["components"]["schemas"])), path


def test_aliases_and_forms_that_the_openapi_document_omits():
    """Each case lists ways to write the same thing. All of them must have an effect, and the same one."""
    for path, forms in request_cases("equivalent forms"):
        expected = to_engine_request(path, forms[0])
        assert expected != to_engine_request(path, {}), (path, forms[0])
        for form in forms[1:]:
            assert to_engine_request(path, form) == expected, (path, form)


def test_defaults_neutral_values_and_hints_have_no_effect():
    for path, fields in request_cases("no effect"):
        assert to_engine_request(path, fields) == to_engine_request(path, {}), (path, fields)


def test_the_ends_of_each_range_are_accepted():
    for path, fields in request_cases("range ends"):
        assert to_engine_request(path, fields) != to_engine_request(path, {}), (path, fields)


def test_unsupported_fields_are_rejected_by_name():
    for path, fields in request_cases("unsupported"):
        for name, value in fields.items():
            with pytest.raises(RequestError, match="not support") as error:
                to_engine_request(path, {name: value})
            assert (error.value.status, error.value.param) == (400, name)


def test_reply_fields(server, reasoning_server):
    replies = collect_replies(server, reasoning_server)
    for name, released in RELEASED["reply fields"].items():
        assert not missing(released, json_fields(replies[name])), name


def test_metrics(server):
    # Some samples appear only after a request has had drafts. The second request gives those statistics time to arrive.
    server.post_json(**TEXT)
    server.post_json(**TEXT)
    present = [f"{sample.name}{{{','.join(sample.labels)}}}" for sample in server.metric_samples()]
    assert not missing(RELEASED["metrics"], present)


def test_drafter_names_in_traces_and_metrics(server, tmp_path, smol):
    def token_sources(server, **body):
        (choice,) = server.post_json(speculation_trace=True, **body)["choices"]
        return {token["source"] for token in choice["speculation_trace"]["tokens"]}

    story = {"prompt": "Once upon a time", "max_tokens": 12}
    sources = token_sources(server, **story)
    drafters = set(server.metric_by_label("freetoken_accepted_by_drafter_total"))
    # With no draft model, each of the other drafters gets a request that only it can draft for.
    with Server(tmp_path, smol, "--drafter", "lookup") as lookup_server:
        lookup_server.wait_until_ready()
        text = lookup_server.post_json(**story, cache_salt="shared")["choices"][0]["text"]
        sources |= token_sources(lookup_server, **story, cache_salt="shared")
        sources |= token_sources(lookup_server, **story, prediction={"type": "content", "content": text})
        sources |= token_sources(lookup_server, **story, structured_outputs={"choice": ["one two three four five"]})
        sources |= token_sources(lookup_server, **TEXT)
        drafters |= set(lookup_server.metric_by_label("freetoken_accepted_by_drafter_total"))
    assert not missing(RELEASED["drafters"], drafters)
    assert not missing([*RELEASED["drafters"], "target"], sources)


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_flags_and_their_environment_variables(name, monkeypatch):
    command = command_named(name)
    released = RELEASED["flags"][name]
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
    row, *_ = verifier.Verifier(server.url, ["a b a b"], 2).rows("none", "greedy")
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
    tokenizer, _ = load_tokenizer_and_template(
        EngineSettings(model=str(smol), chat_template=save("chat.jinja", template))
    )
    assert tokenizer.chat_template == template

    (tmp_path / "plain.json").write_text(json.dumps(WATERMARK))
    expected = run("detect", "--model", str(smol), "--watermark", str(tmp_path / "plain.json"), stdin=text)
    detect = ("detect", "--model", str(smol), "--watermark", save("mark.json", json.dumps(WATERMARK, indent=1)))
    assert run(*detect, save("text.txt", text)) == expected
    assert run(*detect, stdin=mark + text.encode(encoding)) == expected

    chat = ("chat", "--url", server.url, "--temperature", "0", "--max-tokens", "8")
    assert run(*chat, stdin=mark + text.encode(encoding)) == run(*chat, stdin=text)
