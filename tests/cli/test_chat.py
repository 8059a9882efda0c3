import re
import subprocess
import sys
from itertools import cycle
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
    expected = server.post_json("/v1/chat/completions", messages=[{"role": "user", "content": text}], max_tokens=12)
    assert result.exit_code == 0
    assert result.stdout == expected["choices"][0]["message"]["content"] + "\n"
    assert re.search(r"\[\d+ tokens, [\d.]+ tok/s", result.stderr)


def pasted(text):
    """`text` as a terminal sends it in bracketed-paste mode."""
    return f"\x1b[200~{text}\x1b[201~"


def test_a_terminal_session_has_history_takes_pastes_and_survives_ctrl_c_and_refusals(server):
    def prompt_tokens_sent(keys):
        """Type a message, and return the length of the prompt that the server received."""
        before = server.metrics()["freetoken_prompt_tokens_total"]
        terminal.expect(">")
        terminal.send(keys + "\r")
        terminal.expect("tok/s")
        return server.metrics()["freetoken_prompt_tokens_total"] - before

    def prompt_length(*texts):
        roles = cycle(["user", "assistant"])
        messages = [{"role": next(roles), "content": text} for text in texts]
        return server.post_json("/tokenize", messages=messages)["count"]

    command = ["-m", "freetoken", "chat", "--url", server.url, "--temperature", "0", "--max-tokens", "400"]
    terminal = pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=120)
    question = "Answer with one word.\nWhat colour is grass?"
    assert prompt_tokens_sent(pasted(question)) == prompt_length(question)
    reply = server.post_json("/v1/chat/completions", messages=[{"role": "user", "content": question}])
    assert prompt_tokens_sent("Thanks!") == prompt_length(
        question, reply["choices"][0]["message"]["content"], "Thanks!"
    )

    terminal.expect(">")
    terminal.send("/clear\rWrite a very long story about a lighthouse.\r")
    eventually(lambda: server.queue_lengths()[0])
    terminal.sendintr()
    terminal.expect("interrupted")

    terminal.expect(">")
    terminal.send("/clear\r" + pasted("鬱" * 3000) + "\r")
    terminal.expect("prompt is too long")
    assert prompt_tokens_sent("Thanks!") == prompt_length("Thanks!")
    terminal.expect(">")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_control_characters_are_escaped_but_tabs_and_markup_are_kept(capsys):
    deltas = [{"reasoning_content": "\x1b[2J"}, {"content": "a\x1b]52;c;x\x07\x9b2J\r\n"}, {"content": "\t[bold]🙂"}]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas] + [{"choices": [{"finish_reason": "stop"}]}]
    connection = SimpleNamespace(stream=lambda path, body: chunks)
    Conversation(connection, {}, None).send("Hi")
    captured = capsys.readouterr()
    assert captured.out == "a\\x1b]52;c;x\\x07\\x9b2J\n\t[bold]🙂\n"
    assert captured.err == "\\x1b[2J\n\n[stop]\n"


@pytest.mark.parametrize(("command", "exit_code"), [("chat", 1), ("bench", 1), ("verify", 2)])
def test_an_unreachable_server_is_explained_in_one_line(command, exit_code):
    url = f"http://127.0.0.1:{free_port()}"
    result = subprocess.run([sys.executable, "-m", "freetoken", command, "--url", url], capture_output=True, text=True)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == exit_code
    assert f"{url} (" in line
    assert "is `freetoken serve` running" in line


@pytest.mark.parametrize(("flag", "answer"), [("--version", f"freetoken {__version__}\n"), ("--help", " chat ")])
def test_help_and_the_version_import_nothing_heavy(flag, answer):
    command = [sys.executable, "-X", "importtime", "-m", "freetoken", flag]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert answer in result.stdout
    assert imported & {"typer", "torch", "transformers", "numpy", "pydantic", "fastapi", "httpx", "rich"} == {"typer"}
