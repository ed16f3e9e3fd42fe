"""Files and folders are written whole or not at all, and never over an input."""

import errno
import os
import signal
import stat

import pytest

from bittrue import BittrueError
from bittrue.base.files import path_of, staged, writable_file, writable_folder, write_text


def contents(folder):
    """Hidden files and empty folders too."""
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.fixture
def export(tmp_path):
    (folder := tmp_path / "export").mkdir()
    (folder / "mark").write_text("old")
    (folder / "stale").write_text("old")
    return folder


def replace_folder(folder, then=lambda: None):
    with staged(lambda: writable_folder(folder, True, ["mark"])) as new:
        new.mkdir()
        (new / "mark").write_text("new")
        then()


def test_a_file_is_replaced_only_on_request_and_keeps_its_permissions_and_links(tmp_path):
    write_text(path := tmp_path / "a.toml", "one", False)
    path.chmod(0o640)
    (link := tmp_path / "link.toml").symlink_to(path)
    with pytest.raises(BittrueError, match="--force"):
        write_text(link, "two", False)
    assert path.read_text() == "one"
    write_text(link, "two", True)
    assert (contents(tmp_path), link.is_symlink()) == ({"a.toml": "two", "link.toml": "two"}, True)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_what_is_new_has_the_usual_permissions(tmp_path):
    replace_folder(folder := tmp_path / "deep/er")
    (usual := tmp_path / "usual").mkdir()
    (usual / "mark").touch()
    assert [path.stat().st_mode for path in (folder, folder / "mark")] == [
        path.stat().st_mode for path in (usual, usual / "mark")
    ]


def test_a_folder_is_replaced_whole(export):
    replace_folder(export)
    assert contents(export.parent) == {"export": False, "export/mark": "new"}


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("trouble", "raised"),
    [
        (raising(OSError(errno.ENOSPC, "No space left")), BittrueError),
        (raising(KeyboardInterrupt()), KeyboardInterrupt),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
    ],
)
def test_a_write_that_is_cut_short_changes_nothing(trouble, raised, export):
    before, handler = contents(export.parent), signal.getsignal(signal.SIGTERM)
    with pytest.raises(raised):
        replace_folder(export, trouble)
    assert (contents(export.parent), signal.getsignal(signal.SIGTERM)) == (before, handler)


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failure_at_the_last_step_changes_nothing(call, export, monkeypatch):
    before = contents(export.parent)
    monkeypatch.setattr(os, call, raising(OSError(errno.EIO, "Bad disk")))
    with pytest.raises(BittrueError, match="Bad disk"):
        replace_folder(export)
    assert contents(export.parent) == before


def test_what_appears_during_the_work_is_spared(tmp_path):
    def rival():
        (tmp_path / "out").mkdir()
        (tmp_path / "out/thesis").write_text("mine")

    with pytest.raises(BittrueError, match="no export"):
        replace_folder(tmp_path / "out", rival)
    assert contents(tmp_path) == {"out": False, "out/thesis": "mine"}


def test_force_never_reaches_an_input(export, tmp_path):
    os.link(export / "mark", twin := tmp_path / "twin")
    (link := tmp_path / "link").symlink_to(export)
    for target, source in [(export / "mark", export / "mark"), (twin, export / "mark"), (link / "mark", export)]:
        with pytest.raises(BittrueError, match="own input"):
            writable_file(target, True, [None, "a/hub-name", source])
    for source in (export, link / "mark"):
        with pytest.raises(BittrueError, match="own input"):
            writable_folder(link, True, ["mark"], [source])
    (page := export / "page.html").touch()
    assert writable_file(page, True, [export]) == page


def test_places_that_are_refused(export, monkeypatch):
    for check, message in [
        (lambda: writable_file(export, True), "is a folder"),
        (lambda: writable_file(export / "missing/file", True), "folder that exists"),
        (lambda: writable_folder(export / "mark/inner", True, ["mark"]), "is a file"),
        (lambda: writable_folder(export, False, ["mark"]), "--force"),
        (lambda: path_of("x" * 5000), "Cannot use the path"),
        (lambda: path_of("a\0b"), "Cannot use the path"),
        (lambda: path_of(3), "is no path"),
    ]:
        with pytest.raises(BittrueError, match=message):
            check()
    monkeypatch.chdir(export)
    with pytest.raises(BittrueError, match="in use"):
        writable_folder(".", True, ["mark"])


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_text("~/file", "text", False)
    assert contents(tmp_path) == {"file": "text"}
