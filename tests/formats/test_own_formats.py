import json
import math
from fractions import Fraction

import gfloat
import numpy as np
import pytest
import torch

import bittrue as bt
from bittrue.formats.elements import ROUNDINGS, get_format
from bittrue.reference.numbers import value_of
from bittrue.testing import assert_same_bits

F = np.float32
GAUSSIAN = np.random.default_rng(0).standard_normal((1024, 1024), F)
TABLES = [
    get_format("nf4"),
    get_format("lns8"),
    bt.LogFormat(3, base=3),
    bt.LogFormat(11, 64),
    bt.Codebook((0.5, 1, 4)),
    bt.FloatFormat(3, 2, subnormals=False),
    bt.FloatFormat(2, 4, bias=-9, specials="fn"),
]


def sqnr(q, x=GAUSSIAN):
    return 10 * math.log10(np.square(x, dtype=float).sum() / np.square(q.dequantize() - x, dtype=float).sum())


@pytest.mark.parametrize("rounding", ROUNDINGS[:-1])
@pytest.mark.parametrize("fmt", TABLES, ids=str)
def test_casts_pick_the_right_neighbour(fmt, rounding, target):
    codes = np.arange(len(fmt.values) if isinstance(fmt, bt.Codebook) else 1 << fmt.bits)
    values = bt.decode(codes, fmt)
    assert_same_bits(values, F([value_of(int(code), fmt) for code in codes]), any_nan=True)
    grid = np.unique(values[np.isfinite(values)]).astype(float)
    points = F(np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, [-1e30, 1e30]]))
    x = np.concatenate([points, np.nextafter(points, F(np.inf)), np.nextafter(points, F(-np.inf))])
    low = grid[(np.searchsorted(grid, x, "right") - 1).clip(0)]
    high = grid[np.searchsorted(grid, x).clip(max=len(grid) - 1)]
    outward = (low + high) >= 0
    nearer = np.where(x < (low + high) / 2, low, high)
    expected = {"up": high, "down": low, "toward_zero": np.where(outward, low, high)}.get(rounding, nearer)
    found, tie = bt.cast(x, fmt, rounding=rounding), (x == (low + high) / 2) & (low != high)
    if rounding == "nearest_away":
        expected = np.where(tie & ~outward, low, expected)
    if rounding == "nearest_even":
        assert not (bt.encode(x[tie], fmt) % 2).any()
        expected = np.where(tie & (found == low), low, expected)
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("seed", range(12))
def test_random_floats_agree_with_gfloat(seed):
    rng = np.random.default_rng(seed)
    e, m, bias = int(rng.integers(2, 7)), int(rng.integers(1, 9)), int(rng.integers(-4, 40))
    options = {"domain": gfloat.Domain.Extended, "has_nz": True, "num_high_nans": 2**m - 1, "has_subnormals": True}
    theirs = gfloat.FormatInfo("f", 1 + e + m, m + 1, bias=bias, is_signed=True, is_twos_complement=False, **options)
    x = rng.standard_normal(5000) * 2.0 ** rng.integers(-bias - m - 3, 2**e - bias + 2, 5000)
    assert_same_bits(bt.cast(x, bt.FloatFormat(e, m, bias=bias), saturate=False), gfloat.round_ndarray(theirs, x))


def test_stochastic_rounding_between_codebook_entries():
    y = bt.cast(np.full(100_000, 1.75), bt.Codebook((0.5, 1, 4)), rounding="stochastic", seed=0)
    assert set(y.tolist()) == {1, 4}
    assert abs(y.mean() - 1.75) < 0.02


