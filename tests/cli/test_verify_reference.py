import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from freetoken.cli import app
from tests.support.models import edit_json, save_tiny_model
from tests.support.server import Server, free_port

WINDOW = 1100  # longer than the long prompt of a model without one

# A window that is one token too long, and logits that are 0.1% too large in decoding alone.
FAULTS = """
import sys

if "freetoken.scheduler" in sys.orig_argv:
    from freetoken.engine.model_runner import ModelRunner
    from freetoken.kernels.cpu import CpuKernels

    attention = CpuKernels.attention
    forward = ModelRunner.forward

    def faulty_attention(self, qkv, batch, cache, scale, out, window, sinks):
        attention(self, qkv, batch, cache, scale, out, window + 1, sinks)

    def faulty_forward(self, spans):
        is_decoding = all(span.start > 0 and len(span.token_ids) == 1 for span in spans)
        return [logits * 1.001 if is_decoding else logits for logits in forward(self, spans)]

    CpuKernels.attention = faulty_attention
    ModelRunner.forward = faulty_forward
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory, byte_fallback):
    """Its tokenizer has ids that share a text, and its vocabulary is padded with ids that have none."""
    folder = tmp_path_factory.mktemp("windowed")
    byte_fallback.save_pretrained(folder)
    return save_tiny_model(
        folder, family="mistral", vocab_size=300, sliding_window=WINDOW, max_position_embeddings=2048, eos_token_id=2
    )


@pytest.fixture(scope="module")
def url(tmp_path_factory, model):
    with Server(tmp_path_factory.mktemp("server"), model, "--dtype", "float32") as server:
        yield server.wait_until_ready().url


def verify(url, *args):
    return CliRunner().invoke(app, ["verify", "--url", url, *map(str, args)])


def verdicts(result):
    return {(row["task"], row["phase"]): row["verdict"] for row in json.loads(result.stdout)["rows"]}


def assert_refused(result, caplog, cause):
    (message,) = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert result.exit_code == 2
    assert cause in message
    assert "\n" not in message


def test_a_right_server_agrees_past_its_window(url, model):
    result = verify(url, "--reference", "--precision", "float32", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert (report["reference"], report["verdict"]) == (str(model), "agrees")
    assert list(verdicts(result).values()) == ["agrees"] * 4
    _, short_decode, long_prefill, long_decode = report["rows"]
    assert (short_decode["tokens"], long_decode["tokens"]) == (96, 32)
    assert long_prefill["context"] - long_prefill["tokens"] + 1 >= WINDOW
    assert all(row["same_top_token"] == 1 for row in report["rows"])


def test_subtle_faults_are_caught_in_the_rows_that_they_affect(tmp_path, model):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    with Server(tmp_path, model, "--dtype", "float32", "--drafter", "none", PYTHONPATH=str(tmp_path)) as server:
        result = verify(server.wait_until_ready().url, "--reference", "--precision", "float32", "--json")
    assert result.exit_code == 1
    assert verdicts(result) == {
        ("short", "prefill"): "agrees",
        ("short", "decode"): "different",
        ("long", "prefill"): "different",
        ("long", "decode"): "different",
    }


def test_quantization_counts_as_rounding_only_when_it_is_declared(tmp_path, model, caplog):
    arguments = ["--quantization", "int4", "--served-model-name", "my model", "--max-model-len", 400]
    with Server(tmp_path, model, *arguments) as server:
        url = server.wait_until_ready().url
        assert_refused(verify(url, "--reference"), caplog, "name the served weights with --reference-model")
        undeclared = verify(url, "--reference-model", model)
        declared = verify(url, "--reference-model", model, "--precision", "int4")
    assert undeclared.exit_code == 1
    assert "could differ that much" in undeclared.stdout
    assert declared.exit_code == 0
    assert f"No prompt passed the sliding window of {WINDOW} tokens" in declared.stdout


def test_bfloat16s_tolerance_does_not_hide_another_rope_base(url, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    edit_json(other / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5000})
    (tmp_path / "mine.txt").write_text("a b c a b c\n")
    result = verify(url, "--reference-model", other, "--prompts", tmp_path / "mine.txt", "--json")
    assert result.exit_code == 1
    assert list(verdicts(result))[:2] == [("mine", "prefill"), ("mine", "decode")]


def test_another_tokenizer_is_refused(url, tiny_bytes, caplog):
    assert_refused(verify(url, "--reference-model", tiny_bytes), caplog, "has another vocabulary")


def test_a_larger_vocabulary_is_refused(url, tmp_path, byte_fallback, caplog):
    byte_fallback.save_pretrained(tmp_path)
    save_tiny_model(tmp_path, vocab_size=320)
    assert_refused(verify(url, "--reference-model", tmp_path), caplog, "has another vocabulary")


def test_a_reference_without_weights_is_refused(url, model, tmp_path, caplog):
    empty = shutil.copytree(model, tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    assert_refused(verify(url, "--reference-model", empty), caplog, "cannot load the reference")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--reference-model", "/no/such/folder"], "neither a folder nor a model"),
        (["--device", "abacus"], "cannot use --device abacus"),
        (["--max-tokens", 2048], "exceed the server's context of 2048"),
    ],
)
def test_bad_arguments_are_refused(url, caplog, arguments, cause):
    assert_refused(verify(url, "--reference", *arguments), caplog, cause)


def test_an_unreachable_server_is_not_a_difference(caplog):
    assert_refused(verify(f"http://127.0.0.1:{free_port()}", "--reference"), caplog, "is `freetoken serve` running")


def test_verify_without_the_flag_imports_neither_torch_nor_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "freetoken", "verify", "--url", f"127.0.0.1:{free_port()}"]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "freetoken.client.verify" in modules
    assert not modules & {"torch", "transformers"}
