import re

from typer.testing import CliRunner

from freetoken.cli import app
from tests.support.models import WATERMARK, save_watermark
from tests.support.server import Server


def detect(config_path, model, *args, text=None):
    return CliRunner().invoke(
        app, ["detect", "--watermark", config_path, "--model", str(model), *map(str, args)], input=text
    )


def test_a_marked_servers_text_is_detected_and_another_servers_is_not(tmp_path, smol, server):
    config_path = save_watermark(tmp_path)
    body = {"prompt": "Once upon a time", "temperature": 1, "seed": 1, "max_tokens": 99}
    with Server(tmp_path, smol, "--watermark", config_path) as marking_server:
        reply = marking_server.wait_until_ready().post_json(**body)
        assert reply["choices"] == marking_server.post_json(**body, speculation=False)["choices"]
        command_lines = str([child.cmdline() for child in marking_server.children])
    assert reply["timings"]["draft_n"]
    assert "watermarked" in marking_server.log
    secret_key = str(WATERMARK["keys"][-1])
    assert secret_key not in marking_server.log + str(reply) + command_lines

    marked_text = reply["choices"][0]["text"]
    (tmp_path / "reply.txt").write_text(marked_text, "utf-8-sig", newline="\r\n")
    report = detect(config_path, smol, tmp_path / "reply.txt").stdout
    assert report == detect(config_path, smol, text=marked_text).stdout
    assert float(re.search(r"p-value +(\S+)", report)[1]) < 1e-6

    unmarked_text = server.post_json(**body)["choices"][0]["text"]
    assert "not detected" in detect(config_path, smol, text=unmarked_text).stdout


def test_a_text_that_is_missing_or_too_short_is_explained(tmp_path, smol, caplog):
    assert detect(save_watermark(tmp_path), smol, text="Hi").exit_code == 1
    assert detect(save_watermark(tmp_path), smol, tmp_path / "absent.txt").exit_code == 1
    assert "too short" in caplog.text
    assert "absent.txt: No such file" in caplog.text
