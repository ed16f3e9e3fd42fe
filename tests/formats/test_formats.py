import math
from fractions import Fraction

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import torch

import bittrue as bt
from bittrue.formats.elements import DTYPES, FORMATS, ROUNDINGS, FloatFormat
from bittrue.quant.arrays import dtype_of
from bittrue.reference.numbers import round_float, round_whole, value_of
from bittrue.testing import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NARROW = [fmt for fmt in DTYPES.values() if fmt.bits <= 16]
NARROW_FLOATS = [fmt for fmt in NARROW if isinstance(fmt, FloatFormat)]
MODES = dict(
    zip(ROUNDINGS, ("TiesToEven", "TiesToAway", "TowardZero", "TowardPositive", "TowardNegative"), strict=False)
)
GFLOAT = {
    "e4m3": gfloat.formats.format_info_ocp_e4m3,
    "e5m2": gfloat.formats.format_info_ocp_e5m2,
    "e3m2": gfloat.formats.format_info_ocp_e3m2,
    "e2m3": gfloat.formats.format_info_ocp_e2m3,
    "e2m1": gfloat.formats.format_info_ocp_e2m1,
    "fp16": gfloat.formats.format_info_binary16,
    "bf16": gfloat.formats.format_info_bfloat16,
}


def all_codes(fmt):
    return np.arange(1 << fmt.bits).astype(np.uint8 if fmt.bits <= 8 else np.uint16)


def edges(fmt, dtype):
    """Every value of a format, every tie between two, their neighbours in `dtype`, and what lies beyond."""
    grid = bt.decode(all_codes(fmt), fmt).astype(np.float64)
    grid = np.unique(abs(grid[np.isfinite(grid)]))
    grid = np.concatenate([[0], grid, [2 * grid[-1] - grid[-2], 4 * grid[-1]]])
    x = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2]).astype(dtype)
    x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf)), [dtype(np.inf)]])
    return np.concatenate([x, -x])


@pytest.mark.parametrize("fmt", NARROW, ids=str)
def test_every_code_agrees_with_ml_dtypes_and_comes_back(fmt, target):
    codes = all_codes(fmt)
    values = bt.decode(codes, fmt)
    assert_same_bits(values, codes.view(dtype_of(fmt)).astype(np.float32), any_nan=True)
    assert_same_bits(values, np.float32([value_of(int(code), fmt) for code in codes]), any_nan=True)
    numbers = ~np.isnan(values)
    assert_same_bits(bt.encode(values[numbers], fmt, saturate=False), codes[numbers])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fmt", NARROW_FLOATS, ids=str)
