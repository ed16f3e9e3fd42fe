"""The paths that the commands with no weights are given: bad ones are refused by name, and inputs are never harmed."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.support.configs import MOE

posix = pytest.mark.skipif(os.name != "posix", reason="needs links, modes and ~user")
INPUTS = {
    "model/config.json": json.dumps(MOE),
    "gpu.toml": 'base = "h100"',
    "recipe.toml": '[[rules]]\nrecipe = "fp8"',
    "formats.toml": "[formats.mine]\nexponent_bits = 3\nmantissa_bits = 2",
}
PAGES = [
    "explain 1",
    "cost gemm 8 8 8",
    "cost attention",
    "cost collective all_reduce 8",
    "cost serve model --concurrency 1",
    "cost train model --tp 8",
    "cost energy e4m3",
]


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    for name, text in INPUTS.items():
        Path(name).write_text(text)
    np.save("w.npy", np.ones((4, 32)))


@posix
@pytest.mark.parametrize("stem", ["x" * 300, "~no-such-user/x", "loop/x", "w.npy/x", "absent/x"], ids=lambda s: s[:8])
@pytest.mark.parametrize(
    "line",
    [
        *(f"{line} --html {{}}.html" for line in PAGES),
        "explain {}.npy",
        "explain 1 --formats {}.toml",
        "explain --a 1 --b 1 --gpu {}.toml",
        "gpus {}.toml",
        "probe {}.py:f",
        "probe --gpu {}.toml",
        "cost gemm 8 8 8 --gpu {}.toml",
        "cost gemm 8 8 8 --recipe {}.toml",
        "cost serve {}/config.json",
        "cost train {}/config.json",
        "cost energy {}.toml",
        "cost gpus {}.toml",
    ],
)
def test_a_bad_path_is_refused_by_name(line, stem, run):
    Path("loop").symlink_to("loop")
    assert stem.split("/")[0][:20] in run(*line.format(stem).split(), status=2)


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        ("explain w.npy", "w.npy"),
        ("explain w.npy", "model/../w.npy"),
        ("explain 1 --formats 'bf16, formats.toml'", "formats.toml"),
        ("explain --a 1 --b 1 --gpu a100,gpu.toml", "gpu.toml"),
        ("cost gemm 8 8 8 --gpu a100,gpu.toml", "gpu.toml"),
        ("cost gemm 8 8 8 --recipe bf16,recipe.toml", "recipe.toml"),
        ("cost attention --gpu gpu.toml", "gpu.toml"),
        ("cost collective all_reduce 8 --gpu gpu.toml", "gpu.toml"),
        *(
            (f"cost {command} {given}", victim)
            for command in ("serve", "train")
            for given, victim in (
                ("model", "model/config.json"),
                ("model/config.json", "model/config.json"),
                ("model --gpu gpu.toml", "gpu.toml"),
                ("model --recipe recipe.toml", "recipe.toml"),
            )
        ),
        ("cost energy e4m3,formats.toml", "formats.toml"),
        ("cost energy e4m3:formats.toml", "formats.toml"),
        ("cost energy --gpu gpu.toml", "gpu.toml"),
    ],
)
def test_force_spares_every_input(line, victim, run):
    before = Path(victim).read_bytes()
    assert "own input" in run(*shlex.split(line), "--html", victim, "--force", status=2)
    assert Path(victim).read_bytes() == before


@posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_force_spares_an_input_under_another_name(link, run):
    link("w.npy", "page.html")
    assert "own input" in run("explain", "w.npy", "--html", "page.html", "--force", status=2)


@posix
@pytest.mark.parametrize("line", PAGES)
def test_force_writes_through_a_link_and_keeps_the_mode(line, run):
    (page := Path("model/page.html")).write_text("old")
    page.chmod(0o600)
    (link := Path("latest.html")).symlink_to(page)
    run(*line.split(), "--html", link, "--force")
    assert (link.is_symlink(), page.stat().st_mode & 0o777) == (True, 0o600)
    assert page.read_text("utf-8").startswith("<!doctype html>")


def test_a_page_that_cannot_be_written_leaves_no_result(run, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in run("explain", "1", "--json", "--html", "page.html", status=2)
    assert not Path("page.html").exists()
