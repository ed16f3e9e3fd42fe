"""Split-K and long sums: the bits, and the work and memory that they take."""

import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import bittrue as bt
from bittrue.gemm import chains
from bittrue.testing import assert_same_bits
from tests.support.datapaths import built_in_datapaths, random_datapath

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((3, 1024), np.float32), RNG.standard_normal((1024, 5), np.float32)
A8, B8 = A.astype(ml_dtypes.float8_e4m3fn), B.astype(ml_dtypes.float8_e4m3fn)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def split(gpu, parts, combine="serial", a=A8, b=B8):
    return bt.scaled_mm(a, b, 1, 1, gpu=gpu, out="fp32", fast_accum=True, split_k=parts, combine=combine)


def peak(work):
    """In bytes, once the kernels are built."""
    work()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("gpu", "asked", "made"), [("h100_pcie", 5, 4), ("h100_pcie", 99, 8), ("rtx4060", 17, 16)])
def test_fewer_parts_than_were_asked_for_are_reported(gpu, asked, made):
    with pytest.warns(bt.BittrueWarning, match=f"split_k={asked} makes only {made} parts"):
        assert_same_bits(split(gpu, asked), split(gpu, made))


@pytest.mark.filterwarnings("ignore:split_k")
@pytest.mark.parametrize("parts", [2, 3, 6, 7, 20, 40])
def test_tiles_dealt_in_turn_and_added_in_pairs(parts):
    scale = 2.0 ** RNG.integers(-6, 7, 16).repeat(64)  # so that the order of the parts shows
    a, b = (A * scale).astype(A8.dtype), (B * scale[:, None]).astype(B8.dtype)
    mine = [np.arange(1024) // 64 % parts == i for i in range(parts)]
    *others, total = (bt.matmul(a[:, ks], b[ks], gpu="rtx4060") for ks in mine)
    half = -(-parts // 2)
    for i in range(half):
        total = total + sum(others[i::half])
    assert_same_bits(split("rtx4060", parts, "pairwise", a, b), total)


@pytest.mark.filterwarnings("ignore:split_k")
def test_an_empty_part_adds_a_positive_zero():
    a, b, c = np.full((1, 128), -0.0), np.ones((128, 1)), np.full((1, 1), -0.0)
    signs = [np.signbit(bt.matmul(a, b, c, gpu="a100", split_k=parts)).item() for parts in (1, 9)]
    assert signs == [True, False]


@pytest.mark.filterwarnings("ignore:split_k")
@pytest.mark.parametrize("parts", [4, 4096])
@pytest.mark.parametrize("scheme", ["bf16", "mxfp6", "fp8_group"])
def test_each_k_is_multiplied_once_and_in_place(scheme, parts, monkeypatch):
    seen, multiply = [], chains.kernels.multiply
    monkeypatch.setattr(chains.kernels, "multiply", lambda part: seen.append(part.a) or multiply(part))
    bt.matmul(A, B, gpu="b200", inputs=scheme, split_k=parts)
    assert (sum(a.k for a in seen), all(a.k for a in seen)) == (1024, True)
    assert len({id(a.codes.base) for a in seen}) == 1


@pytest.mark.parametrize("combine", ["serial", "pairwise"])
def test_parts_are_not_all_held_at_once(combine):
    a = np.ones((256, 4096), A8.dtype)
    assert peak(lambda: split("h100_pcie", 32, combine, a, a.T)) < 20 * 256 * 256 * 4


@pytest.mark.parametrize("inputs", ["fp16", "int8", "nvfp4", "fp8_group"])
def test_a_long_dot_product_takes_no_memory_for_padding(inputs, monkeypatch):
    monkeypatch.setattr(chains, "STRETCH", 1 << 12)
    a = np.ones((1, 1 << 20), np.float16)
    assert peak(lambda: bt.matmul(a, a.T, gpu="b200", inputs=inputs)) < 4 * a.nbytes


def check_stretches(monkeypatch, *operands, **options):
    whole = bt.matmul(*operands, **options)
    with monkeypatch.context() as patch:
        patch.setattr(chains, "STRETCH", 1)
        assert_same_bits(bt.matmul(*operands, **options), whole)


def check_datapath(dp, monkeypatch, **options):
    span, k = 2 if dp.sparsity else 1, 4 * np.lcm(dp.k, 32).item() + 12
    inputs = [
        bt.Scheme(fmt, dp.block * s, scale=dp.scale) if dp.scale else fmt
        for fmt, s in zip(dp.inputs, (1, span), strict=True)
    ]
    lefts = bt.testing.hard_inputs(inputs, 4, 4, k, accumulate=dp.accumulate)
    for (_, a, _, c), (_, _, b, _) in zip(lefts, bt.testing.hard_inputs(inputs, 4, 4, k * span), strict=True):
        if dp.sparsity:
            a = replace(bt.sparsify(RNG.standard_normal((4, 2 * k)), pattern=dp.sparsity, prune=True), kept=a)
        for addend in (None, c, *[c.astype(np.float16)] * (dp.accumulate.name == "fp32")):
            check_stretches(monkeypatch, a, b, addend, datapath=dp, **options)


def one_of_each_kind():
    kinds = {}
    for case in built_in_datapaths():
        (dp,) = case.values
        kinds[dp.kind, dp.accumulate, dp.c_last, dp.result_bits, dp.scale, dp.saturate] = case
    return list(kinds.values())


@pytest.mark.parametrize("dp", one_of_each_kind())
def test_stretches_change_no_bit_of_a_built_in_datapath(dp, monkeypatch):
    check_datapath(dp, monkeypatch)


@pytest.mark.parametrize("seed", range(12))
def test_stretches_change_no_bit_of_a_random_datapath(seed, monkeypatch):
    dp = random_datapath(np.random.default_rng(seed))
    check_datapath(dp, monkeypatch, promote_every=None if seed % 4 else 2 * dp.k)


@pytest.mark.parametrize(
    ("gpu", "scheme"), [("h100", "fp8_group"), ("a100", "vsquant"), ("b200", "mxfp6"), ("b200", "nvfp4")]
)
def test_stretches_change_no_bit_of_scaled_or_sparse_operands(gpu, scheme, monkeypatch):
    check_stretches(monkeypatch, A[:, :1001], B[:1001], gpu=gpu, inputs=scheme)
    sparse = bt.sparsify(A[:, :1000], pattern="2:4" if scheme[:3] in ("fp8", "mxf") else "4:8", prune=True)
    check_stretches(monkeypatch, sparse, B[:1000], gpu=gpu, inputs=scheme)


def test_stretches_change_no_bit_of_a_logarithmic_sum(monkeypatch):
    for every in (None, 64):
        check_stretches(monkeypatch, A, B, datapath=bt.Datapath(("lns8", "lns8")), promote_every=every)
