"""Energy and area at 45 nm."""

from dataclasses import replace

import pytest

import bittrue as bt
from bittrue import cost
from bittrue.cost.silicon.mac import instructions
from bittrue.cost.silicon.movement import sram_pj


@pytest.mark.parametrize(
    ("inputs", "accumulate", "pj", "um2"),
    [
        ("fp32", None, 4.6, 7700 + 4184),
        ("fp16", "fp16", 1.5, 1640 + 1360),
        ("fp16", None, 2.0, 1640 + 4184),
        ("int8", None, 0.3, 282 + 137),
        ("int8", "int8", 0.23, 282 + 36),
        ("int8", "int16", 0.25, 282 + 67),
        ("int32", None, 3.2, 3495 + 137),
    ],
)
def test_horowitzs_table(inputs, accumulate, pj, um2):
    found = cost.mac(inputs, accumulate)
    assert (found.energy_pj, found.area_um2, found.basis) == (pytest.approx(pj), pytest.approx(um2), "table")


def test_other_formats_are_estimates_in_order():
    found = [cost.mac(inputs) for inputs in ("fp16", "bf16", bt.FloatFormat(3, 5), "e4m3", ("e4m3", "e2m1"), "e2m1")]
    energies = [each.energy_pj for each in found]
    assert energies == sorted(set(energies), reverse=True)
    assert {each.basis for each in found[1:]} == {"estimate"}
    assert cost.mac("nvfp4").parts_pj["scale"] > cost.mac("mxfp4").parts_pj["scale"] > 0


def test_a_datapath_pays_for_its_width_and_shares_its_normaliser():
    hopper = bt.datapath("h100", "e4m3")
    base, wider, shorter = map(cost.mac, (hopper, replace(hopper, align_bits=26), replace(hopper, terms=8)))
    assert wider.parts_pj["align"] == pytest.approx(2 * base.parts_pj["align"])
    assert shorter.parts_um2["normalize"] == pytest.approx(4 * base.parts_um2["normalize"])
    assert cost.mac(bt.datapath("b200", "nvfp4")).energy_pj < base.energy_pj < cost.mac("e4m3").energy_pj


def test_every_kind_of_datapath_and_format():
    kinds = ("fused", "fma", "exact", "pairwise", "staged")
    found = {kind: cost.mac(bt.Datapath("fp16", kind=kind)).energy_pj for kind in kinds}
    assert found["fused"] == found["staged"] < found["fma"] == found["pairwise"] < found["exact"]
    assert cost.mac(bt.Datapath("lns8")).energy_pj < cost.mac("lns8").energy_pj < cost.mac("nf4").energy_pj
    assert cost.mac("int4").energy_pj < cost.mac("vsquant").energy_pj < cost.mac("int8").energy_pj


def test_dallys_instructions_and_memories():
    hfma, hdp4a, hmma, imma = instructions()
    assert [row.arithmetic_pj for row in (hfma, hdp4a, hmma)] == pytest.approx([1.5, 6, 110])
    assert imma.arithmetic_pj == pytest.approx(160, rel=0.05)
    assert [round(row.overhead_of_total, 2) for row in instructions()] == [0.95, 0.83, 0.21, 0.16]
    assert hfma.overhead_of_arithmetic == pytest.approx(20)
    assert [2 * sram_pj(kib) for kib in (8, 32, 1024)] == pytest.approx([10, 20, 100])


def test_a_gemm_that_fits_moves_each_word_once():
    words = 2 * 16 * 16 / 4 + 16 * 16
    for flow in cost.dataflows(16, 16, 16, inputs="int8"):
        expected = {"arithmetic": 0.3 * 16**3, "dram": 640 * words, "buffer": 50 * words, "local": 5 * words}
        assert flow.parts_pj == pytest.approx(expected)


@pytest.mark.parametrize(
    ("sizes", "best"),
    [((1 << 20, 512, 512), "weight"), ((512, 1 << 20, 512), "input"), ((256, 512, 1 << 20), "output")],
)
def test_the_small_operand_should_stay(sizes, best):
    flows = cost.dataflows(*sizes, inputs="fp16")
    m, n, k = flows[0].buffer_tile
    assert 2 * (m * k + k * n) + 4 * m * n <= 1 << 20
    dram = {flow.stationary[0]: flow.parts_pj["dram"] for flow in reversed(flows)}
    assert dram[best] == min(dram.values()) < max(dram.values())


def test_a_larger_buffer_saves_trips_to_dram():
    small, large = (cost.dataflows(4096, 4096, 4096, inputs="int8", buffer_kib=kib)[0] for kib in (64, 4096))
    assert large.parts_pj["dram"] < small.parts_pj["dram"] / 4


def test_refusals():
    with pytest.raises(bt.BittrueError, match="cannot be summed"):
        cost.mac("fp16", "int32")
    with pytest.raises(bt.BittrueError, match="k=0"):
        cost.dataflows(1, 1, 0, inputs="int8")
    with pytest.raises(bt.BittrueError, match="make the buffer the larger"):
        cost.dataflows(1, 1, 1, inputs="int8", buffer_kib=4)
