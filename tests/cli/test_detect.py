import re

from typer.testing import CliRunner

from freetoken.cli import app
from tests.support.models import WATERMARK, save_watermark
from tests.support.server import Server


def detect(mark, model, *args, text=None):
    return CliRunner().invoke(app, ["detect", "--watermark", mark, "--model", str(model), *map(str, args)], input=text)


def test_a_marked_servers_text_is_detected_and_another_servers_is_not(tmp_path, smol, server):
    mark, body = save_watermark(tmp_path), {"prompt": "Once upon a time", "temperature": 1, "seed": 1, "max_tokens": 99}
    with Server(tmp_path, smol, "--watermark", mark) as marking:
        reply = marking.wait_until_ready().whole(**body)
        assert reply["choices"] == marking.whole(**body, speculation=False)["choices"]
        commands = str([child.cmdline() for child in marking.children])
    assert reply["timings"]["draft_n"]
    assert "watermarked" in marking.log
    assert str(WATERMARK["keys"][-1]) not in marking.log + str(reply) + commands

    (tmp_path / "reply.txt").write_text(reply["choices"][0]["text"], "utf-8-sig", newline="\r\n")
    found = detect(mark, smol, tmp_path / "reply.txt").stdout
    assert found == detect(mark, smol, text=reply["choices"][0]["text"]).stdout
    assert float(re.search(r"p-value +(\S+)", found)[1]) < 1e-6
    assert "not detected" in detect(mark, smol, text=server.whole(**body)["choices"][0]["text"]).stdout


def test_a_text_that_is_missing_or_too_short_is_explained(tmp_path, smol, caplog):
    assert detect(save_watermark(tmp_path), smol, text="Hi").exit_code == 1
    assert detect(save_watermark(tmp_path), smol, tmp_path / "absent.txt").exit_code == 1
    assert "too short" in caplog.text
    assert "absent.txt: No such file" in caplog.text
