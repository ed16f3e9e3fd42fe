import stat

import pytest

from bittrue.base import cache


@pytest.mark.parametrize(
    ("settings", "place"),
    [
        ({}, ".cache/bittrue"),
        ({"BITTRUE_CACHE_DIR": "", "XDG_CACHE_HOME": "~/xdg"}, "xdg/bittrue"),
        ({"BITTRUE_CACHE_DIR": "~/mine", "XDG_CACHE_HOME": "~/xdg"}, "mine"),
    ],
)
def test_the_folder_is_under_home_and_private(settings, place, tmp_path, monkeypatch):
    for name in ("BITTRUE_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": str(tmp_path), **settings}.items():
        monkeypatch.setenv(name, value)
    cache.write(cache.folder() / "kind/entry", "key", b"content")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / place / "kind/entry"]
    assert stat.S_IMODE((tmp_path / place).stat().st_mode) == 0o700


def test_only_a_whole_entry_under_its_own_key_is_read():
    path = cache.folder() / "test" / "entry"
    assert cache.read(path, "key") is None
    cache.write(path, "key", b"content")
    assert (cache.read(path, "key"), cache.read(path, "other")) == (b"content", None)
    path.write_bytes(path.read_bytes()[:-1])
    assert cache.read(path, "key") is None
