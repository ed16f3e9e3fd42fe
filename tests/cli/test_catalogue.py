"""bittrue gpus and bittrue formats, and their twins in Python."""

import json

import pytest

import bittrue as bt


@pytest.mark.parametrize(
    ("line", "call", "shown"),
    [
        ("gpus", lambda: bt.list_gpus(), "C: captured"),
        ("gpus b200", lambda: bt.list_gpus("B200"), "tcgen05"),
        ("formats", lambda: bt.list_formats(), "e4m3 x fp32"),
    ],
)
def test_python_gives_what_the_command_prints(line, call, shown, run):
    assert call().to_json() == json.loads(run(*line.split(), "--json"))
    assert shown in run(*line.split())


def test_the_rows_hold_the_records():
    gpus = {row.gpu: row for row in bt.list_gpus().rows}
    assert (gpus["v100"].sm, dict(gpus["v100"].formats)) == (70, {"fp16": "captured"})
    assert bt.list_gpus(bt.Datapath("e4m3", align_bits=9)).rows[0].align_bits == 9
    listed = bt.list_formats()
    assert [(row.max, row.infinity) for row in listed.formats if row.name == "e5m2"] == [(57344, True)]
    assert [(row.element, row.block) for row in listed.schemes if row.name == "fp8_block"] == [("e4m3", "128 x 128")]
    assert [row.activations for row in listed.recipes if row.name == "w4a16"] == ["wide"]
