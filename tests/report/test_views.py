"""bt.write_page gives the page that the command gives."""

import json
import re

import numpy as np
import pytest

import bittrue as bt
from tests.support.configs import MOE

SERVICE = {"gpu": "b200", "recipe": "fp8", "input_len": 1024, "output_len": 1024}
HEADS = {"batch": 1, "q_len": 8192, "past_len": 0, "heads": 32, "kv_heads": 32, "head_dim": 128}


def content(path):
    """All below the title and the command, less the random names of the figures."""
    below = path.read_text("utf-8").partition("</h1>")[2]
    return re.sub(r"[0-9a-f-]{36}", "", below[below.index("<h2>") :])


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(MOE))
    np.save("w.npy", np.arange(64.0))


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("explain inf", lambda: bt.explain("inf")),
        ("explain --a 1,0.3 --b 1,0.7", lambda: bt.explain(a="1,0.3", b="1,0.7")),
        ("explain w.npy", lambda: bt.explain("w.npy")),
        ("cost gemm 8 8 8", lambda: bt.cost.gemm(8, 8, 8, gpu="b200", recipe="bf16")),
        (
            "cost attention",
            lambda: bt.cost.Estimates(bt.cost.attention(gpu="b200", fused=fused, **HEADS) for fused in (True, False)),
        ),
        ("cost collective all_reduce 8", lambda: bt.cost.collective("all_reduce", 8, gpu="b200", gpus=8)),
        (
            "cost serve config.json --recipe fp8 --concurrency 2",
            lambda: bt.cost.serve("config.json", concurrency=2, **SERVICE),
        ),
        ("cost serve config.json --recipe fp8 --gpus 2", lambda: bt.cost.frontier("config.json", gpus=2, **SERVICE)),
        (
            "cost train config.json --tp 8",
            lambda: bt.cost.train("config.json", gpu="b200", recipe="bf16", seq_len=4096, batch=64, tp=8),
        ),
        ("cost energy e4m3", lambda: bt.cost.energy("e4m3")),
    ],
)
def test_the_page_is_the_commands(line, call, run, tmp_path):
    run(*line.split(), "--html", theirs := tmp_path / "command.html")
    bt.write_page(call(), ours := tmp_path / "python.html")
    assert content(ours) == content(theirs)
    assert "$ bittrue" not in ours.read_text("utf-8")


def test_a_file_is_replaced_only_on_request(tmp_path):
    (page := tmp_path / "page.html").write_text("mine")
    with pytest.raises(bt.BittrueError, match="force=True"):
        bt.write_page(bt.explain(1), page)
    assert page.read_text() == "mine"
    bt.write_page(bt.explain(1), page, force=True)
    assert "Error in each format" in content(page)


@pytest.mark.parametrize(
    "call",
    [lambda: bt.list_formats(), lambda: bt.explain(1).to_json(), lambda: [bt.explain(1)], lambda: bt.cost.Estimates()],
)
def test_what_has_no_page_is_refused(call, tmp_path):
    with pytest.raises(bt.BittrueError, match="has no page"):
        bt.write_page(call(), tmp_path / "page.html")
