import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import bittrue as bt


def test_a_number(run):
    e4m3, e2m1 = json.loads(run("explain", "-0.1", "--formats", "e4m3,e2m1", "--json"))["rows"]
    assert [e4m3[key] for key in ("bits", "below", "value", "above")] == ["1 0011 101", -0.109375, -0.1015625, -0.09375]
    assert (e4m3["error"], e2m1["note"]) == (-0.0015625, "flushed to zero")
    assert "clipped" in run("explain", "1e6")


@pytest.mark.parametrize(
    ("text", "value"), [("1.06250000000000000000001", 1.125), ("17/16", 1), ("2^-3", 0.125), ("0x1.8p1", 3)]
)
def test_a_number_is_read_exactly_and_rounded_once(text, value, run):
    assert json.loads(run("explain", text, "--formats", "e4m3", "--json"))["rows"][0]["value"] == value


@pytest.mark.parametrize("text", ["nan", "-inf", "-0", "1e-320", "1e308"])
def test_odd_numbers(text, run):
    assert "lns8" in run("explain", text, "--formats", "fp64,e4m3,e2m1,int8,lns8,nf4,e8m0")


def test_a_dot_product(run):
    arguments = (
        "explain",
        "--a",
        "-8192, -0.5, -0.25, -0.125",
        "--b",
        "1024 1 1 1",
        "--c",
        "2^23",
        "--gpu",
        "a100,v100,h100",
    )
    result = json.loads(run(*arguments, "--json"))
    (step,) = result["trace"]["steps"]
    assert [(term["shift"], term["kept"], term["bits_cut"]) for term in step["terms"][2:]] == [
        (24, -0.5, ""),
        (25, 0, "1"),
        (26, 0, "01"),
    ]
    assert [row["result"] for row in result["rows"][:3]] == [-0.5, 0, -0.75]
    assert (result["exact"], result["missing"]["e4m3"]) == (-0.875, ["a100", "v100"])
    assert result["rows"][0]["energy_pj"] == 4 * bt.cost.mac(bt.datapath("a100", "fp16")).energy_pj
    assert "aligned to 2^23" in run(*arguments)


@pytest.mark.parametrize(
    ("gpu", "fmt"),
    [("v100", "fp16"), ("b200", "mxfp4"), ("b200", "mxfp8"), ("mi300x", "bf16"), ("t4", "int8"), ("t4", "fp32")],
)
def test_the_trace_ends_at_the_result(gpu, fmt, run):
    a, b = (",".join(map(str, row)) for row in np.random.default_rng(0).standard_normal((2, 70)) * 9)
    arguments = "explain", "--a", a, "--b", b, "--c", "3", "--gpu", gpu, "--formats", fmt
    result = json.loads(run(*arguments, "--json"))
    assert result["trace"]["steps"][-1]["sum"] == result["rows"][0]["result"]
    assert "running sum" in run(*arguments)


def test_a_tensor(run, tmp_path):
    x = np.float32([7, 1, 0.1, 0] * 8)
    np.save(tmp_path / "x.npy", x.astype(">f4"))
    (row,) = json.loads(run("explain", tmp_path / "x.npy", "--schemes", "mxfp4", "--json"))["rows"]
    assert (row["clipped"], row["flushed"], row["entropy_bits"], row["bits"]) == (0.25, 0.25, 1.5, 4.25)
    assert row["sqnr_db"] == pytest.approx(10 * math.log10(50.01 / 1.01))


def test_safetensors_and_schemes_from_a_file(run, tmp_path):
    tensors = {"[red]a.weight": torch.randn(8, 64).bfloat16(), "b.weight": torch.randn(4, 64), "b.bias": torch.ones(4)}
    save_file(tensors, path := tmp_path / "W.SAFETENSORS")
    (tmp_path / "s.toml").write_text('[formats.f]\nbits = 3\n[schemes.mine]\nelement = "f"\nblock = 8')
    result = json.loads(run("explain", path, "--schemes", f"int4+mse,{tmp_path}/s.toml", "--json"))
    assert (result["elements"], [row["scheme"] for row in result["rows"]]) == (768, ["int4+mse", "mine"])
    assert "[red]a.weight: 512" in run("explain", path, "--tensor", "*a")
    assert "b.weight" in run("explain", path, "--tensor", "b.wieght", status=2)


def test_a_pickle_is_never_opened(run, tmp_path):
    torch.save(torch.ones(3), tmp_path / "x.pt")
    np.save(tmp_path / "x.npy", np.array([bt.BittrueError()]))
    assert "never opened" in run("explain", tmp_path / "x.pt", status=2)
    assert "plain numbers" in run("explain", tmp_path / "x.npy", status=2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Give a number"),
        (["1", "--a", "1"], "Give a number"),
        (["--a", "1,2", "--b", "1"], "as many"),
        (["--a", "1,x", "--b", "1,2"], "'x'"),
        (["--a", "1", "--b", "1", "--gpu", "v100", "--formats", "nvfp4"], "b200"),
        (["1e999999999"], "beyond the range"),
        (["absent.npy"], "Cannot read"),
    ],
)
def test_refusals(arguments, words, run):
    assert words in run("explain", *arguments, status=2)
