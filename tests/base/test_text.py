"""Text is read as people save it."""

import os
import threading

import pytest

from bittrue import BittrueError
from bittrue.base import text
from bittrue.base.text import open_text, read_json, read_toml

UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
WESTERN = [
    'base="h100"',
    '{"a": 1}',
    "naïve café\n",
    "# Größe: 5 µm²\n",
    "It\u2019s “fine” — 5 €",
    "once upon a time " * 99,
]
OTHERS = ["Привет, мир", "日本語 の テキスト です。\nこれは テスト です。\n", "안녕하세요 세계\n", "😀 is a face"]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "file").write_bytes(content)
        return path

    return save


def read(path):
    with open_text(path) as file:
        return file.read()


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode(encoding, mark, saved):
    samples = ["", *WESTERN, *OTHERS, *["a", "é", "{}"] * (bool(mark) or encoding == "utf-8")]
    assert [read(saved((mark + sample).encode(encoding))) for sample in samples] == samples


def test_windows_1252(saved):
    samples = [*WESTERN, "plain words. " * 50_000 + "One café, late in the file."]
    assert [read(saved(sample.encode("cp1252"))) for sample in samples] == samples


def test_line_endings(saved):
    assert read(saved("one\r\ntwo\rthree\n".encode("utf-16"))) == "one\ntwo\nthree\n"


def test_a_page_break_is_text(saved):
    assert read(saved((sample := f"{WESTERN[-1]}\f{WESTERN[-1]}").encode())) == sample


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_character_at_or_after_the_end_of_what_the_encoding_is_told_from(encoding, shift, saved, monkeypatch):
    monkeypatch.setattr(text, "_HEAD", 400)
    cut = ("é" + WESTERN[-1]).encode(encoding)[: 400 - shift * len(" ".encode(encoding))].decode(encoding)
    for sample in (cut + "😀 and more", WESTERN[-1] + "😀 and more"):
        assert read(saved(sample.encode(encoding))) == sample


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=(WESTERN[2], "utf-16")).start()
    assert read(pipe) == WESTERN[2]


def test_refusals(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_HEAD", 400)
    with pytest.raises(BittrueError, match="binary data"):
        read(saved(bytes(range(256)) * 9))
    with pytest.raises(BittrueError, match="save it as UTF-8"):
        read(saved(WESTERN[-1].encode("utf-8-sig") + WESTERN[2].encode("cp1252")))
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(BittrueError, match="Cannot read"):
            read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"{'a': 1}", "not valid JSON"), (b"[" * 99_999, "not valid JSON"), (b"[1]", "no JSON object")],
    ids=["quotes", "deep", "list"],
)
def test_bad_json(content, message, saved):
    with pytest.raises(BittrueError, match=message):
        read_json(saved(content))


def test_toml_loses_its_version_and_names_itself_in_a_refusal(saved):
    with read_toml(saved(b"Version = 1\nkey = 2"), 1) as table:
        assert table == {"key": 2}
    for content, message in [(b"version = 2", "upgrade bittrue"), (b"key = ", "not valid TOML"), (b"", "inner")]:
        with pytest.raises(BittrueError, match=f"file: .*{message}"), read_toml(saved(content), 1):
            raise BittrueError("inner")
