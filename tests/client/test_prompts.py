import pytest

from freetoken.client.prompts import Prompt, read_prompts
from freetoken.errors import StartupError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("p.txt", "café\n\nb\nc"), ("p.jsonl", '"café"\n{"prompt": "b"}\n\n{"turns": ["c", "d"]}\n')],
)
def test_prompt_files_are_read_however_they_were_saved(tmp_path, name, content, encoding):
    (tmp_path / name).write_text(content, encoding, newline="\r\n")
    assert read_prompts(tmp_path / name) == [Prompt(text, task="p") for text in ("café", "b", "c")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "has no prompts"),
        (b'"a"\n{', "line 2 is not one JSON value"),
        (b"{}", "line 1 has no prompt"),
        (b'""', "line 1 has no prompt"),
        (b"\xe9", "not UTF-8"),
    ],
)
def test_a_bad_prompt_file_is_explained(tmp_path, content, cause):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        read_prompts(tmp_path / "p.jsonl")
