import gzip
import os
from pathlib import Path

import pytest

from kernelproof._errors import InputError
from kernelproof._schema.toml_files import read_toml
from kernelproof._text_files import parse_json, read_lines

TEXT = '\n# café\nsummary = "naïve \u2028 \x85 𝛼"\n\nnote = """a\nb"""\n'


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff", "\ufeff\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_any_way_of_saving_gives_the_same_content(tmp_path, encoding, mark, end):
    (path := tmp_path / "é b.toml").write_bytes((mark + TEXT.replace("\n", end)).encode(encoding))
    assert read_toml(path) == {"summary": "naïve \u2028 \x85 𝛼", "note": "a\nb"}


def test_files_that_were_joined(tmp_path):
    (path := tmp_path / "log").write_bytes("1\r\n".encode("utf-16") + "2".encode("utf-16"))
    assert list(read_lines(path, 99)) == [(1, "1\n"), (2, "2")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a = 1\n# café".encode("cp1252"), "line 2: the byte 0xe9 is not text in UTF-8"),
        ("a = 1".encode("utf-16")[:-1], "truncated or damaged UTF-16"),
        (b"a = 1\n" + "b = 2".encode("utf-16-le"), "line 2: the byte 0x00"),
        (gzip.compress(b"a = 1"), "gzip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a = “b”".encode(), "line 1.* LEFT DOUBLE QUOTATION MARK"),
        ("a = 1\nb\xa0= 1\n".encode(), "line 2.* NO-BREAK SPACE"),
        (b"#" * (2**20 + 1), "limit of 1 MiB"),
        (b"a = " + b"[" * 64 + b"]" * 64, "limit of 64 levels"),
        (b"a = " + b"{b = " * 100_000, "limit of 64 levels"),
        (b"a." * 400_000 + b"a = 1", "limit of 64 levels"),
        (b"[" + b'\'a\' . "b\\"".' * 50_000 + b"a]", "limit of 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_in_one_line(tmp_path, content, cause):
    (path := tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"^\S+mine\.toml.*{cause}.*$"):
        read_toml(path)


def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path / "pipe", Path("/dev/zero"), tmp_path:
        with pytest.raises(InputError, match="not a regular file"):
            read_toml(path)


def test_json_nests_to_the_limit_and_no_further():
    assert parse_json("[" * 64 + "]" * 63 + ', "[["]', "here")[1] == "[["
    for depth in 65, 1_000_000:
        with pytest.raises(InputError, match="here: nested deeper than the limit of 64"):
            parse_json("[" * depth + "]" * depth, "here")


def test_a_json_key_with_two_values_is_ambiguous():
    assert parse_json('{"a": 1, "a": 1}', "here") == {"a": 1}
    with pytest.raises(InputError, match="'a' comes twice"):
        parse_json('{"a": 1, "a": 0}', "here")