@pytest.mark.parametrize(
    ("scheme", "options", "expected"),
    [
        ("mxfp4", {"scale_rule": "floor"}, 18.78),
        ("mxfp4", {"scale_rule": "ceil"}, 16.83),
        ("mxfp4", {"scale_rule": "even"}, 19.03),
        ("mxfp8", {"scale_rule": "rceil"}, 31.53),
        ("nvfp4", {}, 20.44),
        ("nvfp4", {"clip": "four_over_six"}, 21.09),
        ("nvfp4", {"clip": "four_over_six_squared"}, 21.22),
        (bt.Scheme("e2m1", 16, rows=16, scale="ue4m3", global_scale=True), {}, 19.06),
        ("int4", {"block": "tensor", "scale_rule": "max", "clip": "octav"}, 18.84),
        ("vsquant", {}, 20.79),
        ("vsquant", {"scale_rule": "max"}, 21.22),
        (bt.Scheme("int4", 16, scale=bt.Scheme("uint8", "row"), scale_rule="unrounded"), {}, 21.39),
    ],
)
def test_published_sqnr(scheme, options, expected):
    assert sqnr(bt.quantize(GAUSSIAN, scheme, **options)) == pytest.approx(expected, abs=0.04)


def clip_level(x, bits, block="tensor"):
    return bt.quantize(x, bt.Scheme(f"int{bits}", block, scale_rule="max"), clip="octav").scales * (2 ** (bits - 1) - 1)


@pytest.mark.parametrize(("bits", "sigmas"), [(2, 1.739), (3, 2.161), (4, 2.562), (6, 3.287), (8, 3.924)])
def test_octav_finds_the_gaussian_fixed_points(bits, sigmas):
    quantiles = torch.special.ndtri((torch.arange(1 << 21, dtype=torch.float64) + 0.5) / (1 << 21))
    assert clip_level(quantiles, bits).item() == pytest.approx(sigmas, abs=0.002)


def test_octavs_traps():
    rows = F([[1] * 15 + [10] + [0] * 16, [3, -3] * 16, [0] * 32])
    assert clip_level(rows, 4, "row")[:2, 0] == pytest.approx([9.80843, 3], 1e-6)
    assert_same_bits(bt.quantize(rows, "int4", clip="octav", scale_rule="max").dequantize()[1:], rows[1:])


@pytest.mark.parametrize("block", ["tensor", "row", 32, 40])
@pytest.mark.parametrize("element", ["int4", "e2m1", "nf4", "lns4"])
def test_the_search_never_loses_to_max_or_octav(element, block):
    x = np.random.default_rng(1).standard_t(4, (48, 500)).astype(F)
    found = {clip: sqnr(bt.quantize(x, element, block=block, clip=clip), x) for clip in ("max", "octav", "mse")}
    assert found["mse"] > max(found["max"] + 0.2, found["octav"] - 0.01)


def test_the_search_also_wins_under_nested_scales():
    x, scheme = GAUSSIAN[:64], bt.Scheme("nf4", 16, scale=bt.Scheme("uint4", "row"))
    assert sqnr(bt.quantize(x, scheme, clip="mse"), x) > sqnr(bt.quantize(x, scheme), x) + 0.2


@pytest.mark.parametrize("clip", ["octav", "mse", "four_over_six"])
def test_clipping_keeps_zeros_and_marks_bad_blocks(clip):
    x = GAUSSIAN[:3, :40].copy()
    x[0], x[1, 0] = 0, np.inf
    back = bt.quantize(x, "nvfp4", clip=clip).dequantize()
    assert (back[0].any(), np.isnan(back).sum()) == (False, 16)
    assert not bt.quantize(x[0], "nvfp4", clip=clip).dequantize().any()
    assert bt.quantize(x[:0], "nvfp4", clip=clip).shape == (0, 40)


def test_kmeans_finds_clusters_and_the_gaussian_optimum():
    x = np.random.default_rng(0).choice(F([-1, -0.25, 0.5, 1]), 999)
    q = bt.quantize(x, "kmeans2", block="tensor")
    assert (q.scheme.element.values, q.nbytes) == ((-1, -0.25, 0.5, 1), 250 + 4 + 16)
    assert_same_bits(q.dequantize(), x)
    assert sqnr(bt.quantize(GAUSSIAN, "kmeans4")) == pytest.approx(20.22, abs=0.05)  # Lloyd and Max's quantiser


