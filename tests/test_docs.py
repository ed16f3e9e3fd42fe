"""What the manual shows must work."""

import re
import runpy

import pytest

import bittrue as bt
from bittrue.hardware.devices import real_gpu
from bittrue.recipes.files import get_recipe
from tests.support.places import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(language):
    found = ((page, re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)) for page in PAGES)
    return [pytest.param(text, id=f"{page.stem}-{i}") for page, texts in found for i, text in enumerate(texts)]


@pytest.mark.filterwarnings("error::bittrue.BittrueWarning")
@pytest.mark.parametrize("code", blocks("python"))
def test_python_runs(code, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(code, {"bt": bt})


@pytest.mark.parametrize("text", blocks("toml"))
def test_files_load(text, tmp_path):
    (path := tmp_path / "example.toml").write_text(text)
    assert (get_recipe if "[[rules]]" in text else real_gpu)(path).name == "example"


def test_every_public_name_is_listed():
    api = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in dir(bt) if f"bt.{name}" not in api or not getattr(bt, name)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            assert re.search(rf"(?im)^#+ {anchor.replace('-', '.')}$", (page.parent / target).read_text("utf-8"))


@pytest.mark.parametrize(("name", "lines"), [("accumulator_bits", 11), ("four_bit_formats", 10)])
def test_examples(name, lines, folder, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"](str(folder))
    out = capsys.readouterr().out
    assert (out.count("\n"), "nan" in out) == (lines, False)
