import re
import subprocess
import sys
from types import SimpleNamespace

import pexpect
import pytest
from typer.testing import CliRunner

from freetoken import __version__
from freetoken.cli import app
from freetoken.client.chat import Conversation
from tests.support.server import eventually, free_port


def test_piped_text_is_one_message_and_only_the_answer_goes_to_standard_output(server):
    text = "Repeat this:\nThe old ferry leaves at seven."
    result = CliRunner().invoke(app, ["chat", "--url", server.url, "--temperature", "0", "--max-tokens", "12"], text)
    expected = server.whole("/v1/chat/completions", messages=[{"role": "user", "content": text}], max_tokens=12)
    assert (result.exit_code, result.stdout) == (0, expected["choices"][0]["message"]["content"] + "\n")
    assert re.search(r"\[\d+ tokens, [\d.]+ tok/s", result.stderr)


def test_a_terminal_session_has_history_takes_pastes_and_survives_ctrl_c_and_refusals(server):
    def prompt_tokens_of(keys):
        before = server.metrics()["freetoken_prompt_tokens_total"]
        terminal.expect(">")
        terminal.send(keys + "\r")
        terminal.expect("tok/s")
        return server.metrics()["freetoken_prompt_tokens_total"] - before

    def length(*texts):
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        return server.whole("/tokenize", messages=messages)["count"]

    command = ["-m", "freetoken", "chat", "--url", server.url, "--temperature", "0", "--max-tokens", "400"]
    terminal = pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=120)
    question = "Answer with one word.\nWhat colour is grass?"
    assert prompt_tokens_of(f"\x1b[200~{question}\x1b[201~") == length(question)
    reply = server.whole("/v1/chat/completions", messages=[{"role": "user", "content": question}])
    assert prompt_tokens_of("Thanks!") == length(question, reply["choices"][0]["message"]["content"], "Thanks!")

    terminal.expect(">")
    terminal.send("/clear\rWrite a very long story about a lighthouse.\r")
    eventually(lambda: server.load()[0])
    terminal.sendintr()
    terminal.expect("interrupted")
    terminal.expect(">")
    terminal.send("/clear\r\x1b[200~" + "鬱" * 3000 + "\x1b[201~\r")
    terminal.expect("prompt is too long")
    assert prompt_tokens_of("Thanks!") == length("Thanks!")
    terminal.expect(">")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_a_model_cannot_drive_the_terminal_and_its_tabs_and_markup_are_kept(capsys):
    deltas = [{"reasoning_content": "\x1b[2J"}, {"content": "a\x1b]52;c;x\x07\x9b2J\r\n"}, {"content": "\t[bold]🙂"}]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas] + [{"choices": [{"finish_reason": "stop"}]}]
    Conversation(SimpleNamespace(stream=lambda path, body: chunks), {}, None).say("Hi")
    assert capsys.readouterr() == ("a\\x1b]52;c;x\\x07\\x9b2J\n\t[bold]🙂\n", "\\x1b[2J\n\n[stop]\n")


@pytest.mark.parametrize("command", ["chat", "bench", "verify"])
def test_a_server_that_is_not_there_is_explained_in_one_line(command):
    url = f"http://127.0.0.1:{free_port()}"
    done = subprocess.run([sys.executable, "-m", "freetoken", command, "--url", url], capture_output=True, text=True)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode
    assert f"{url} (" in line
    assert "is `freetoken serve` running" in line


@pytest.mark.parametrize(("flag", "answer"), [("--version", f"freetoken {__version__}\n"), ("--help", " chat ")])
def test_help_and_the_version_import_nothing_heavy(flag, answer):
    command = [sys.executable, "-X", "importtime", "-m", "freetoken", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert answer in done.stdout
    assert imported & {"typer", "torch", "transformers", "numpy", "pydantic", "fastapi", "httpx", "rich"} == {"typer"}