def test_nearest_even_agrees_with_ml_dtypes(fmt, dtype, target):
    x = edges(fmt, dtype)
    if not fmt.zero:  # ml_dtypes rounds up all of E8M0's least binade, which is subnormal in float32
        x = x[~((x > 0) & (x < 2.0**-126))]
    expected = x.astype(dtype_of(fmt)).astype(dtype)
    assert_same_bits(bt.cast(x, fmt, saturate=False), expected, any_nan=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("name", GFLOAT)
def test_rounding_modes_agree_with_gfloat(name, rounding, dtype):
    fmt = FORMATS[name]
    x = edges(fmt, dtype)
    for saturate in (True, False) if fmt.nan_code else (True,):
        expected = gfloat.round_ndarray(GFLOAT[name], x.astype(np.float64), gfloat.RoundMode[MODES[rounding]], saturate)
        expected = expected.clip(-fmt.max, fmt.max) if saturate else expected  # as PTX does, infinity saturates too
        assert_same_bits(bt.cast(x, fmt, rounding=rounding, saturate=saturate), expected.astype(dtype), any_nan=True)


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("name", ["bf16", "tf32", "fp32", "fp64"])
def test_wide_inputs_round_once(name, rounding):
    rng, fmt = np.random.default_rng(0), FORMATS[name]
    ties = (2 * rng.integers(1 << fmt.mantissa_bits, 2 << fmt.mantissa_bits, 60) + 1) << 61 - fmt.mantissa_bits
    signed = np.concatenate([ties - 1, ties, ties + 1, -ties - 1, -ties + 1, [-(2**63), 2**63 - 1, 0]])
    for x in (signed, signed.astype(np.uint64), signed.astype(np.longdouble) / 1024):
        exact = [Fraction(int(v)) if x.dtype.kind != "f" else Fraction(*v.as_integer_ratio()) for v in x]
        assert bt.cast(x, fmt, rounding=rounding).tolist() == [round_float(v, fmt, rounding) for v in exact]


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("name", ["int4", "uint4", "int8", "mxint8", "int13", "int32", "uint32"])
def test_integers_round_and_clamp(name, rounding):
    fmt = bt.IntFormat(13) if name == "int13" else DTYPES.get(name) or FORMATS[name]
    x = np.concatenate([np.arange(-40, 40) / 4 * fmt.smallest + end for end in (fmt.min, 0, fmt.max)])
    whole = [round_whole(Fraction(v / fmt.smallest), rounding) * fmt.smallest for v in x]
    assert bt.cast(x, name, rounding=rounding).tolist() == np.clip(whole, fmt.min, fmt.max).tolist()


@pytest.mark.parametrize(
    ("x", "fmt", "expected"),
    [
        (np.float64(-431.99999999999994), "e4m3", -416),
        (np.float64(1 + 2**-8 + 2**-40), "bf16", 1.0078125),
        (np.int64(16973823), "bf16", 16908288),
        (np.float32(0.25000006), "e2m1", 0.5),
        (np.float32(1e-7), "fp16", 2**-23),
        (np.float32(0), "e8m0", 2**-127),
        (np.float32(3), "e8m0", 4),
    ],
)
def test_cases_that_other_tools_got_wrong(x, fmt, expected):
    assert bt.cast(x, fmt) == expected


def test_saturation_is_the_callers_choice():
    x = np.float32([448, 464, 465, 1000, -1000])
    assert bt.cast(x, "e4m3").tolist() == [448, 448, 448, 448, -448]
    assert_same_bits(bt.cast(x, "e4m3", saturate=False), np.float32([448, 448, *[math.nan] * 3]), any_nan=True)


def test_the_top_bit_of_ue4m3_is_ignored():
    assert_same_bits(bt.decode(np.arange(128, 256), "ue4m3"), bt.decode(np.arange(128), "e4m3"), any_nan=True)


@pytest.mark.parametrize(
    ("fmt", "x", "low", "high"), [("e2m1", 2.25, 2, 3), ("int8", -3.25, -3, -4), ("bf16", 256.5, 256, 258)]
)
def test_stochastic_rounding_is_unbiased(fmt, x, low, high):
    y = bt.cast(np.full(100_000, x, np.float32), fmt, rounding="stochastic", seed=1)
    assert set(y.tolist()) == {low, high}
    assert abs((y == high).mean() - 0.25) < 0.006  # four standard errors


def test_stochastic_rounding_depends_on_the_seed_and_the_index_alone(monkeypatch):
    x = np.random.default_rng(0).standard_normal((300, 400), np.float32)
    first = bt.encode(x, "e4m3", rounding="stochastic", seed=7)
    monkeypatch.setenv("BITTRUE_THREADS", "3")
    monkeypatch.setenv("BITTRUE_CPU", "generic")
    for same in (np.asfortranarray(x), x.astype(np.float64)):
        assert_same_bits(bt.encode(same, "e4m3", rounding="stochastic", seed=7), first)
    assert_same_bits(bt.encode(x[:5], "e4m3", rounding="stochastic", seed=7), first[:5])
    assert (bt.encode(x, "e4m3", rounding="stochastic", seed=8) != first).mean() > 0.2


def test_arrays_come_back_as_the_kind_that_went_in():
    x = torch.randn(4, 6, 5).bfloat16().permute(2, 0, 1)[::2]
    y = bt.cast(x, "E4M3")
    assert torch.equal(y, x.to(torch.float8_e4m3fn).float())
    assert torch.equal(bt.decode(bt.encode(x, "Float8 E4M3FN"), "e4m3"), y)
    swapped = x.float().numpy().astype(">f4")[::-1]
    assert_same_bits(bt.cast(swapped, "e4m3"), y.numpy()[::-1])
    assert bt.cast(np.zeros((0, 3), ml_dtypes.bfloat16), "e2m1").shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bt.cast([1.0], "e4m33x"), "Did you mean 'e4m3'"),
        (lambda: bt.cast([1.0], "e4m3", rounding="closest"), "nearest_even"),
        (lambda: bt.cast([math.nan], "e2m1"), "no code for"),
        (lambda: bt.cast([1j], "e4m3"), "real numbers"),
        (lambda: bt.cast([[1], [1, 2]], "e4m3"), "not an array"),
        (lambda: bt.cast([1.0], "e4m3", seed=-1), "seed"),
        (lambda: bt.decode([16], "e2m1"), "0 to 15"),
        (lambda: bt.decode([0.5], "e2m1"), "whole numbers"),
        (lambda: bt.FloatFormat(9, 3), "float32 cannot"),
        (lambda: bt.FloatFormat(4, 0), "too few bits"),
        (lambda: bt.IntFormat(40), "2 to 32"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(bt.BittrueError, match=words):
        call()
