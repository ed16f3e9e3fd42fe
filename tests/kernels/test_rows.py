"""The kernel for a few rows gives the reference's bits, or else gives way to the general one."""

from dataclasses import replace

import numpy as np
import pytest

import bittrue as bt
from bittrue.formats.elements import get_format
from bittrue.formats.schemes import SCHEMES
from bittrue.kernels.cpu.rows import product as rows
from bittrue.kernels.llvm import target as targets
from bittrue.testing import assert_same_bits
from tests.support.datapaths import built_in_datapaths

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CASES = [
    *(("b200", inputs) for inputs in ("bf16", "fp16", "fp8", "fp8_e5m2", "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4")),
    *(("h100", inputs) for inputs in ("fp8", "fp8_group", ("e4m3", "e5m2"))),
    ("a100", "bf16"),
    ("v100", "fp16"),
    ("l40s", "fp8_row"),
]


@pytest.fixture
def answers(monkeypatch, target):
    """For each product that the kernel has tried, whether it stood by its result."""
    if not targets.current().halves:
        pytest.skip("this CPU has only the general kernel")
    statuses, launches = [], rows.launches
    monkeypatch.setattr(rows, "launches", lambda *given: statuses.append(given[2]) or launches(*given))
    return lambda: [not status[0] for status in statuses]


def check(*operands, **options):
    assert_same_bits(*(bt.matmul(*operands, backend=name, **options) for name in ("cpu", "reference")))


@pytest.mark.parametrize(("gpu", "inputs"), CASES)
def test_ordinary_and_hard_inputs(gpu, inputs, answers):
    rng = np.random.default_rng(0)
    a, b = (
        rng.standard_normal(shape) * 10 ** rng.uniform(-2, 0, shape) * (rng.random(shape) < 0.7)
        for shape in ((2, 640), (19, 640))
    )
    a[:, 64:128] = b[3] = 0
    check(a, b.T, gpu=gpu, inputs=inputs)
    assert answers() == [True]
    for _, a, b, c in bt.testing.hard_inputs(inputs, 3, 5, 128, seed=1):
        b = along_k(b)
        check(a, b, gpu=gpu, inputs=inputs)
        check(a, b, c, gpu=gpu, inputs=inputs)
    assert sum(answers()) > 3


def along_k(b):
    return np.asfortranarray(b) if isinstance(b, np.ndarray) else b


@pytest.mark.parametrize("inputs", ["e4m3", "e5m2", "fp16", "bf16"])
def test_every_exponent_of_b_beside_every_one_of_a(inputs, answers):
    """Each output has two live products in a step, so that the smaller is cut by the larger."""
    rng, fmt = np.random.default_rng(0), get_format(inputs)
    dp = replace(bt.datapath("h100", inputs), align_bits=6, result_bits=None)
    for _ in range(12):
        a, b = (bt.decode(rng.integers(0, 1 << fmt.bits, (count, 32)), fmt) for count in (2, 16))
        a, b = (np.where((abs(x) < 2.0**40) & (abs(x) > 2.0**-40), x, 0) for x in (a, b * (rng.random(b.shape) < 0.15)))
        check(a, b.T, datapath=dp)
    assert any(answers())


@pytest.mark.parametrize("exponent", [-135, -126, -104, -101, -100, -99, 80, 88, 90, 91, 127])
def test_the_edges_of_float32(exponent, answers):
    rng = np.random.default_rng(abs(exponent))
    for share in (0.5, 0.05, 0.99):
        a = rng.choice([-1.5, -1, 0, 1, 1.0078125, 1.99], (2, 48)) * 2.0 ** round(exponent * share)
        b = rng.choice([-1, 0, 1, 1.0078125, 2.0**-20], (4, 48)) * 2.0 ** (exponent - round(exponent * share))
        a[:, 16:32] = 0
        for c in (None, np.float32(rng.uniform(-1, 1, (2, 4)) * 2.0**exponent)):
            check(a, b.T, c, gpu="h100", inputs="bf16")
    assert len(answers()) == 6
    assert any(answers()) == (-100 <= exponent <= 88)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_fp4_sums_on_both_sides_of_where_alignment_cuts(scheme, answers):
    rng, record = np.random.default_rng(0), SCHEMES[scheme]
    for align_bits in (35, 20):
        for spread in range(0, 30, 2):
            sides = []
            for _ in "ab":
                codes = np.concatenate([np.full((2, 64), 7), rng.integers(0, 16, (2, 64))], 1)
                sizes = np.repeat([2.0**6, 2.0 ** (6 - spread / 2)], 64 // record.block)
                scales = bt.encode(sizes * rng.uniform(1, 2, (2, len(sizes))), record.scale)
                order = 1 if spread % 4 else -1
                sides.append(bt.Quantized.from_codes(scheme, codes[:, ::order], scales[:, ::order]))
            check(sides[0], sides[1].T, datapath=replace(bt.datapath("b200", scheme), align_bits=align_bits))
    assert set(answers()) == {True, False}


@pytest.mark.parametrize("inputs", ["bf16", "mxfp8", "nvfp4"])
def test_many_strips_and_threads_give_the_general_kernels_bits(inputs, answers, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((1, 1088)), rng.standard_normal((203, 1088))
    expected = bt.matmul(a.repeat(rows.MOST + 1, 0), b.T, gpu="b200", inputs=inputs)[:1]
    for count in ("1", "3"):
        monkeypatch.setenv("BITTRUE_THREADS", count)
        assert_same_bits(bt.matmul(a, b.T, gpu="b200", inputs=inputs), expected)
    assert answers() == [True, True]


@pytest.mark.parametrize("dp", [each for each in built_in_datapaths() if rows.knows(*each.values)])
def test_built_in_datapaths(dp):
    inputs = [bt.Scheme(fmt, dp.block, scale=dp.scale) if dp.scale else fmt for fmt in dp.inputs]
    for _, a, b, c in bt.testing.hard_inputs(inputs, 2, 3, 2 * max(dp.k, 32), seed=2):
        check(a, along_k(b), datapath=dp)
        check(a, along_k(b), c, datapath=dp)