def test_three_levels_of_scales():
    scheme = bt.Scheme("nf4", 16, scale=bt.Scheme("uint6", 8, scale=bt.Scheme("ue4m3", "tensor")))
    q = bt.quantize(GAUSSIAN, scheme)
    assert 8 * (q.nbytes - 4) / GAUSSIAN.size == scheme.bits_per_element == 4 + (6 + 1) / 16
    assert sqnr(bt.quantize(GAUSSIAN, "nf4", block=16)) - sqnr(q) < 0.1
    again = bt.Quantized.from_codes(scheme, q.codes, q.scales, q.global_scale)
    assert_same_bits(again.dequantize(), q.dequantize())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_vsquant_sums_integers_and_scales_once(backend):
    a, b = bt.quantize(GAUSSIAN[:4, :100], "vsquant"), bt.quantize(GAUSSIAN[:100, 500:505], "vsquant", axis=0)
    left = bt.decode(a.codes, "int4") * np.repeat(a.scales, 16, 1)[:, :100]
    right = bt.decode(b.codes, "int4") * np.repeat(b.scales, 16, 0)[:100]
    assert_same_bits(bt.matmul(a, b, gpu="a100", backend=backend), left @ right * a.global_scale * b.global_scale)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_logarithmic_sum(backend):
    lns = bt.LogFormat(8, gamma=8)
    a = 2 ** (np.array([9, 17, 12, 4]) / 8) * [1, 1, -1, 1]
    assert bt.matmul(a, np.ones(4), datapath=bt.Datapath(lns, "fp64"), backend=backend) == 5.128832833618451
    big = 2.0 ** np.array([7.875, -7.875, 7.875]) * [1, 1, -1]  # Float32 would lose the small product.
    assert bt.matmul(big, abs(big), datapath=bt.Datapath(lns), backend=backend) == F(2**-15.75)


@pytest.mark.parametrize(
    "scheme",
    [
        "lns8",
        "lns4",
        "nf4",
        "kmeans4",
        "vsquant",
        bt.Scheme("e3m3", 8, scale="bf16"),
        bt.Scheme("int5", 24, scale="e8m0"),
    ],
    ids=str,
)
def test_every_scheme_multiplies(scheme):
    a, b = bt.quantize(GAUSSIAN[:5, :100], scheme), bt.quantize(GAUSSIAN[:100, -6:], scheme, axis=0)
    exact = np.float64(a.dequantize()) @ b.dequantize()
    expanded = bt.matmul(a, b, gpu="h100", inputs="bf16")
    assert_same_bits(expanded, bt.matmul(a.dequantize(), b.dequantize(), gpu="h100", inputs="bf16"))
    np.testing.assert_allclose(bt.matmul(a, b, gpu="ideal"), exact, atol=1e-4)
    if not isinstance(a.scheme.element, bt.Codebook):
        own = bt.Datapath(a.scheme.element)
        assert_same_bits(d := bt.matmul(a, b, datapath=own), bt.matmul(a, b, datapath=own, backend="reference"))
        np.testing.assert_allclose(d, exact, atol=1e-4)


CHIP = """
base = "a100"
[formats.log5]
bits = 5
base = 1.4142135624
[[datapaths]]
inputs = "log5"
[[datapaths]]
inputs = ["e4m3", "e5m2"]
terms = 8
align_bits = 9
rounding = "nearest_even"
[[datapaths]]
inputs = "fp16"
result_bits = 12
"""
RECIPE = """
[formats.odd]
exponent_bits = 3
mantissa_bits = 1
bias = 2
specials = "none"
[schemes.two_level]
element = "odd"
block = 8
scale = { element = "uint4", block = "row" }
clip = "mse"
[[rules]]
match = "q_proj"
weights = "two_level"
activations = { element = { values = [-1, -0.3, -0.1, 0, 0.1, 0.3, 1] }, block = 16 }
inputs = "bf16"
[[rules]]
match = "mlp"
weights = { element = { bits = 5, gamma = 2 }, block = 32 }
activations = { element = "lns5g2", block = "row" }
[[rules]]
recipe = "fp8"
"""


