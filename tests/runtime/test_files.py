import codecs

import pytest

from freetoken.errors import StartupError
from freetoken.runtime.files import read_json, read_text

TEXT = "café 🙂\nsecond\u2028line\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_every_supported_encoding_and_line_ending_gives_the_same_text(tmp_path, bom, encoding, newline):
    path = tmp_path / "file.txt"
    path.write_bytes(bom + TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param("café au lait".encode("cp1252"), "byte 3 is not UTF-8 text", id="cp1252"),
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0", "byte 0 is not UTF-8 text", id="png"),
        pytest.param(codecs.BOM_UTF16_LE + b"a\0b", "byte 4 is not UTF-16-LE text", id="truncated utf-16"),
        pytest.param("hello".encode("utf-16-le"), "NUL bytes", id="utf-16 without a byte-order mark"),
        pytest.param(codecs.BOM_UTF32_LE + "hello".encode("utf-32-le"), "NUL bytes", id="utf-32"),
        pytest.param(bytes(16), "NUL bytes", id="zeros"),
    ],
)
def test_a_file_that_is_not_text_is_refused_by_name(tmp_path, content, cause):
    path = tmp_path / "file.txt"
    path.write_bytes(content)
    with pytest.raises(StartupError, match=rf"cannot read .*file\.txt: .*{cause}.*save it as UTF-8"):
        read_text(path)


def test_json_is_validated_against_its_type(tmp_path):
    path = tmp_path / "file.json"
    path.write_text("[1, 2]", "utf-16")
    assert read_json(path, list[int]) == [1, 2]
    with pytest.raises(StartupError, match=r"cannot read .*file\.json: Expected `str`"):
        read_json(path, list[str])
