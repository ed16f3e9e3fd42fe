"""The two promises: today's code opens each release's files, and offers all that the release did."""

import json
import shutil
import zlib
from functools import cache

import pytest

from tests.contracts.released import observe
from tests.support.places import ROOT

RELEASES = sorted(path.parent for path in ROOT.glob("tests/contracts/released/*/surface.json"))
pytestmark = pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@cache
def stored(path):
    return json.loads(path.read_text("utf-8"))


def each(names):
    cases = [
        pytest.param(release, name, id=f"{release.name}-{name}") for release in RELEASES for name in names(release)
    ]
    assert cases
    return pytest.mark.parametrize(("release", "name"), cases)


@each(lambda release: stored(release / "meanings.json"))
def test_a_file_or_a_name_means_what_it_did(release, name):
    assert observe.meanings(release)[name]() == stored(release / "meanings.json")[name]


@each_release
def test_the_result_store_opens(release, tmp_path, monkeypatch):
    from bittrue.workflows.runs.store import Store

    monkeypatch.setenv("BITTRUE_CACHE_DIR", str(shutil.copytree(release / "store", tmp_path / "cache")))
    entries = {path.parent.name + path.stem: path.read_bytes() for path in release.glob("store/results/*/*/*")}
    assert entries
    for key, entry in entries.items():
        assert Store().get(key) == json.loads(zlib.decompress(entry[32:]))


def layout(value, path=""):
    """Every path of keys, and each kind of value but null that is found there."""
    yield path, None
    if value is not None:
        yield path, "number" if type(value) in (int, float) else type(value).__name__
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from layout(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from ((place, kind) for place, kind in layout(inner, f"{path}[]") if isinstance(inner, dict))


@each(lambda release: sorted(path.stem for path in release.glob("json/*")))
def test_a_command_prints_every_key_that_it_did(release, name, tmp_path):
    old = stored(release / f"json/{name}.json")
    new = observe.printed(observe.COMMANDS[name], shutil.copytree(release, tmp_path / "release"))
    assert (set(layout(old)) - set(layout(new)), new["version"]) == (set(), old["version"])


def parameters(spelt):
    """By name: the position, or None for a keyword; and the default, or "" for none."""
    parts = ((each.startswith("*"), *each.removeprefix("*, ").partition("=")[::2]) for each in spelt)
    return {name: (None if keyword else place, default) for place, (keyword, name, default) in enumerate(parts)}


@each_release
def test_every_call_still_works(release):
    """A keyword may gain a position, and an argument a default. A new argument needs one."""
    now, broken = observe.functions(), []
    for function, spelt in stored(release / "surface.json")["functions"].items():
        old, new = parameters(spelt), parameters(now[function])
        for name, (place, default) in old.items():
            if name not in new or place not in (None, new[name][0]) or default not in ("", new[name][1]):
                broken.append(f"{function} changed {name}")
        needed = (name for name, (_, default) in new.items() if not default and name[0] != "*")
        broken += [f"{function} needs {name}" for name in needed if name not in old]
    assert broken == []


@each_release
def test_every_attribute_is_still_there(release):
    now, old = observe.attributes(release), stored(release / "surface.json")["attributes"]
    assert [(kind, name) for kind, names in old.items() for name in names if name not in now[kind]] == []


@each_release
def test_every_command_line_still_works(release):
    """What was needed may become optional, and whatever is new must be."""
    now = observe.commands()
    for command, old in stored(release / "surface.json")["commands"].items():
        assert [word for word in old if not {word, f"[{word}]"} & set(now[command])] == [], command
        assert [word for word in now[command] if word[0] != "[" and word not in old] == [], command