def test_a_file_stands_wherever_a_gpu_does(tmp_path):
    (chip := tmp_path / "chip.toml").write_text(CHIP, "utf-8-sig", newline="\r\n")
    assert bt.datapath(chip, ("e5m2", "e4m3")) == bt.Datapath(
        ("e5m2", "e4m3"), terms=8, align_bits=9, rounding="nearest_even"
    )
    assert bt.datapath(str(chip), "fp16") == bt.Datapath("fp16", terms=8, align_bits=24, floor=-132, result_bits=12)
    assert bt.datapath(chip, "bf16").evidence == "captured"
    a, dp = GAUSSIAN[:9, :99], bt.datapath(chip, "e4m3")
    for same in (chip, dp):
        assert_same_bits(bt.matmul(a, a.T, gpu=same, inputs="e4m3"), bt.matmul(a, a.T, datapath=dp))


def test_own_formats_and_datapaths_in_compare(run, folder, tmp_path):
    (tmp_path / "chip.toml").write_text(CHIP)
    (tmp_path / "mine.toml").write_text(RECIPE)
    arguments = "compare", folder, "--tokens", "64", "--window", "32", "--json", "--dtype", "fp32"
    own, ideal = json.loads(
        run(*arguments, "--gpu", f"{tmp_path}/chip.toml,ideal", "--recipes", tmp_path / "mine.toml")
    )["rows"]
    assert (own["gpu"], own["evidence"], own["weight_only"], own["notes"]) == ("chip", "assumed", False, [])
    assert own["kl"] != ideal["kl"]
    assert own["kl"] == pytest.approx(ideal["kl"], 0.3)
    recipes = "w4a16,w4a16+mse,w4a16+octav,nvfp4+four_over_six,nf4,kmeans4,vsquant,lns8,fp8+2:4"
    rows = {row["recipe"]: row for row in json.loads(run(*arguments, "--gpu", "ideal", "--recipes", recipes))["rows"]}
    assert len({row["kl"] for row in rows.values()}) == 9
    assert rows["fp8+2:4"]["bits_per_weight"] == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "describes no hardware"),
        ("[[datapaths]]\nterms = 4", "inputs is missing"),
        ('[[datapaths]]\ninputs = "fp16"\nterms = "many"', "datapath 1: terms='many'"),
        ('[[datapaths]]\ninputs = "fp16"\nfraction = 3', "Unknown key"),
        ('[[datapaths]]\ninputs = ["fp16", "int8"]', "float inputs"),
        ('[[datapaths]]\ninputs = "fp16"\nc_last = "no"', "true or false"),
        ("[formats.x]\nexponent_bits = 3", "formats.x: mantissa_bits is missing"),
        ("[formats.x]\nvalues = 3", "A codebook needs"),
        ("formats = 3", "as a table"),
    ],
)
def test_bad_hardware_files(content, words, tmp_path):
    (tmp_path / "chip.toml").write_text(content)
    with pytest.raises(bt.BittrueError, match=words):
        bt.datapath(tmp_path / "chip.toml", "fp16")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bt.LogFormat(12, 1), "float32 cannot"),
        (lambda: bt.LogFormat(4, base=1), "above 1"),
        (lambda: bt.Codebook((1, 0)), "ascending"),
        (lambda: bt.Codebook((0, Fraction(10) ** 50)), "finite float32"),
        (lambda: bt.Scheme("int4", 16, scale="uint4"), "scale of its own"),
        (lambda: bt.Scheme("int4", "tensor", scale=bt.Scheme("uint4", "row")), "one scale only"),
        (lambda: bt.quantize([1.0], "mxfp4", clip="four_over_six"), "rule for nvfp4"),
        (lambda: bt.cast([1.0], "kmeans4"), "until it is fitted"),
        (lambda: bt.decode([3], bt.Codebook((0, 1, 2))), "0 to 2"),
        (lambda: bt.Datapath(("lns8", "lns4")), "one whole gamma"),
        (lambda: bt.Datapath("nf4"), "expand them"),
        (lambda: bt.Datapath("int8", align_bits=9), "no meaning"),
        (lambda: bt.Datapath("fp16", terms=64, align_bits=50), "1 to 44"),
        (lambda: bt.matmul(np.ones(9), np.ones(9), datapath=bt.Datapath("lns8g2")), "53-bit bins"),
    ],
)
def test_an_impossible_record_is_refused(call, words):
    with pytest.raises(bt.BittrueError, match=words):
        call()
