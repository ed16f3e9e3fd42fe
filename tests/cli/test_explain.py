"""bittrue explain, and bt.explain."""

import dataclasses
import json
import math
from decimal import Decimal
from fractions import Fraction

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


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("0.1 --tensor w", "--tensor"),
        ("0.1 --axis 0", "--axis"),
        ("--a 1 --b 1 --tensor w", "--tensor"),
        ("--a 1 --b 1 --axis -1", "--axis"),
        ("w.npy --tensor w", "--tensor"),
    ],
)
def test_an_option_is_never_ignored(line, option, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("w.npy", np.ones(4))
    assert f"{option} has no meaning" in run("explain", *line.split(), status=2)


def test_what_has_no_blocks_says_so():
    with pytest.warns(bt.BittrueWarning, match="--axis changes nothing"):
        bt.explain(np.ones((2, 2)), formats="bf16", axis=0)
    with pytest.warns(bt.BittrueWarning, match="mxfp4 is shown as its element, e2m1"):
        assert bt.explain(100, formats="mxfp4").rows[0].value == 6


@pytest.mark.parametrize(
    ("line", "given"),
    [
        ("1/3", {"what": Fraction(1, 3)}),
        ("0.1 --formats fp64", {"what": Decimal("0.1"), "formats": "fp64"}),
        ("nan --formats e2m1,bf16", {"what": math.nan, "formats": ("e2m1", "bf16")}),
        ("-0", {"what": -0.0}),
        ("0.10009765625", {"what": torch.tensor(0.1, dtype=torch.bfloat16)}),
        ("9007199254740993 --formats fp64", {"what": np.int64(2**53 + 1), "formats": "fp64"}),
        ("--a 1,0.5 --b 3,1/3 --c 2", {"a": torch.tensor([1, 0.5]).bfloat16(), "b": [3, "1/3"], "c": np.float16(2)}),
        ("--a inf --b 1 --gpu v100", {"a": np.array([np.inf]), "b": 1, "gpu": "V100"}),
    ],
)
def test_python_gives_what_the_command_prints(line, given, run):
    assert json.dumps(bt.explain(**given).to_json(), indent=2) + "\n" == run("explain", *line.split(), "--json")


@pytest.mark.parametrize("live", [np.asarray, torch.tensor, lambda x: torch.nn.Parameter(torch.tensor(x.T.copy()).T)])
def test_a_live_tensor_is_explained_as_its_file_is(live, run, tmp_path):
    np.save(path := tmp_path / "w.npy", x := np.random.default_rng(0).standard_normal((64, 32), np.float32))
    printed = json.loads(run("explain", path, "--axis", "0", "--json"))
    assert bt.explain(path, axis=0).to_json() == printed
    assert bt.explain(live(x), axis=0).to_json()["rows"] == printed["rows"]
    assert bt.explain(live(x)).to_json()["rows"] != printed["rows"]


def test_records_stand_for_names_and_results_are_frozen():
    toy = bt.Datapath("fp16", terms=4, align_bits=10)
    found = bt.explain(a=[1, 2**-12], b=[1, 1], gpu=[toy, "h100"], formats="fp16")
    assert [row.result for row in found.rows] == [1, 1 + 2**-12]
    assert bt.explain(0.3, formats=bt.FloatFormat(2, 1)).rows[0].value == 0.5
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.trace.steps[0].terms[0].value = 0


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"what": np.ones(4), "tensor": "w"}, "--tensor has no meaning"),
        ({"tensor": np.ones(4)}, "Give a number"),
        ({"what": np.ones(4), "axis": 1}, "axis"),
        ({"what": np.ones(4), "axis": "rows"}, "axis"),
        ({"what": np.zeros(4)}, "nothing but zeros"),
        ({"what": 1j}, "real numbers"),
        ({"what": {"w": 1}}, "real numbers"),
        ({"what": 10**5000}, "beyond the range"),
        ({"what": 1, "formats": []}, "is empty"),
        ({"what": 1, "formats": 8}, "Unknown format"),
        ({"a": np.ones((2, 2)), "b": [1, 1]}, "give a vector"),
        ({"a": [1, None], "b": [1, 1]}, "holds None"),
        ({"a": [1], "b": [1], "c": [1, 2]}, "one number"),
    ],
)
def test_refusals_in_python(given, words):
    with pytest.raises(bt.BittrueError, match=words):
        bt.explain(**given)
