"""bittrue probe, and bt.survey."""

import json

import pytest

import bittrue as bt
from bittrue.analysis import survey


def test_the_command_probes_a_function(run, tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text("import bittrue as bt\nfn = lambda a, b, c: bt.matmul(a, b, c, gpu='a100')\nbad = lambda a: a\n")
    assert "ampere mma" in run("probe", f"{path}:fn")
    assert "DIFFERS from our record of h100" in run("probe", f"{path}:fn", "--gpu", "h100", status=1)
    assert "failed on NumPy arrays" in run("probe", f"{path}:bad", status=2)
    assert "no function 'absent'" in run("probe", f"{path}:absent", status=2)


@pytest.mark.parametrize(("really", "status"), [("h100", 0), ("a100", 1)])
def test_the_command_checks_our_record_of_a_device(really, status, run, monkeypatch):
    device = "NVIDIA H100 80GB HBM3", 90, lambda a, b, c: bt.matmul(a, b, c, gpu=really)
    monkeypatch.setattr(survey, "cuda_device", lambda: device)
    (row,) = json.loads(run("probe", "--inputs", "bf16", "--json", status=status))["rows"]
    assert row["matches"] == ([] if status else ["wgmma", "mma", "wmma"])


def test_the_command_without_a_gpu(run, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "no CUDA GPU" in run("probe", status=2)


def test_python_gives_what_the_command_prints(run):
    found = bt.survey(gpu="A100", inputs=["fp16", "tf32"])
    assert found.to_json() == json.loads(run("probe", "--gpu", "a100", "--inputs", "fp16,tf32", "--json"))
    assert (found.passed, found.rows[0].datapath) == (True, bt.datapath("a100", "fp16"))
    assert found.to_json()["rows"][0]["datapath"]["align_bits"] == 24


def test_a_live_function_that_fits_nothing():
    def zeros(a, b, c):
        return c * 0

    found = bt.survey(zeros)
    assert (found.subject, found.passed) == ("zeros", False)
    assert found.to_json()["rows"] == [{"inputs": "fp16", "datapath": None, "same_as": [], "matches": None}]


@pytest.mark.parametrize(("given", "words"), [({"function": 5}, "names no function"), ({"inputs": []}, "is empty")])
def test_refusals_in_python(given, words):
    with pytest.raises(bt.BittrueError, match=words):
        bt.survey(gpu="h100", **given)
